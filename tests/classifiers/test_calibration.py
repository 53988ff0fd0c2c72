"""Calibration of probabilities, and explanations under class offsets."""

import copy

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import difnb
from difnb.classifiers.calibration import Calibration


@pytest.fixture(scope="module")
def reference_classifier(model, three_class_data):
    return difnb.TiF(model, steps=1, evaluator=difnb.Exhaustive(1)).fit(three_class_data.images, three_class_data.labels)


@pytest.fixture
def tif(reference_classifier):
    return copy.deepcopy(reference_classifier)


@pytest.fixture
def calibrated_tif(tif, three_class_data, garments):
    return tif.calibrate(garments[0][-3:], three_class_data.classes)


def test_cross_validation_scores_only_held_out_images(tif, monkeypatch):
    classify = difnb.TiF.classify
    is_in_support = []

    def record_images(self, images):
        is_in_support.extend((self.support_latents_ == image.latent).flatten(1).all(1).any().item() for image in images)
        return classify(self, images)

    monkeypatch.setattr(difnb.TiF, "classify", record_images)
    assert tif.calibrate().calibration_.fitted_on == 12
    assert is_in_support == [False] * 12


def test_calibrate_requires_fit(model):
    with pytest.raises(NotFittedError):
        difnb.TiF(model).calibrate()


def test_batch_size_does_not_invalidate_calibration(calibrated_tif):
    assert calibrated_tif.set_params(batch_size=8).calibration_.fitted_on == 3


def test_inference_setting_invalidates_calibration(calibrated_tif):
    assert not hasattr(calibrated_tif.set_params(scale=0.3), "calibration_")


def test_refit_invalidates_calibration(calibrated_tif, three_class_data):
    assert not hasattr(calibrated_tif.fit(three_class_data.images, three_class_data.labels), "calibration_")


@pytest.mark.parametrize(
    ("labels", "message"), [(["Hat", "Bag"], "'Hat' is not one of the classes"), (["Bag"], "2 images but 1 labels")]
)
def test_calibrate_rejects_invalid_labels(tif, three_class_data, labels, message):
    with pytest.raises(ValueError, match=message):
        tif.calibrate(three_class_data.images[:2], labels)


def test_confidence_stays_below_one_when_all_predictions_are_correct():
    scores = np.tile([1.0, 1.2], (6, 1))
    trial_counts = np.full((6, 2), 4)
    calibration = Calibration(relative=True).fit(scores, trial_counts, [0] * 6)
    assert 0.8 < np.exp(calibration.compute_log_probabilities(scores, trial_counts))[0, 0] < 0.97


def test_explanation_averages_to_score_gap_under_class_offsets(model, three_class_data):
    tif = difnb.TiF(model, steps=5, evaluator=difnb.Exhaustive(4)).fit(three_class_data.images[:10], three_class_data.labels[:10])
    explanation = tif.explain(three_class_data.images[11], steps=4)
    scores = np.sort(tif.classify(three_class_data.images[11:]).scores[0])
    assert any(offsets.any() for offsets in tif.offsets_.values())
    assert explanation._repr_png_().startswith(b"\x89PNG")
    np.testing.assert_allclose([explanation.heat.mean(), explanation.gaps.mean()], scores[1] - scores[0], rtol=1e-2)
