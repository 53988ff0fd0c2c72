"""Format 2: validated state, and no support image by default."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch

import difnb
from difnb.classifiers.storage import compute_checksum

IMAGES = np.random.default_rng(0).integers(0, 256, (14, 8, 8, 3), np.uint8)
LABELS = list("aaabbb")


@pytest.fixture(scope="module")
def reference_classifier(ddpm):
    return difnb.TiF(ddpm, steps=2, evaluator=difnb.Exhaustive(3)).fit(IMAGES[:6], LABELS)


@pytest.fixture
def tif(reference_classifier):
    return copy.deepcopy(reference_classifier)


def count_stored_images(directory, latents):
    """The number of `latents` that occur in the bytes of the saved files."""
    content = b"".join(path.read_bytes() for path in directory.iterdir())
    return sum(latent.contiguous().numpy().tobytes() in content for latent in latents)


def edit_index(directory, edit):
    index = json.loads((directory / "classifier.json").read_text())
    edit(index["classifier"])
    index["checksum"] = compute_checksum({name: index[name] for name in ("classifier", "weights")})
    (directory / "classifier.json").write_text(json.dumps(index))


def test_default_save_contains_no_support_image(tif, tmp_path):
    tif.save(tmp_path / "default")
    tif.save(tmp_path / "complete", include_support=True)
    assert count_stored_images(tmp_path / "complete", tif.support_latents_) == 6
    assert count_stored_images(tmp_path / "default", tif.support_latents_) == 0
    tensors = safetensors.torch.load_file(next((tmp_path / "default").glob("*.safetensors")))
    assert all(tensor.shape[-3:] != tif.model.latent_shape for tensor in tensors.values())


def test_save_calibrates_and_load_preserves_probabilities(tif, tmp_path, capsys):
    tif.save(tmp_path)
    assert "calibrate=False skips" in capsys.readouterr().err
    loaded_classifier = difnb.load(tmp_path, tif.model)
    assert loaded_classifier.calibration_.fitted_on == 6
    np.testing.assert_allclose(loaded_classifier.predict_proba(IMAGES[6:]), tif.predict_proba(IMAGES[6:]))


def test_calibration_without_support_raises_error_naming_include_support(tif, tmp_path):
    tif.save(tmp_path, calibrate=False)
    loaded_classifier = difnb.load(tmp_path, tif.model)
    assert loaded_classifier.predict(IMAGES[6:]).tolist() == tif.predict(IMAGES[6:]).tolist()
    with pytest.raises(ValueError, match="include_support"):
        loaded_classifier.predict_proba(IMAGES[6:])
    assert loaded_classifier.calibrate(IMAGES[6:12], LABELS).calibration_.fitted_on == 6


def test_partial_fit_without_support_preserves_delta(tif, tmp_path):
    tif.save(tmp_path)
    delta = tif.delta_
    loaded_classifier = difnb.load(tmp_path, tif.model).partial_fit(IMAGES[6:9], list("ccc"))
    tif.partial_fit(IMAGES[6:9], list("ccc"))
    assert loaded_classifier.delta_ == delta
    assert tif.delta_ != delta
    np.testing.assert_allclose(loaded_classifier.errors(IMAGES[9:], 2), tif.errors(IMAGES[9:], 2), rtol=1e-5)
    assert loaded_classifier.predict_proba(IMAGES[9:]).shape == (5, 3)
    with pytest.raises(ValueError, match="include_support"):
        loaded_classifier.partial_fit(IMAGES[9:10], ["d"])
    assert loaded_classifier.classes_.tolist() == ["a", "b", "c"]


def test_class_bias_is_preserved_without_support(ddpm, tmp_path):
    tif = difnb.TiF(ddpm, steps=2, evaluator=difnb.Exhaustive(3)).fit(IMAGES[:4], list("aaab"))
    tif.save(tmp_path, calibrate=False)
    loaded_classifier = difnb.load(tmp_path, tif.model)
    np.testing.assert_allclose(loaded_classifier.classify(IMAGES[6:]).scores, tif.classify(IMAGES[6:]).scores)
    with pytest.raises(ValueError, match="include_support"):
        loaded_classifier.set_params(scale=0.3).predict(IMAGES[6:])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda node: node["state"].pop("adapters"), r"lacks \['adapters'\]"),
        (lambda node: node["state"].update(delta="large"), "state 'delta' of TiF is invalid"),
        (lambda node: node["state"].update(predict=1), "no state named 'predict'"),
        (lambda node: node["config"].update(color=1), "config of TiF is invalid"),
        (lambda node: node["state"].clear(), "does not describe a fitted classifier"),
        (lambda node: node["config"].update(model={"model": {}}), "invalid entry"),
        (lambda node: node["state"].update(classes={"labels": 3}), "invalid entry"),
        (lambda node: node.update(type="os:system"), "'os:system' is not registered"),
        (lambda node: node.update(type="load_model"), "'load_model' is not registered"),
    ],
)
def test_invalid_file_is_rejected(tif, tmp_path, edit, message):
    tif.save(tmp_path, calibrate=False)
    edit_index(tmp_path, edit)
    with pytest.raises(ValueError, match=message):
        difnb.load(tmp_path, tif.model)


def test_checkpoint_and_cluster_in_file_are_ignored(tif, tmp_path):
    tif.save(tmp_path, calibrate=False)
    edit_index(tmp_path, lambda node: node["config"].update(checkpoint="elsewhere", cluster="local"))
    loaded_classifier = difnb.load(tmp_path, tif.model)
    assert loaded_classifier.checkpoint is True
    assert loaded_classifier.cluster is None


def test_restoring_training_setting_preserves_loaded_calibration(tif, tmp_path):
    tif.save(tmp_path)
    loaded_classifier = difnb.load(tmp_path, tif.model).set_params(rank=1).set_params(rank=tif.rank)
    assert loaded_classifier.calibration_ == tif.calibration_


def test_unsupported_label_type_fails_before_calibration(ddpm, tmp_path, capsys):
    tif = difnb.TiF(ddpm, steps=1).fit(IMAGES[:4], [b"a", b"a", b"b", b"b"])
    with pytest.raises(TypeError, match="cannot be stored"):
        tif.save(tmp_path)
    assert "Calibrating" not in capsys.readouterr().err
