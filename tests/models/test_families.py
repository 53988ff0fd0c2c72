"""The contract suite on every family, and family-specific features."""

import gc
import weakref
from pathlib import Path

import family_examples
import numpy as np
import outside_family
import pytest
import torch
from diffusers import DiTPipeline

import difnb
from difnb.classifiers.attention import compute_attention_map
from difnb.experiments.family_checks import FAMILY_CHECKS, FamilyExample, check_zero_shot_errors
from difnb.models.sources import ModelSource
from difnb.scoring.scorer import Conditions, Scorer


@pytest.fixture(scope="module", params=family_examples.EXAMPLES)
def example(request, tmp_path_factory):
    return family_examples.build_example(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def dit():
    pipeline = family_examples.build_dit()
    return difnb.load_model(DiTPipeline(**pipeline.components, id2label=family_examples.ID2LABEL), "cpu")


@pytest.mark.parametrize("check", FAMILY_CHECKS)
def test_family_satisfies_contract(example, check):
    check(example)


def test_scoring_does_not_read_device_values(example):
    """A meta tensor has no values, so any synchronization with the host raises an error."""
    conditions = example.tif.build_scoring_task().conditions
    embeddings = {name: tensor.to("meta") for name, tensor in conditions.embeddings.items()}
    model = difnb.load_model(example.pipeline, "meta", "float32")
    scorer = Scorer(
        model, Conditions(embeddings, conditions.adapters.move_to_storage_device(model.device), conditions.adapter_indices)
    )
    latents = torch.zeros(1, *model.latent_shape)
    t = torch.tensor([50])
    assert scorer.errors(latents, torch.arange(2), t, latents, trial_indices=torch.tensor([0, 0])).shape == (2,)


def test_external_family_has_at_most_80_lines():
    assert len(Path(outside_family.__file__).read_text().splitlines()) <= 80


def test_sd3_without_t5_matches_stock_pipeline(tmp_path):
    pipeline = family_examples.build_sd3(has_t5=False)
    check_zero_shot_errors(FamilyExample(pipeline, family_examples.compute_sd3_error, family_examples.CLASSES, tmp_path))


def test_large_text_encoders_are_loaded_once_and_freed(monkeypatch):
    model = difnb.load_model(family_examples.build_sd3(), "cpu")
    load_network = ModelSource.load_network
    references = []

    def record_network(*arguments):
        network = load_network(*arguments)
        references.append(weakref.ref(network))
        return network

    monkeypatch.setattr(ModelSource, "load_network", record_network)
    for _ in range(2):
        difnb.ZeroShot(model, ["bag", "coat"]).build_scoring_task()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_sdxl_neutral_condition_is_stock_negative_prompt():
    pipeline = family_examples.build_sdxl()
    _, text, _, pooled = pipeline.encode_prompt("a bag", do_classifier_free_guidance=True)
    torch.testing.assert_close(difnb.load_model(pipeline, "cpu").embed_neutral(), {"text": text, "pooled": pooled})


def test_class_is_found_by_entry_synonym_or_index(dit):
    assert dit.embed_labels(["coat, overcoat", "dress", 2])["label"].argmax(1).tolist() == [0, 1, 2]
    assert dit.embed_labels(["overcoat"])["label"].argmax(1).tolist() == [0]


@pytest.mark.parametrize(
    "classes, message",
    [
        (["bag", "caot"], r"'caot' is not in the id2label.*\['coat'"),
        (["coat", "overcoat"], "are both index 0"),
        ([0, 9], r"must be in \[0, 4\), got 9"),
    ],
)
def test_invalid_class_labels_are_rejected(dit, classes, message):
    with pytest.raises(ValueError, match=message):
        difnb.ZeroShot(dit, classes).build_scoring_task()


def test_class_conditional_model_supports_hierarchical_evaluation(dit):
    images = np.zeros((1, 8, 8, 3), np.uint8)
    evaluator = difnb.Hierarchical({"clothing": ["coat", "dress"], "bag": None}, difnb.Exhaustive(2), beam=1)
    result = difnb.ZeroShot(dit, ["bag", "coat", "dress"]).classify(images, evaluator)
    assert result.calls[0] == (4 if result.labels[0] == "bag" else 8)


def test_unet_options_are_rejected_on_a_transformer(dit):
    with pytest.raises(ValueError, match="select levels of a U-Net"):
        difnb.TiF(dit, depth=1).build_config(2)


def test_attention_maps_are_an_optional_capability():
    task = difnb.ZeroShot(difnb.load_model(family_examples.build_sd3(has_t5=False), "cpu"), ["bag"]).build_scoring_task()
    with pytest.raises(ValueError, match="has no attention maps"):
        compute_attention_map(task, np.zeros((8, 8, 3), np.uint8), 0, "a photo of a bag.", "bag")


def test_incomplete_family_is_rejected():
    with pytest.raises(TypeError, match="must define pipeline_names and denoiser_class"):
        difnb.register_model_family(type("EmptyFamily", (difnb.ModelFamily,), {}))
