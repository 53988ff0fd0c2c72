"""Classifiers that difnb 0.1.0 saved give the results that they gave there. record_format_1.py wrote the fixtures."""

import json

import numpy as np
import pytest
from compatibility_tasks import assert_scores_close, get_encoder, get_model
from record_format_1 import DIFFUSION_TYPES, EXPECTED_PATH, FIXTURE_DIRECTORY, add_class, compute_results, get_test_images

import difnb

EXPECTED = json.loads(EXPECTED_PATH.read_text())
FIXTURE_NAMES = [name for name in EXPECTED if name not in ("Cascade", "partial_fit")]


def assert_results_match(actual, expected):
    """Compare by class, because 0.1.0 did not sort the `classes_` of a zero-shot classifier."""
    assert actual.keys() == expected.keys()
    assert sorted(map(repr, actual["classes"])) == sorted(map(repr, expected["classes"]))
    assert actual["labels"] == expected["labels"]
    assert actual.get("fitted_on") == expected.get("fitted_on")
    columns = [actual["classes"].index(label) for label in expected["classes"]]
    assert_scores_close(np.array(actual["scores"])[:, columns], expected["scores"])
    if "probabilities" in expected:
        np.testing.assert_allclose(np.array(actual["probabilities"])[:, columns], expected["probabilities"], atol=2e-3)


@pytest.mark.parametrize("name", FIXTURE_NAMES)
def test_fixture_gives_recorded_results(name):
    type_name = name.partition("-")[0]
    model = get_model() if type_name in DIFFUSION_TYPES else get_encoder()
    classifier = difnb.load(FIXTURE_DIRECTORY / name, model, device="cpu")
    assert type(classifier) is getattr(difnb, type_name)
    assert_results_match(compute_results(classifier), EXPECTED[name])


def test_cascade_opens_its_models_by_name_and_predicts():
    """The judge uses the default `Race`, whose scores may change, so only the labels' validity is checked."""
    cascade = difnb.load(FIXTURE_DIRECTORY / "Cascade", device="cpu")
    images = get_test_images()
    labels = cascade.predict(images).tolist()
    assert type(cascade) is difnb.Cascade
    assert sorted(cascade.classes_.tolist()) == sorted(EXPECTED["Cascade"]["classes"])
    assert len(labels) == len(images)
    assert set(labels) <= set(EXPECTED["Cascade"]["classes"])


def test_partial_fit_after_loading_gives_recorded_results():
    tif = difnb.load(FIXTURE_DIRECTORY / "TiF", device="cpu")
    assert_results_match(compute_results(add_class(tif)), EXPECTED["partial_fit"])
