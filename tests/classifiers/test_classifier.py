"""The behaviour that all diffusion classifiers inherit, tested on ZeroShot."""

import enum
import pickle
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest
from sklearn.base import clone

import difnb
from difnb.classifiers import diffusion
from difnb.data.containers import convert_labels
from difnb.data.synthetic import GARMENTS
from difnb.models.base import encode_images
from difnb.scoring import memory
from difnb.scoring.scorer import Scorer

TWO_STEPS = difnb.Exhaustive(2)
SHORT_RACE = difnb.Race(max_draws=8)


def record_batch_sizes(model, batch_sizes):
    return model.unet.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))


def simulate_out_of_memory(model, predicate):
    def raise_out_of_memory(module, inputs):
        if predicate(inputs[0]):
            raise torch.OutOfMemoryError

    return model.unet.register_forward_pre_hook(raise_out_of_memory)


@pytest.mark.parametrize("evaluator", [SHORT_RACE, difnb.Staged([3, 1], [2, 4])])
def test_result_is_independent_of_batch_size_and_other_images(model, garments, evaluator):
    images = garments[0][:3]
    expected = difnb.ZeroShot(model, GARMENTS, evaluator=evaluator).classify(images)
    actual = difnb.ZeroShot(model, GARMENTS, evaluator=evaluator, batch_size=11).classify([garments[0][9], *images[::-1]])
    np.testing.assert_allclose(actual.scores[:0:-1], expected.scores, rtol=1e-4)
    np.testing.assert_array_equal(actual.draws[:0:-1], expected.draws)


def test_single_image_prefetches_trials_without_changing_scores(model, garments):
    classifier = difnb.ZeroShot(model, ["coat", "shirt"], evaluator=difnb.Race(z=100, max_draws=16))
    expected = classifier.classify(garments[0][:2])
    batch_sizes = []
    with record_batch_sizes(model, batch_sizes):
        actual = classifier.classify(garments[0][:1])
    assert batch_sizes == [32]
    np.testing.assert_allclose(actual.scores, expected.scores[:1], rtol=1e-4)


def test_race_scores_antithetic_pairs(model, garments):
    classifier = difnb.ZeroShot(model, ["bag", "coat"])
    task = classifier.build_scoring_task()
    image = next(encode_images(model, garments[0][:1]))
    noise = torch.tensor(image.generate_noise(0, 0))
    inputs = (
        image.latent.expand(4, -1, -1, -1),
        torch.tensor([0, 0, 1, 1]),
        torch.full((4,), 300),
        torch.stack([noise, -noise] * 2),
    )
    expected = Scorer(model, task.conditions).errors(*inputs).view(2, 2).mean(1)
    classifier.set_params(weights=difnb.theory.band(300, 301), evaluator=difnb.Race(min_draws=2, max_draws=2))
    np.testing.assert_allclose(classifier.classify([image]).scores[0], expected, rtol=1e-4)


def test_noise_depends_on_seed_pixels_and_trial_index(model, garments):
    first_image, second_image, duplicate = encode_images(model, garments[0][[0, 1, 0]])
    noise = first_image.generate_noise(0, 5)
    np.testing.assert_array_equal(duplicate.generate_noise(0, 5), noise)
    for other_noise in (first_image.generate_noise(1, 5), first_image.generate_noise(0, 6), second_image.generate_noise(0, 5)):
        assert abs(np.corrcoef(other_noise.ravel(), noise.ravel())[0, 1]) < 0.3


def test_paths_arrays_and_pil_images_give_equal_scores(model, garments, tmp_path):
    image = garments[0][0]
    path = tmp_path / "image.png"
    Image.fromarray(image).save(path)
    inputs = [image, np.dstack([image] * 3), Image.fromarray(image), path, str(path)]
    scores = difnb.ZeroShot(model, GARMENTS[:3]).classify(inputs, TWO_STEPS).scores
    np.testing.assert_allclose(scores, scores[[0] * 5], rtol=1e-5)


def test_images_are_read_lazily_and_batches_are_full(model, garments):
    read_indices = []
    batches = []

    class RecordingSequence(Sequence):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            read_indices.append(range(200)[index])
            return garments[0][index]

    with model.unet.register_forward_pre_hook(lambda module, inputs: batches.append((len(inputs[0]), read_indices[-1]))):
        difnb.ZeroShot(model, ["bag", "coat", "dress"], batch_size=50).classify(RecordingSequence(), difnb.Exhaustive(1))
    assert [size for size, _ in batches] == [50] * 12
    assert all(last_index < 17 * batch_index + 96 for batch_index, (_, last_index) in enumerate(batches))


def test_out_of_memory_errors_do_not_change_results(model, garments):
    classifier = difnb.ZeroShot(model, GARMENTS, evaluator=difnb.Race(max_draws=4))
    images = garments[0][:2]
    expected = classifier.classify(images)
    with simulate_out_of_memory(model, lambda rows: len(rows) > 5):
        np.testing.assert_allclose(classifier.classify(images).scores, expected.scores, rtol=1e-4)
    with simulate_out_of_memory(model, lambda rows: torch.is_grad_enabled()):
        assert classifier.predict(images).tolist() == expected.labels.tolist()
    with simulate_out_of_memory(model, lambda rows: True), pytest.raises(torch.OutOfMemoryError):
        classifier.predict(images)


def test_non_finite_errors_raise_floating_point_error(model, garments):
    classifier = difnb.ZeroShot(model, ["bag", "coat"])
    hook = model.unet.register_forward_pre_hook(lambda module, inputs: (inputs[0] * torch.nan, *inputs[1:]))
    with hook, pytest.raises(FloatingPointError, match="non-finite"):
        classifier.predict(garments[0][:1])


def test_probability_columns_follow_sorted_classes(model, garments):
    classifier = difnb.ZeroShot(model, GARMENTS[::-1], evaluator=SHORT_RACE)
    result = classifier.classify(garments[0][:4])
    probabilities = classifier.predict_proba(result)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert classifier.classes_[probabilities.argmax(1)].tolist() == result.labels.tolist()


def test_candidates_restrict_calls_and_prediction(model, garments):
    classifier = difnb.ZeroShot(model, GARMENTS, evaluator=TWO_STEPS)
    result = classifier.classify(garments[0][:2], candidates=[["Bag", "Coat"], ["Dress"]])
    assert result.calls.tolist() == [4, 2]
    assert result.labels[1] == "Dress"
    np.testing.assert_allclose(result.scores[0, [1, 2]], classifier.classify(garments[0][:1]).scores[0, [1, 2]], rtol=1e-5)
    with pytest.raises(ValueError, match="Hat"):
        classifier.classify(garments[0][:1], candidates=[["Hat"]])


def test_empty_input_gives_empty_output_and_single_class_has_probability_one(model, garments):
    classifier = difnb.ZeroShot(model, ["bag"])
    assert classifier.predict([]).shape == (0,)
    assert classifier.predict_proba([]).shape == (0, 1)
    assert classifier.predict_proba(garments[0][:2]).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "labels", [[1, 2], ["007", "None"], [7, "7"], [(1, 2), (3, 4)], [True, False], list(enum.Enum("E", "a b")), [1, 2.5]]
)
def test_label_conversion_preserves_types(labels):
    converted_labels = convert_labels(labels, "labels").tolist()
    assert converted_labels == labels
    assert list(map(type, converted_labels)) == list(map(type, labels))


def test_clone_and_pickle_give_equal_scores(model, garments):
    classifier = difnb.ZeroShot(model, GARMENTS[:3], evaluator=TWO_STEPS, seed=4)
    expected = classifier.classify(garments[0][:2]).scores
    for duplicate in (clone(classifier), pickle.loads(pickle.dumps(classifier))):
        np.testing.assert_array_equal(duplicate.classify(garments[0][:2]).scores, expected)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"classes": []}, "classes"),
        ({"classes": "coat"}, "must be a list"),
        ({"classes": ["Coat", "bag", "coat"]}, r"\['Coat', 'coat'\]"),
        ({"classes": ["coat", "xq" * 40]}, "xqxq.* 48"),
        ({"classes": ["coat", None]}, "position 1"),
        ({"template": "a photo"}, "{}"),
        ({"seed": -1}, "seed must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"evaluator": difnb.Race}, "must be an evaluator"),
        ({"model": "mini-sd"}, "load_model"),
        ({"weights": "exact"}, "requires the δ"),
    ],
)
def test_invalid_arguments_raise_value_or_type_error(model, garments, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        difnb.ZeroShot(**{"model": model, "classes": GARMENTS} | arguments).predict(garments[0][:1])


def test_zero_shot_rejects_unconditional_model(ddpm, garments):
    with pytest.raises(ValueError, match="TiF"):
        difnb.ZeroShot(ddpm, GARMENTS).predict(garments[0][:1])


def test_repeated_calls_reuse_embeddings_and_memory_measurement(garments, monkeypatch):
    model = difnb.load_model("mini-sd", device="cpu")
    events = []
    measure_activation_bytes = memory.measure_activation_bytes

    def record_measurement(*arguments):
        events.append("memory")
        return measure_activation_bytes(*arguments)

    model.text_encoder.register_forward_hook(lambda *arguments: events.append("prompts"))
    monkeypatch.setattr(memory, "measure_activation_bytes", record_measurement)
    classifier = difnb.ZeroShot(model, GARMENTS, evaluator=difnb.Race(max_draws=4))
    expected = classifier.classify(garments[0][:1]).scores
    classifier.build_scoring_task().conditions.text.zero_()  # must not modify the cached embeddings
    np.testing.assert_array_equal(classifier.classify(garments[0][:1]).scores, expected)
    assert events == ["prompts", "memory"]
    classifier.set_params(classes=GARMENTS[:8]).classify(garments[0][:1])
    assert events == ["prompts", "memory"] * 2


def test_weights_setting_gives_weighted_mean_of_errors(model, garments):
    weights = np.linspace(2, 0, 1000)
    classifier = difnb.ZeroShot(model, ["bag", "coat"], evaluator=TWO_STEPS, weights=weights)
    expected = classifier.errors(garments[0][:1], 2) @ weights[[250, 750]] / 2
    np.testing.assert_allclose(classifier.classify(garments[0][:1]).scores, expected, rtol=1e-5)


def test_explanation_compares_against_named_class(model, garments):
    classifier = difnb.ZeroShot(model, ["bag", "coat", "sandal"], evaluator=TWO_STEPS)
    result = classifier.classify(garments[0][:1])
    worst_label = classifier.classes_[result.scores.argmax()]
    explanation = classifier.explain(garments[0][0], steps=2, against=worst_label)
    assert explanation.runner_up == worst_label
    assert explanation.heat.mean() == pytest.approx(np.ptp(result.scores), rel=1e-3)
    with pytest.raises(ValueError, match="must differ from the predicted class"):
        classifier.explain(garments[0][0], against=result.labels[0])
    with pytest.raises(ValueError, match="'hat'"):
        classifier.explain(garments[0][0], against="hat")


def test_measure_agreement_matches_separate_predictions(model, garments, monkeypatch):
    schedule = difnb.Staged([3, 1], [2, 6])
    monkeypatch.setattr(diffusion, "get_published_schedule", lambda *arguments: schedule)
    classifier = difnb.ZeroShot(model, GARMENTS, evaluator=difnb.Exhaustive(1), weights="exp")
    images = garments[0][:8]
    labels = np.array(garments[1][:8])
    predictions = classifier.predict(images)
    reference = classifier.classify(images, schedule)
    agreement = classifier.measure_agreement(images, labels)
    expected = binomtest(int(np.sum(predictions == reference.labels)), 8)
    assert agreement.agreement == 100 * expected.statistic
    assert agreement.agreement_low == pytest.approx(100 * expected.proportion_ci(method="wilson").low)
    assert agreement.fewer_calls == reference.calls.mean() / 10
    assert agreement.loss == 100 * (np.mean(reference.labels == labels) - np.mean(predictions == labels))


@pytest.mark.parametrize(
    "image_count, labels, message", [(0, None, "at least 1 image"), (2, ["bag"], "labels"), (1, ["hat"], "'hat'")]
)
def test_measure_agreement_rejects_invalid_input(model, garments, image_count, labels, message):
    with pytest.raises(ValueError, match=message):
        difnb.ZeroShot(model, ["bag", "coat"]).measure_agreement(garments[0][:image_count], labels)
