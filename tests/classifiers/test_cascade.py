"""The cascade's shortlists, evidence weights, frozen components and cost."""

import copy

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator

import difnb
from difnb.classifiers.calibration import Calibration
from difnb.selection.evidence import Evidence, select_shortlists
from difnb.splits import few_shot

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
LABELS = list("abcabc")


class UniformClassifier(difnb.Classifier):
    """A classifier whose scores are equal for all classes."""

    def fit(self, images, labels):
        self.classes_ = np.unique(labels)
        return self

    def classify(self, images):
        scores = np.zeros((len(images), len(self.classes_)))
        return difnb.Classification(self.classes_, scores, scores + 1, np.zeros(len(images), int))


@pytest.fixture(scope="module")
def cascade(ddpm):
    return difnb.Cascade(difnb.DiffusionProbe(ddpm), difnb.TiF(ddpm, steps=1), folds=1).fit(IMAGES[:6], LABELS)


@pytest.mark.parametrize(
    ("max_length", "coverage", "expected"), [(5, 0.4, [1]), (5, 0.7, [1, 3]), (5, 0.9, [0, 1, 3]), (2, 1, [1, 3])]
)
def test_shortlist_has_fewest_classes_that_reach_coverage(max_length, coverage, expected):
    assert np.flatnonzero(select_shortlists(np.array([[0.15, 0.5, 0.05, 0.3]]), max_length, coverage)).tolist() == expected


def test_combine_terms_returns_weighted_product_of_probabilities():
    evidence = Evidence(
        probe_log_probabilities=np.log([[0.6, 0.3, 0.1]]),
        is_shortlisted=np.array([[True, True, False]]),
        judge_scores=np.array([[np.log(4), 0, np.inf]]),
        trial_counts=np.array([[4, 4, 0]]),
        calls=np.array([9]),
    )
    np.testing.assert_allclose(np.exp(evidence.combine_terms((1, 1), Calibration(relative=False))), [[0.3, 0.6, 0.1]])


def test_confidence_above_threshold_skips_trials(cascade, monkeypatch):
    monkeypatch.setattr(difnb.TiF, "classify", None)
    result = copy.deepcopy(cascade).set_params(sure=0.01).classify(IMAGES[6:])
    assert result.calls.tolist() == [1] * 6
    assert not result.draws.any()
    np.testing.assert_allclose(np.exp(-result.scores), cascade.probe_.predict_proba(IMAGES[6:]))


def test_each_image_is_encoded_once(ddpm, monkeypatch):
    image_counts = []
    encode_sources = type(ddpm).encode_sources

    def record_image_count(self, images):
        image_counts.append(len(images))
        return encode_sources(self, images)

    monkeypatch.setattr(type(ddpm), "encode_sources", record_image_count)
    judge = difnb.TiF(ddpm, steps=1, evaluator=difnb.Exhaustive(1))
    cascade = difnb.Cascade(difnb.DiffusionProbe(ddpm), judge, sure=1, folds=1).fit(IMAGES[:6], LABELS)
    assert cascade.classify(IMAGES[6:]).draws.any(1).all()
    assert sum(image_counts) == 12


def test_frozen_components_are_not_refitted_and_can_be_saved(cascade, ddpm, tmp_path):
    frozen_cascade = difnb.Cascade(FrozenEstimator(cascade.probe_), FrozenEstimator(cascade.judge_), folds=1).fit(
        IMAGES[:6], LABELS
    )
    assert frozen_cascade.judge_ is cascade.judge_
    assert frozen_cascade.evidence_weights_ == pytest.approx(cascade.evidence_weights_)
    frozen_cascade.save(tmp_path)
    np.testing.assert_allclose(difnb.load(tmp_path, ddpm).predict_proba(IMAGES[6:]), cascade.predict_proba(IMAGES[6:]), atol=1e-5)


def test_inaccurate_judge_does_not_reduce_accuracy(model):
    data = difnb.load_data("fashion-mnist").only(["Bag", "Sandal", "Trouser"])
    permuted_labels = {"Bag": "Sandal", "Sandal": "Trouser", "Trouser": "Bag"}
    support = few_shot(data.train, 6)
    targets = [permuted_labels[label] for label in data.test.labels[:15]]
    judge = difnb.ZeroShot(model, data.classes, evaluator=difnb.Exhaustive(2))
    cascade = difnb.Cascade(difnb.DiffusionProbe(model, augment=False), judge, sure=1)
    cascade.fit(support.images, [permuted_labels[label] for label in support.labels])
    assert judge.score(data.test.images[:15], targets) < 0.3
    assert cascade.score(data.test.images[:15], targets) >= cascade.probe_.score(data.test.images[:15], targets)


def test_judge_without_held_out_gain_runs_only_if_keep_or_sure_is_given(model, tmp_path):
    data = difnb.load_data("fashion-mnist").only(["Coat", "Pullover", "Shirt"])
    support = few_shot(data.train, 9)
    images = data.test.images[:8]
    judge = difnb.TiF(model, steps=1, learning_rate=1e-9, evaluator=difnb.Exhaustive(2))
    difnb.Cascade(difnb.DiffusionProbe(model, augment=False), judge).fit(support.images, support.labels).save(tmp_path)
    cascade = difnb.load(tmp_path, model)
    result = cascade.classify(images)
    assert result.calls.tolist() == [1] * 8
    np.testing.assert_allclose(np.exp(-result.scores), cascade.probe_.predict_proba(images))
    for settings in ({"keep": 3}, {"sure": 1}):
        assert copy.copy(cascade).set_params(**settings).classify(images).draws.any()


def test_budget_increases_when_judge_is_more_accurate_than_probe(model):
    data = difnb.load_data("fashion-mnist").only(["Ankle boot", "Bag", "Coat", "Dress", "Sandal", "Sneaker", "Trouser"])
    support = few_shot(data.train, 2)
    test_set = data.test.subset(slice(8))
    judge = difnb.ZeroShot(model, data.classes, evaluator=difnb.Exhaustive(2))
    cascade = difnb.Cascade(UniformClassifier(), judge, folds=1).fit(support.images, support.labels)
    assert cascade.get_budget(cascade.budget_index_).max_length > 5
    assert cascade.predict(test_set.images).tolist() == judge.predict(test_set.images).tolist()


def test_inference_settings_propagate_to_fitted_judge(cascade, ddpm, tmp_path):
    modified_cascade = copy.deepcopy(cascade).set_params(sure=1, judge__evaluator=difnb.Exhaustive(2))
    original_scores = modified_cascade.classify(IMAGES[6:]).scores
    modified_cascade.set_params(judge__evaluator__steps=3)
    modified_cascade.judge.weights = "uniform"
    modified_cascade.save(tmp_path)
    loaded_cascade = difnb.load(tmp_path, ddpm)
    result = loaded_cascade.classify(IMAGES[6:])
    assert loaded_cascade.judge_.weights == "uniform"
    assert result.draws.max() == 3
    assert not np.allclose(result.scores, original_scores)
    np.testing.assert_allclose(result.scores, modified_cascade.classify(IMAGES[6:]).scores, rtol=1e-4)
    with pytest.raises(NotFittedError, match="judge__rank"):
        modified_cascade.set_params(judge__rank=2).predict(IMAGES[6:])


@pytest.mark.parametrize("settings", [{"keep": 0}, {"sure": 90}, {"folds": -1}, {"judge": "TiF"}])
def test_invalid_setting_error_names_parameter(cascade, settings):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(settings))} must"):
        difnb.Cascade(**cascade.get_params(deep=False) | settings).fit(IMAGES[:6], LABELS)


def test_components_with_different_classes_are_rejected(cascade):
    with pytest.raises(ValueError, match="same classes, but only one has 'c'"):
        difnb.Cascade(cascade.probe, FrozenEstimator(cascade.judge_)).fit(IMAGES[:2], list("ab"))
