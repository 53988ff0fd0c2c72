"""A CUDA GPU gives the CPU's results. These tests are skipped without one."""

import numpy as np
import pytest
import torch

import difnb
from difnb.data.synthetic import GARMENTS
from difnb.scoring.scorer import Conditions, Scorer
from difnb.splits import few_shot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def compute_gaps(model, images):
    """Each score minus its image's mean score, which determines the prediction."""
    scores = difnb.ZeroShot(model, GARMENTS).classify(images, difnb.Exhaustive(10)).scores
    return scores - scores.mean(1, keepdims=True)


@pytest.fixture(scope="module", params=[False, True], ids=["eager", "compiled"])
def gpu_model(request):
    return difnb.load_model("mini-sd", compile=request.param)


def test_default_is_float16_on_cuda(gpu_model):
    assert gpu_model.device.type == "cuda"
    assert gpu_model.dtype == torch.float16


def test_half_precision_preserves_the_class_gaps(model, gpu_model, garments):
    expected = compute_gaps(model, garments[0][:8])
    assert np.linalg.norm(compute_gaps(gpu_model, garments[0][:8]) - expected) < 0.02 * np.linalg.norm(expected)


def test_scorer_does_not_synchronize():
    model = difnb.load_model("mini-sd")
    scorer = Scorer(model, Conditions(model.embed_prompts(GARMENTS)))
    latents = torch.zeros(1, *model.latent_shape)
    inputs = (latents, torch.arange(10), torch.tensor([500]), latents, "l2", torch.zeros(10, dtype=torch.long))
    expected = scorer.errors(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = scorer.errors(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("has_tree", [False, True])
def test_default_evaluators_agree_with_the_cpu(model, has_tree):
    data = difnb.load_data("wardrobe").train.subset(slice(20))
    tree = data.tree if has_tree else None
    actual = difnb.ZeroShot(difnb.load_model("mini-sd"), data.classes, tree=tree).predict(data.images)
    assert np.mean(actual == difnb.ZeroShot(model, data.classes, tree=tree).predict(data.images)) >= 0.9


@pytest.mark.parametrize("classifier_class", [difnb.TiF, difnb.LearnedPrompts])
def test_half_precision_training_learns_new_classes(gpu_model, classifier_class):
    digits = difnb.load_data("digits")
    support = few_shot(digits.train, 8, seed=0)
    test_set = digits.test.subset(slice(100))
    assert classifier_class(gpu_model).fit(support.images, support.labels).score(test_set.images, test_set.labels) > 0.4


def test_batch_that_exceeds_the_memory_is_split(garments):
    model = difnb.load_model("mini-sd")
    classifier = difnb.ZeroShot(model, GARMENTS, evaluator=difnb.Exhaustive(100))
    expected = classifier.classify(garments[0][:40]).scores
    torch.cuda.empty_cache()
    initial_failure_count = torch.cuda.memory_stats()["num_ooms"]
    total_bytes = torch.cuda.get_device_properties(model.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 5e8) / total_bytes)
    try:
        actual = classifier.set_params(batch_size=40_000).classify(garments[0][:40]).scores
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_failure_count
    np.testing.assert_allclose(actual, expected, rtol=2e-3)
