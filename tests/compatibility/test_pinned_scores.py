"""Every classifier and evaluator reproduces the results that record_pinned_scores.py recorded."""

import json

import pytest
from compatibility_tasks import CENTRED_TOLERANCE, assert_scores_close
from record_pinned_scores import CASES, CLASSIFIER_CASES, EVALUATOR_CASES, PINNED_SCORES_PATH, RACE_CASES

# These cases train on generated images, which amplify the rounding differences between CPU kernels.
TOLERANCES = {"TiF-published": 3e-2, "CaFo-generated": 3e-2}


def assert_matches_recording(name):
    expected = json.loads(PINNED_SCORES_PATH.read_text())[name]
    actual = CASES[name]()
    assert actual["classes"] == expected["classes"]
    assert actual["draws"] == expected["draws"]
    assert actual["calls"] == expected["calls"]
    assert_scores_close(actual["scores"], expected["scores"], TOLERANCES.get(name, CENTRED_TOLERANCE))


@pytest.mark.parametrize("name", CLASSIFIER_CASES)
def test_classifier_reproduces_pinned_scores(name):
    assert_matches_recording(name)


@pytest.mark.parametrize("name", EVALUATOR_CASES)
def test_evaluator_reproduces_pinned_scores(name):
    assert_matches_recording(name)


@pytest.mark.parametrize("name", RACE_CASES)
def test_race_reproduces_pinned_scores(name):
    assert_matches_recording(name)
