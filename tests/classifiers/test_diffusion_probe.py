"""DiffusionProbe, beyond the contract suite."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import papermill
import pytest
import torch
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity

import difnb
from difnb.classifiers import probe_search
from difnb.classifiers.calibration import compute_calibration_error
from difnb.classifiers.probe_features import FeatureExtractor, render_views
from difnb.models.base import EncodedImage, encode_images
from difnb.splits import few_shot
from difnb.utils.batching import Batcher

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 8, 8, 3), np.uint8)


@pytest.fixture(scope="module")
def digits():
    return difnb.load_data("digits").only(["three", "five", "eight", "nine"])


@pytest.fixture(scope="module")
def support(digits):
    return few_shot(digits.train, 6)


@pytest.fixture(scope="module")
def test_set(digits):
    return digits.test.subset(slice(80))


@pytest.fixture(scope="module")
def queries(model, test_set):
    return list(encode_images(model, test_set.images))


@pytest.fixture(scope="module")
def probe(model, support):
    return difnb.DiffusionProbe(model).fit(support.images, support.labels)


def test_probe_is_accurate_and_calibrated_on_out_of_distribution_classes(probe, queries, test_set):
    result = probe.classify(queries)
    assert np.mean(result.labels == test_set.labels) > 0.8
    assert compute_calibration_error(probe.predict_proba(result), probe.get_class_indices(test_set.labels), 5) < 0.15
    assert probe.calibration_.fitted_on == 24


def test_one_shot_fit_is_above_chance(model, digits, queries, test_set):
    support = few_shot(digits.train, 1)
    probe = difnb.DiffusionProbe(model).fit(support.images, support.labels)
    assert probe.held_out_accuracy_ is None
    assert np.mean(probe.predict(queries) == test_set.labels) > 0.45


def test_prediction_is_one_pass_that_stops_before_output_layer(probe, model, queries):
    batch_sizes = {"conv_in": [], "conv_out": []}

    def record_batch_size(module, inputs, output):
        for name, sizes in batch_sizes.items():
            if isinstance(module, torch.nn.Conv2d) and module.weight.equal(model.unet.get_submodule(name).weight):
                sizes.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(record_batch_size):
        result = probe.classify(queries[:5])
    assert batch_sizes == {"conv_in": [5], "conv_out": []}
    assert result.calls.tolist() == [1] * 5


def test_scores_are_independent_of_batch_size_and_order(probe, queries):
    expected = probe.classify(queries[:5]).scores[::-1]
    np.testing.assert_allclose(copy.copy(probe).set_params(batch_size=2).classify(queries[4::-1]).scores, expected, atol=1e-3)


def test_search_rejects_mirroring_that_changes_class(ddpm):
    images = IMAGES // 4
    images[::2, :, :4] += 128
    images[1::2, :, 4:] += 128
    probe = difnb.DiffusionProbe(ddpm).fit(images[:24], ["left", "right"] * 12)
    assert "mirror" not in probe.augmentations_
    assert probe.score(images[24:], ["left", "right"] * 3) == 1


def test_search_on_sample_fits_all_classes(ddpm, monkeypatch):
    monkeypatch.setattr(probe_search, "MAX_SEARCH_SIZE", 8)
    labels = np.arange(30) % 5
    images = IMAGES // 8 + np.random.default_rng(1).integers(0, 224, (5, 8, 8, 3), np.uint8)[labels]
    probe = difnb.DiffusionProbe(ddpm).fit(images[:20], labels[:20])
    assert probe.predict(images[20:]).tolist() == labels[20:].tolist()


def test_shifted_views_translate_by_one_sixteenth():
    pixels = np.zeros((1, 32, 32, 3), np.uint8)
    pixels[0, 10, 20] = 255
    assert np.argwhere(render_views(pixels, "shift")[0, ..., 0])[:, 1:].tolist() == [[12, 20], [8, 20], [10, 22], [10, 18]]


def test_partial_fit_equals_fit_on_all_images(ddpm):
    labels = list("bbddabdc")
    expected = difnb.DiffusionProbe(ddpm).fit(IMAGES[:8], labels)
    probe = difnb.DiffusionProbe(ddpm).partial_fit(IMAGES[:4], labels[:4]).partial_fit(IMAGES[4:7], labels[4:7])
    probe.partial_fit(IMAGES[7:8], labels[7:])
    np.testing.assert_allclose(probe.predict_proba(IMAGES[8:]), expected.predict_proba(IMAGES[8:]), atol=1e-4)
    np.testing.assert_allclose(probe.get_held_out_log_probabilities(), expected.get_held_out_log_probabilities(), atol=1e-4)


def test_partial_fit_rejects_conflicting_label_and_preserves_state(ddpm):
    probe = difnb.DiffusionProbe(ddpm).fit(IMAGES[:2], list("ab"))
    with pytest.raises(ValueError, match="under two labels"):
        probe.partial_fit(IMAGES[:1], ["c"])
    assert probe.predict(IMAGES[:2]).tolist() == ["a", "b"]


def test_partial_fit_after_load_requires_support(ddpm, tmp_path):
    probe = difnb.DiffusionProbe(ddpm).fit(IMAGES[:4], list("aabb"))
    probe.save(tmp_path / "default")
    probe.save(tmp_path / "complete", include_support=True)
    with pytest.raises(ValueError, match="include_support"):
        difnb.load(tmp_path / "default", ddpm).partial_fit(IMAGES[4:6], list("ac"))
    loaded_probe = difnb.load(tmp_path / "complete", ddpm).partial_fit(IMAGES[4:6], list("ac"))
    np.testing.assert_allclose(
        loaded_probe.predict_proba(IMAGES[6:]), probe.partial_fit(IMAGES[4:6], list("ac")).predict_proba(IMAGES[6:])
    )


def test_saved_one_shot_head_does_not_decode_to_support_images(model, garments, tmp_path):
    images = list(encode_images(model, garments[0][:160]))
    difnb.DiffusionProbe(model, augment=False).fit(images[:10], range(10)).save(tmp_path)
    probe = difnb.load(tmp_path, model)
    latents = torch.stack([image.latent for image in images])
    features = torch.cat(FeatureExtractor(model, Batcher(64)).extract_features(latents, probe.timestep_, probe.layers_), 1)
    features = (features - features[10:].mean(0)).numpy()
    targets = (latents - latents[10:].mean(0)).flatten(1).numpy()
    decoder = Ridge(0.03 * np.square(features).sum(1).mean(), fit_intercept=False).fit(features[10:], targets[10:])

    def compute_similarities(reconstructions):
        return np.square(cosine_similarity(targets[:10], reconstructions))

    unrelated_similarity = compute_similarities(targets[10:]).max(1).mean()
    assert compute_similarities(decoder.predict(features[:10])).diagonal().mean() > unrelated_similarity
    assert compute_similarities(decoder.predict(probe.weights_.T.numpy())).diagonal().mean() < unrelated_similarity
    saved_tensors = load_file(next(tmp_path.glob("*.safetensors")))
    assert [name for name, tensor in saved_tensors.items() if tensor.ndim > 1] == ["/state/weights"]


def test_held_out_log_probabilities_follow_input_order(probe, support):
    predictions = probe.classes_[probe.get_held_out_log_probabilities().argmax(1)]
    assert np.mean(predictions == support.labels) == pytest.approx(probe.held_out_accuracy_)
    assert probe.held_out_accuracy_ > 0.7


def test_class_prior_from_latents_covers_absent_and_singleton_classes(ddpm):
    latents = [EncodedImage.from_latent(latent) for latent in ddpm.encode(IMAGES[:6])]
    probe = difnb.DiffusionProbe(ddpm).fit(latents[:5], list("adacc"))
    held_out_log_probabilities = probe.get_held_out_log_probabilities(list("abcd"))
    probabilities = np.exp(probe.predict_log_proba(latents[5:], list("abcd")))[0]
    assert np.isnan(held_out_log_probabilities).any(1).tolist() == [False, True, False, False, False]
    assert probabilities[1] == pytest.approx(1 / 7)
    assert probabilities.sum() == pytest.approx(1)


def test_non_finite_activations_raise_floating_point_error(ddpm):
    latents = [EncodedImage(torch.full(ddpm.latent_shape, torch.nan), key) for key in range(2)]
    with pytest.raises(FloatingPointError, match="not finite"):
        difnb.DiffusionProbe(ddpm, augment=False).fit(latents, list("ab"))


@pytest.mark.parametrize("settings", [{"model": "mini-sd"}, {"seed": -1}, {"augment": "no"}, {"batch_size": 0}])
def test_invalid_setting_error_names_parameter(ddpm, settings):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(settings))} must"):
        difnb.DiffusionProbe(**{"model": ddpm} | settings).fit(IMAGES[:2], list("ab"))


@pytest.mark.slow
def test_probe_experiments_accuracy_exceeds_chance(tmp_path):
    notebook = Path(__file__).parents[2] / "nbs" / "probe_experiments.ipynb"
    parameters = {"only": "wardrobe-sketch", "ways": 4, "n_test": 40, "out": str(tmp_path / "out")}
    papermill.execute_notebook(notebook, tmp_path / "executed.ipynb", parameters, cwd=tmp_path, progress_bar=False)
    assert pd.read_csv(tmp_path / "out" / "results.csv").set_index("method").value["Diffusion probe"] > 50
