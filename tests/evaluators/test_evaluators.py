"""The flat evaluators, on tables of errors instead of a model."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax
from scipy.stats import norm, sem

from difnb import EvaluationContext, Exhaustive, Race, Staged
from difnb.evaluators.base import ClassPrior, replay_evaluation
from difnb.evaluators.race import compute_relative_regret, estimate_standard_errors

UNIFORM_WEIGHTS = np.ones(1000)


def replay_table(evaluator, table, weights=UNIFORM_WEIGHTS, prior=None, axis="timesteps"):
    """Run `evaluator` on a `table` (classes, 1000) that is indexed by the requests' `axis`. Estimates are exact."""
    evaluations = []

    def get_errors(request):
        if not request.is_approximate:
            evaluations.extend((index, trial) for index in request.class_indices for trial in request.trial_indices)
        return table[np.ix_(request.class_indices, getattr(request, axis) % 1000)]

    result = replay_evaluation(
        evaluator.run(EvaluationContext(np.arange(len(table)), weights, prior or ClassPrior())), get_errors
    )
    assert len(set(evaluations)) == len(evaluations), "an evaluation was requested twice"
    assert result.trial_counts.sum() == len(evaluations)
    return result


@pytest.mark.parametrize(
    "class_count, keep, samples, expected_stage_sizes, expected_calls",
    [
        (101, [20, 10, 5, 1], [20, 50, 100, 500], [20, 50, 80, 350], 5570),
        (10, [5, 1], [50, 500], [50, 450], 2750),
        (100, [20, 10, 5, 1], [20, 50, 100, 500], [20, 50, 80, 350], 5550),
        (37, [5, 1], [25, 250], [25, 225], 2050),
        (102, [20, 10, 5, 1], [20, 50, 100, 500], [20, 50, 80, 350], 5590),
        (10, [5, 1], [100, 500], [100, 400], 3000),
        (1000, [500, 50, 10, 1], [50, 100, 500, 1000], [50, 100, 400, 450], 124_500),
        (113, [25, 10, 5, 1], [50, 100, 500, 1000], [50, 100, 400, 450], 14_400),
        (8, [4, 2, 1], [128, 256, 500], [128, 171, 201], 2110),
        (150, [50, 20, 5, 1], [32, 128, 256, 500], [32, 102, 171, 195], 14_295),
        (200, [50, 20, 5, 1], [32, 128, 256, 500], [32, 102, 171, 195], 15_895),
    ],
)
def test_staged_matches_published_call_counts(class_count, keep, samples, expected_stage_sizes, expected_calls):
    staged_evaluator = Staged(keep, samples)
    table = np.random.default_rng(0).random((class_count, 1000))
    assert [len(timesteps) for timesteps in staged_evaluator.get_stage_timesteps()] == expected_stage_sizes
    assert replay_table(staged_evaluator, table).trial_counts.sum() == expected_calls


@pytest.mark.parametrize(
    "samples, expected",
    [([20, 50, 100, 500], range(25, 976, 50)), ([25, 250], range(22, 983, 40)), ([50, 500], range(11, 992, 20))],
)
def test_first_stage_matches_published_timesteps(samples, expected):
    assert Staged([1] * len(samples), samples).get_stage_timesteps()[0].tolist() == list(expected)


def test_staged_ranks_by_weighted_mean_of_all_stages():
    table = np.zeros((3, 1000))
    table[:, 750] = [1, 4, 5]  # the first stage
    table[:, 250] = [3, 1, 0]  # the second stage
    early_weights = np.where(np.arange(1000) < 500, 9.0, 1.0)
    assert replay_table(Staged([2, 1], [1, 2]), table).scores.argmin() == 0
    assert replay_table(Staged([2, 1], [1, 2]), table, early_weights).scores.argmin() == 1


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.sampled_from([Race(), Race(2), Staged([3, 1], [5, 20]), Exhaustive(7)]), st.integers(2, 30), st.integers(0, 10**6))
def test_scores_are_equivariant_to_class_order_and_scale(evaluator, class_count, seed):
    rng = np.random.default_rng(seed)
    table = rng.random((class_count, 1000)) + rng.random((class_count, 1))
    order = rng.permutation(class_count)
    result = replay_table(evaluator, table)
    assert result.trial_counts[result.scores.argmin()] == result.trial_counts.max()
    np.testing.assert_allclose(replay_table(evaluator, table[order] / 1024).scores, result.scores[order] / 1024)


@pytest.mark.parametrize(
    "create_evaluator, message",
    [
        (lambda: Staged([5, 1], [50]), "equal length"),
        (lambda: Staged([5, 2], [50, 500]), "end in 1"),
        (lambda: Staged([0, 1], [50, 500]), "keep must be"),
        (lambda: Staged([1], [2000]).get_stage_timesteps(), "has 1000 time-steps"),
        (lambda: Staged([1], [5], loss="huber"), "one of l2, l1"),
        (lambda: Exhaustive(0), "steps must be"),
        (lambda: Exhaustive(1001).get_timesteps(), "has 1000 time-steps"),
        (lambda: Race(z=0), "z must be"),
        (lambda: Race(min_draws=8, max_draws=4), "max_draws must be an integer >= 8"),
        (lambda: Race(max_accuracy_drop=0), "max_accuracy_drop must be"),
        (lambda: Race(max_accuracy_drop=101), "must be <= 100"),
    ],
)
def test_invalid_settings_raise_value_error(create_evaluator, message):
    with pytest.raises(ValueError, match=message):
        create_evaluator()


def test_relative_regret_matches_numerical_integration():
    z = np.array([0, 0.5, 2])
    expected = np.array([norm.expect(lambda x, shift=shift: x - shift, lb=shift) for shift in z])
    np.testing.assert_allclose(compute_relative_regret(z), expected / expected[0], rtol=1e-6)


def test_standard_error_discounts_noise_that_cancels_within_pairs():
    rng = np.random.default_rng(0)
    symmetric_noise = rng.normal(size=(300, 500)).repeat(2, 1)
    antisymmetric_noise = 2 * rng.normal(size=(300, 500)).repeat(2, 1) * np.resize([1, -1], 1000)
    assert estimate_standard_errors(symmetric_noise + antisymmetric_noise).mean() == pytest.approx(500**-0.5, rel=0.03)


def test_race_stops_after_min_draws_if_gaps_are_significant():
    rng = np.random.default_rng(0)
    common_noise = 100 * rng.random(1000)
    table = common_noise + np.arange(5)[:, None] + 0.01 * rng.random((5, 1000))
    assert replay_table(Race(), table).trial_counts.tolist() == [4] * 5
    assert replay_table(Race(min_draws=7), table).trial_counts.tolist() == [7] * 5


def test_race_stops_after_min_draws_if_classes_are_identical():
    assert replay_table(Race(), np.tile(np.random.default_rng(0).random(1000), (2, 1))).trial_counts.tolist() == [4, 4]


@pytest.mark.parametrize("max_draws", [5, 50])
def test_race_resolves_tie_at_max_draws(max_draws):
    table = np.random.default_rng(0).random((2, 1000))
    assert replay_table(Race(z=100, max_draws=max_draws), table).trial_counts.tolist() == [max_draws] * 2


def test_race_applies_timestep_weights():
    is_early = np.arange(1000) < 200
    table = np.stack([~is_early, is_early]).astype(float)
    assert replay_table(Race(), table).scores.argmin() == 1
    assert replay_table(Race(), table, np.where(is_early, 20.0, 1.0)).scores.argmin() == 0
    np.testing.assert_allclose(replay_table(Race(), table, is_early * 1.0).scores, [0, 0.2], atol=1e-9)


@pytest.mark.parametrize("max_accuracy_drop", [0.5, 2])
def test_accuracy_drop_does_not_significantly_exceed_setting(max_accuracy_drop):
    """The true gaps are uniform, and a gap g makes the better class correct with the probability sigmoid(4 g)."""
    rng = np.random.default_rng(0)
    losses = []
    for gap in np.linspace(0, 3, 300):
        table = rng.normal(scale=0.5**0.5, size=(2, 1000)) + [[0], [gap]]
        is_flipped = replay_table(Race(max_accuracy_drop=max_accuracy_drop), table, axis="trial_indices").scores.argmin()
        losses.append(is_flipped * np.tanh(2 * gap))
    assert np.mean(losses) > 0
    assert 100 * (np.mean(losses) - 2 * sem(losses)) <= max_accuracy_drop


@pytest.mark.parametrize("score_gap, expected_range", [(10, range(2, 3)), (0, range(15, 41))])
def test_shortlist_length_depends_on_screening_gaps(score_gap, expected_range):
    table = np.random.default_rng(0).normal(size=(40, 1000)) - score_gap * (np.arange(40) == 37)[:, None]
    assert np.count_nonzero(replay_table(Race(), table, axis="trial_indices").trial_counts) in expected_range


def test_class_prior_selects_shortlist_but_not_winner():
    table = np.array([3.0, 2, 1, 0])[:, None] + 0.01 * np.random.default_rng(0).random((4, 1000))
    prior = ClassPrior(log_softmax([0.0, -1, -4, -30]))
    result = replay_table(Race(), table, prior=prior)
    assert result.trial_counts.tolist() == [4, 4, 4, 0]
    assert result.scores.argmin() == 2
    assert replay_table(Race(max_accuracy_drop=10), table, prior=prior).scores.argmin() == 1
    assert replay_table(Race(screen=False), table, prior=prior).scores.argmin() == 3
