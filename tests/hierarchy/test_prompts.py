"""Learned prompts, and trees with each kind of diffusion classifier."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import difnb
from difnb.classifiers.support_set import SupportSet
from difnb.data.trees import TreeIndex
from difnb.hierarchy.prompt_parameters import LearnablePrompts
from difnb.hierarchy.prompt_selection import select_holdout
from difnb.hierarchy.prompt_training import PromptTrainer
from difnb.published import get_published_settings
from difnb.splits import few_shot
from difnb.theory.weights import compute_timestep_weights
from difnb.utils import checkpoints

TREE = {"footwear": ["Sandal", "Ankle boot"], "clothing": {"long wear": ["Trouser", "Dress"]}, "Bag": None}
ONE_EPOCH_SETTINGS = {"epochs": 1, "shots_per_step": 64, "held_out": 0}
ONE_STEP_SETTINGS = {"optimiser": "published", "epochs": 1, "shots_per_step": 20, "denoising": 1, "held_out": 0}


@pytest.fixture(scope="module")
def data():
    return difnb.load_data("fashion-mnist").only(difnb.as_tree(TREE).leaves)


@pytest.fixture(scope="module")
def support(data):
    return few_shot(data.train, 4)


@pytest.fixture(scope="module")
def queries(data):
    return data.test.subset(slice(12))


@pytest.mark.parametrize(
    "build_classifier",
    [
        lambda model: difnb.ZeroShot(model, difnb.as_tree(TREE).leaves),
        lambda model: difnb.LearnedPrompts(model, TREE, **ONE_EPOCH_SETTINGS),
        lambda model: difnb.LearnedPrompts(model, **ONE_EPOCH_SETTINGS),
        lambda model: difnb.TiF(model, steps=30),
    ],
    ids=["written", "learned-with-tree", "learned-without-tree", "tif"],
)
def test_classifier_supports_hierarchical_evaluation(model, support, queries, build_classifier):
    classifier = build_classifier(model).fit(support.images, support.labels)
    result = classifier.classify(queries.images, difnb.Hierarchical(TREE, difnb.Exhaustive(8), beam=1))
    assert (result.labels == queries.labels).mean() >= 0.75
    assert result.calls.tolist() == [24 if label == "Bag" else 40 for label in result.labels]


def test_tree_parameter_selects_the_hierarchical_evaluator(model, queries):
    classifier = clone(difnb.ZeroShot(model, queries.classes, tree=TREE))
    images = queries.images[:3]
    result = classifier.classify(images)
    probabilities = classifier.predict_proba(result)
    assert np.array_equal(result.scores, classifier.classify(images, difnb.Hierarchical(TREE)).scores)
    assert (result.calls > result.draws.sum(1)).all()
    assert np.allclose(probabilities.sum(1), 1)
    assert classifier.classes_[probabilities.argmax(1)].tolist() == result.labels.tolist()
    assert classifier.classify(images[:1], candidates=[["Dress"]]).calls.tolist() == [0]


@pytest.mark.parametrize("context, shared, shape", [(1, False, (2, 1, 64)), (30, False, (2, 30, 64)), (16, True, (1, 16, 64))])
def test_context_has_the_requested_length(model, context, shared, shape):
    classes = ["coat", "bag"]
    config = difnb.LearnedPrompts(model, context=context, shared=shared).build_config()
    prompts = LearnablePrompts(model, TreeIndex(difnb.as_tree(classes), classes), config)
    assert prompts.context.shape == shape
    assert prompts.embed_all_nodes()["text"].shape == (2, 48, 64)


def test_prompts_adapt_to_a_new_domain_without_changing_the_model(model):
    sketches = difnb.load_data("wardrobe-sketch")
    sketches = sketches.only(sketches.classes[::21])
    support = few_shot(sketches.train, 10)
    test_set = sketches.test.subset(slice(40))
    original_weights = [weight.clone() for weight in model.text_encoder.parameters()]
    evaluator = difnb.Exhaustive(6)
    fitted_classifier = difnb.LearnedPrompts(model, epochs=4, evaluator=evaluator).fit(support.images, support.labels)
    zero_shot_accuracy = difnb.ZeroShot(model, sketches.classes, evaluator=evaluator).score(test_set.images, test_set.labels)
    assert fitted_classifier.chosen_ == "learned"
    assert fitted_classifier.score(test_set.images, test_set.labels) > zero_shot_accuracy + 0.15
    torch.testing.assert_close(list(model.text_encoder.parameters()), original_weights, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.list_parameters())


def test_template_prompts_are_selected_if_training_fails(model, support, queries):
    fitted_classifier = difnb.LearnedPrompts(model, epochs=1, learning_rate=50, held_out=0.25).fit(support.images, support.labels)
    expected = difnb.ZeroShot(model, fitted_classifier.classes_).errors(queries.images[:3], 2)
    assert fitted_classifier.held_out_accuracy_["learned"] < fitted_classifier.held_out_accuracy_["written"]
    assert fitted_classifier.chosen_ == "written"
    assert np.array_equal(fitted_classifier.errors(queries.images[:3], 2), expected)


def test_unknown_class_names_train_on_all_support_images(model):
    support = few_shot(difnb.load_data("digits").train.only(["zero", "one", "four"]), 2)
    actual = difnb.LearnedPrompts(model, epochs=1, shots_per_step=80).fit(support.images, support.labels)
    expected = difnb.LearnedPrompts(model, epochs=1, shots_per_step=80, held_out=0).fit(support.images, support.labels)
    assert actual.chosen_ == "learned"
    assert torch.equal(actual.text_, expected.text_)


def test_unequal_classes_both_reach_60_percent_recall(model):
    digits = difnb.load_data("digits").train
    small_class = digits.only(["three"]).images
    large_class = digits.only(["eight"]).images
    classifier = difnb.LearnedPrompts(model, epochs=3, evaluator=difnb.Exhaustive(10))
    classifier.fit([*small_class[:2], *large_class[:40]], ["three"] * 2 + ["eight"] * 40)
    assert np.mean(classifier.predict(small_class[40:65]) == "three") >= 0.6
    assert np.mean(classifier.predict(large_class[40:65]) == "eight") >= 0.6


def test_known_class_names_select_the_template_prompts_at_one_shot(model, support):
    one_shot_support = few_shot(support, 1)
    assert difnb.LearnedPrompts(model).fit(one_shot_support.images, one_shot_support.labels).chosen_ == "written"


def test_weights_can_change_after_the_fit(model, support):
    fitted_classifier = (
        difnb.LearnedPrompts(model, **ONE_STEP_SETTINGS).fit(support.images, support.labels).set_params(weights="exact")
    )
    weights = compute_timestep_weights("exact", model.alpha_bar.numpy(), fitted_classifier.delta_)
    expected = (fitted_classifier.errors(support.images[:1], 4) * weights[125::250]).mean(2)
    np.testing.assert_allclose(fitted_classifier.classify(support.images[:1], difnb.Exhaustive(4)).scores, expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_holdout_has_whole_groups_and_leaves_every_class_in_training(seed):
    groups = np.arange(60) // 3
    class_indices = torch.tensor([*range(9)] * 2 + [9, 10]).repeat_interleave(3)  # classes 9 and 10 have one group each
    support = SupportSet(list(range(11)), list(range(60)), list(range(60)), class_indices, torch.empty(60), groups)
    mask = select_holdout(support, 0.9, seed).numpy()
    assert mask.sum() == 27
    assert not set(groups[mask]) & set(groups[~mask])
    assert len(class_indices[~mask].unique()) == 11


def test_published_loss_increases_the_margin_of_the_target_class(model, support):
    images = support.images[::4]
    targets = np.roll(support.labels[::4], 1)  # wrong labels, so that the initial margin is negative
    settings = get_published_settings("Hierarchy + prompts", "pets") | {"rivals": None}
    del settings["stages"]

    def compute_margin(**overrides):
        fitted_classifier = difnb.LearnedPrompts(model, **settings | overrides).fit(images, targets)
        errors = fitted_classifier.errors(images, 25).mean(2)
        return errors.mean() - errors[targets[:, None] == fitted_classifier.classes_].mean()

    assert compute_margin(epochs=8) > compute_margin(epochs=1, learning_rate=1e-9) + 1e-3


def test_interrupted_fit_resumes_to_the_same_prompts(model, support, tmp_path, monkeypatch):
    monkeypatch.setattr("difnb.hierarchy.prompt_parameters.MIN_EPOCH_SIZE", 20)
    settings = {"epochs": 1, "shots_per_step": 4, "held_out": 0, "denoising": 0.3, "checkpoint": tmp_path}
    expected = difnb.LearnedPrompts(model, TREE, **settings).fit(support.images, support.labels)
    accumulate_gradients = PromptTrainer.accumulate_gradients
    steps = []

    def interrupt_fourth_step(trainer, step):
        steps.append(step)
        if steps == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        accumulate_gradients(trainer, step)

    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(PromptTrainer, "accumulate_gradients", interrupt_fourth_step)
    resumed_classifier = difnb.LearnedPrompts(model, TREE, **settings)
    with pytest.raises(KeyboardInterrupt):
        resumed_classifier.fit(support.images, support.labels)
    assert torch.equal(resumed_classifier.fit(support.images, support.labels).text_, expected.text_)
    assert steps == [0, 1, 2, 3, 3, 4]
    assert not list(tmp_path.iterdir())


def test_half_precision_learns_the_float32_prompts(model, support):
    half_model = difnb.load_model("mini-sd", device="cpu", dtype="float16")
    actual = difnb.LearnedPrompts(half_model, learning_rate=1000, **ONE_STEP_SETTINGS).fit(support.images, support.labels)
    expected = difnb.LearnedPrompts(model, learning_rate=1000, **ONE_STEP_SETTINGS).fit(support.images, support.labels)
    template_embeddings = model.encode_prompts([f"a photo of a {name}." for name in expected.classes_])
    assert (actual.text_ - expected.text_).norm() < 0.3 * (template_embeddings - expected.text_).norm()


@pytest.mark.parametrize(
    "settings, labels, message",
    [
        ({"context": 30}, ["coat", "q" * 20], "qqq.* plus 30 of learned context"),
        ({}, ["coat", "q" * 60], "qqq.* accepts at most 48"),
        ({}, ["coat", "COAT"], "COAT.*token"),
        ({"tree": {"a": ["coat", "hat"]}}, ["coat", "bag"], "missing from the tree: 'bag'.*not classes: 'hat'"),
        ({"held_out": 1}, ["coat", "bag"], "held_out must be a fraction"),
        ({"epochs": 0}, ["coat", "bag"], "epochs must be"),
        ({"weights": "rt"}, ["coat", "bag"], "weights must be one of"),
    ],
)
def test_failed_fit_leaves_the_classifier_unfitted(model, garments, settings, labels, message):
    classifier = difnb.LearnedPrompts(model, **settings)
    with pytest.raises(ValueError, match=message):
        classifier.fit(garments[0][:2], labels)
    with pytest.raises(NotFittedError):
        classifier.predict(garments[0][:1])


def test_unconditional_model_is_rejected(ddpm, garments):
    with pytest.raises(ValueError, match="accepts no prompts"):
        difnb.LearnedPrompts(ddpm).fit(garments[0][:2], ["coat", "bag"])
