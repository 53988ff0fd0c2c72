"""The class prior: screening statistics, the probe of a fit, and a distilled probe."""

import copy

import numpy as np
import pytest
import torch
from scipy.stats import zscore

import difnb
from difnb.classifiers import class_prior, diffusion
from difnb.data.synthetic import GARMENTS
from difnb.evaluators.base import ClassPrior, replay_evaluation
from difnb.evaluators.race import PRIOR_EXPONENT
from difnb.evaluators.screening import build_screening_request, estimate_screening_cost, screen_classes
from difnb.models.base import EncodedImage, encode_images
from difnb.scoring.driver import BatchDriver
from difnb.scoring.scorer import Scorer
from difnb.scoring.screening_statistics import compute_screening_scores

SHORT_RACE = difnb.Race(min_draws=2, max_draws=2)


@pytest.fixture(scope="module")
def one_shot_tif(model, garments):
    """One image for each of 40 classes: none can be held out for a probe, and they suffice for screening statistics."""
    return difnb.TiF(model, steps=2, draws=1, evaluator=SHORT_RACE).fit(garments[0][:40], range(40))


@pytest.fixture(scope="module")
def support():
    return difnb.splits.few_shot(difnb.load_data("fashion-mnist").train.only(GARMENTS[:7]), 2)


@pytest.fixture(scope="module")
def two_shot_tif(model, support):
    return difnb.TiF(model, steps=2, draws=1).fit(support.images, support.labels)


@pytest.fixture(scope="module")
def distilled_classifier(model, garments):
    return difnb.ZeroShot(model, GARMENTS, evaluator=SHORT_RACE).distill_probe(garments[0][:30])


def count_prior_calls(result):
    return (result.calls - result.draws.sum(1)).tolist()


def test_screening_statistics_are_moments_on_other_classes(model, one_shot_tif):
    task = one_shot_tif.build_scoring_task()
    request = build_screening_request(difnb.EvaluationContext(np.arange(40), task.weights, alpha_bar=model.alpha_bar.numpy()))
    latents = one_shot_tif.support_latents_[one_shot_tif.class_indices_.argsort()]
    samples = [
        [EncodedImage.from_latent(latent).generate_noise(0, index) for index in request.trial_indices[::2]] for latent in latents
    ]
    noise = torch.tensor(np.stack([samples, np.negative(samples)], 2)).flatten(0, 2)
    trial_count = len(request.timesteps)
    estimates = Scorer(model, task.conditions).estimate_errors_by_gradient(
        latents.repeat_interleave(trial_count, 0),
        torch.full((len(noise), 40), 1 / 40),
        torch.tensor(request.timesteps).repeat(40),
        noise,
    )
    scores = zscore(estimates.double(), axis=1).reshape(40, trial_count, 40).mean(1)
    other_scores = scores.T[~np.eye(40, dtype=bool)].reshape(40, 39)
    (statistics,) = one_shot_tif.screening_statistics_.values()
    np.testing.assert_allclose(statistics, [other_scores.mean(1), other_scores.std(1)], atol=0.01)


def test_screening_statistics_remove_constant_class_bias():
    estimates = 5 + np.outer([-3, -2, 0, 1, 1, 3], [0.1, 0.01, 0.1, 0.2]) + 1e-4 * np.random.default_rng(0).random((6, 4))
    statistics = np.array([[-1.5, 0, 0, 0, 0, 1.5], np.ones(6)])
    context = difnb.EvaluationContext(np.arange(6), np.ones(1000), ClassPrior(screening_statistics=statistics))
    assert replay_evaluation(screen_classes(context), lambda request: estimates).argmax() == 1


@pytest.mark.parametrize("shift, is_shortlisted", [(100, True), (-100, False)])
def test_screening_statistics_determine_shortlist(one_shot_tif, garments, shift, is_shortlisted):
    shifted_classifier = copy.copy(one_shot_tif)
    shifted_classifier.screening_statistics_ = {
        (): one_shot_tif.screening_statistics_[()] + [[shift], [0]] * (np.arange(40) == 7)
    }
    assert (shifted_classifier.classify(garments[0][50:51]).draws[0, 7] > 0) == is_shortlisted


@pytest.mark.parametrize("fixture_name", ["one_shot_tif", "two_shot_tif", "distilled_classifier"])
def test_save_without_support_preserves_class_prior(request, fixture_name, model, garments, tmp_path):
    classifier = request.getfixturevalue(fixture_name)
    classifier.save(tmp_path, calibrate=False)
    loaded_classifier = difnb.load(tmp_path, model)
    expected = classifier.classify(garments[0][50:52], SHORT_RACE)
    actual = loaded_classifier.classify(garments[0][50:52], SHORT_RACE)
    assert not hasattr(getattr(loaded_classifier, "probe_", loaded_classifier), "support_latents_")
    assert actual.calls.tolist() == expected.calls.tolist()
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4)


def test_screening_scores_are_none_without_memory_for_backward_pass(model, one_shot_tif, garments, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Scorer, "estimate_errors_by_gradient", raise_out_of_memory)
    driver = BatchDriver(one_shot_tif.build_scoring_task(), 64, 0, "l2")
    assert compute_screening_scores(driver, list(encode_images(model, garments[0][:1]))) is None


def test_fitted_probe_replaces_screening(two_shot_tif, garments):
    assert count_prior_calls(two_shot_tif.classify(garments[0][50:52], SHORT_RACE)) == [1, 1]


def test_overconfident_probe_still_shortlists_five_classes(two_shot_tif, garments, monkeypatch):
    monkeypatch.setattr(difnb.DiffusionProbe, "predict_log_proba", lambda *arguments: -100.0 * np.arange(7)[None])
    result = two_shot_tif.classify(garments[0][50:51], SHORT_RACE)
    assert np.flatnonzero(result.draws[0]).tolist() == [0, 1, 2, 3, 4]


def test_race_discounts_a_class_by_the_probes_odds(two_shot_tif, garments, monkeypatch):
    odds = np.array([1, 0.5, 0.25, 0.2, 0.15, 0.1, 0.05])
    monkeypatch.setattr(difnb.DiffusionProbe, "predict_log_proba", lambda *arguments: np.log(odds / odds.sum())[None])
    (prior,) = two_shot_tif.prepare_scoring_task(difnb.Race()).class_prior([None])
    np.testing.assert_allclose(np.exp(PRIOR_EXPONENT * (prior.log_probabilities - prior.log_probabilities[0])), odds)


def test_probe_is_skipped_with_candidates_or_fixed_schedule(two_shot_tif, garments):
    assert count_prior_calls(two_shot_tif.classify(garments[0][50:52], SHORT_RACE, [GARMENTS[:2]] * 2)) == [0, 0]
    assert count_prior_calls(two_shot_tif.classify(garments[0][50:52], difnb.Exhaustive(1))) == [0, 0]


def test_class_prior_replaces_upper_tree_levels_by_default(two_shot_tif):
    classifier = copy.copy(two_shot_tif).set_params(tree={"first": GARMENTS[:3], "second": GARMENTS[3:7]})
    assert classifier.resolve_evaluator(None) == difnb.Race()
    assert classifier.set_params(evaluator=SHORT_RACE).resolve_evaluator(None).within == [SHORT_RACE]


@pytest.mark.parametrize("probe_recall, screening_recall, has_probe", [(0.5, 0.4, True), (0.5, 0.6, False)])
def test_higher_recall_selects_class_prior(two_shot_tif, support, monkeypatch, probe_recall, screening_recall, has_probe):
    recalls = iter([probe_recall, screening_recall])
    monkeypatch.setattr(class_prior, "compute_recall", lambda *arguments: next(recalls))
    monkeypatch.setattr(difnb.DiffusionProbe, "fit", lambda *arguments, groups: two_shot_tif.probe_)
    images = list(map(EncodedImage.from_latent, two_shot_tif.support_latents_))
    driver = BatchDriver(two_shot_tif.build_scoring_task(), 64, 0, "l2")
    probe, _ = class_prior.fit_class_prior(
        driver, images, two_shot_tif.classes_, two_shot_tif.class_indices_.numpy(), np.arange(14)
    )
    assert (probe is not None) == has_probe


def test_partial_fit_without_support_discards_probe(two_shot_tif, model, garments, tmp_path):
    two_shot_tif.save(tmp_path, calibrate=False)
    extended_classifier = difnb.load(tmp_path, model).partial_fit(garments[0][60:62], ["new"] * 2)
    assert count_prior_calls(extended_classifier.classify(garments[0][50:51], SHORT_RACE)) == [estimate_screening_cost(8)]


def test_distilled_probe_replaces_screening(distilled_classifier, garments):
    assert count_prior_calls(distilled_classifier.classify(garments[0][30:32])) == [1, 1]


def test_distilled_probe_reproduces_teacher_labels(distilled_classifier, model, garments):
    expected = difnb.ZeroShot(model, GARMENTS, evaluator=SHORT_RACE).predict(garments[0][:10])
    assert np.mean(distilled_classifier.probe_.predict(garments[0][:10]) == expected) >= 0.6


def test_changing_classes_discards_distilled_probe(distilled_classifier, garments):
    modified_classifier = copy.copy(distilled_classifier).set_params(classes=[*GARMENTS, "hat"])
    assert count_prior_calls(modified_classifier.classify(garments[0][30:31])) == [estimate_screening_cost(11)]


def test_probe_from_generated_images_ranks_real_images(model, three_class_data, monkeypatch):
    monkeypatch.setattr(diffusion, "GENERATED_IMAGES_PER_CLASS", 3)
    classifier = difnb.ZeroShot(model, three_class_data.classes).distill_probe()
    assert classifier.probe_.score(three_class_data.images, three_class_data.labels) > 0.5
    priors = classifier.prepare_scoring_task(SHORT_RACE).class_prior(list(encode_images(model, three_class_data.images[:1])))
    np.testing.assert_allclose(np.diff(np.sort(priors[0].log_probabilities)), class_prior.RANK_EXPONENT * np.log([3 / 2, 2]))


@pytest.mark.parametrize("image_count", [0, 1])
def test_distill_probe_requires_two_predicted_classes(model, garments, image_count):
    with pytest.raises(ValueError, match=f"at least 2 predicted classes, got {image_count}"):
        difnb.ZeroShot(model, GARMENTS[:2]).distill_probe(garments[0][:image_count])
