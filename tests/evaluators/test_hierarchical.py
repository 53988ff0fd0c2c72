"""The tree descent, on synthetic errors."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import difnb
from difnb.data.trees import TreeIndex
from difnb.evaluators.base import replay_evaluation
from difnb.hierarchy.clustering import cluster_classes

TREE = difnb.as_tree({"near": [0, 1], "correct": [2, 3], "far": [4, 5]})
CONTEXT = difnb.EvaluationContext(np.arange(6), np.ones(1000), tree_index=TreeIndex(TREE, range(6)))


@dataclass(frozen=True)
class SingleTimestep:
    loss: str = "l2"

    def run(self, context):
        timesteps = np.array([300])
        errors = yield difnb.ScoreRequest(context.candidates, timesteps, timesteps)
        accumulator = difnb.ScoreAccumulator(context.candidates)
        accumulator.add_errors(context.weights[timesteps] * errors)
        return accumulator


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(2, 60), st.integers(2, 6), st.integers(1, 3), st.booleans())
def test_descent_finds_target_in_any_tree(class_count, width, beam, has_candidates):
    rng = np.random.default_rng(class_count)
    tree = cluster_classes(list(range(class_count)), rng.exponential(size=(class_count, 2)).round(1) ** 3, width)
    tree_index = TreeIndex(tree, range(class_count))
    target = rng.integers(class_count)
    candidates = np.union1d(rng.choice(class_count, 3), [target]) if has_candidates else np.arange(class_count)
    node_errors = np.array([1.0 + (target not in leaves) for leaves in tree_index.leaf_indices])
    requested_counts = np.zeros(len(tree_index.nodes), int)

    def get_errors(request):
        assert len(request.class_indices) > 1
        requested_counts[request.class_indices] += len(request.timesteps)
        return node_errors[request.class_indices, None] + 0.1 * rng.random((len(request.class_indices), len(request.timesteps)))

    context = difnb.EvaluationContext(candidates, np.ones(1000), tree_index=tree_index)
    result = replay_evaluation(difnb.Hierarchical(tree, beam=beam).run(context), get_errors)
    assert candidates[result.scores.argmin()] == target
    assert np.isfinite(result.scores).all()
    assert result.trial_counts.tolist() == requested_counts[candidates].tolist()


@pytest.mark.parametrize("within", [difnb.Race(), difnb.Exhaustive(25), difnb.Staged([2, 1], [10, 50])])
def test_beam_recovers_from_near_tie_at_upper_level(within):
    node_errors = np.array([3, 3, 1, 3, 3, 3, 2, 2.03, 3])

    def get_errors(request):
        alternating_noise = 0.2 * np.outer(request.class_indices % 2, np.resize([1, -1], len(request.timesteps)))
        return node_errors[request.class_indices, None] + alternating_noise

    greedy_result = replay_evaluation(difnb.Hierarchical(TREE, within, beam=1).run(CONTEXT), get_errors)
    beam = replay_evaluation(difnb.Hierarchical(TREE, within, beam=3).run(CONTEXT), get_errors)
    assert greedy_result.scores.argmin() in (0, 1)
    assert beam.scores.argmin() == 2
    assert beam.trial_counts[4:].tolist() == [0, 0]


def test_user_evaluator_works_within_descent():
    node_errors = np.array([[0.0], [0], [2], [1], [0], [0], [5], [4], [7]])
    evaluation = difnb.Hierarchical(TREE, SingleTimestep(), beam=1).run(CONTEXT)
    result = replay_evaluation(evaluation, lambda request: node_errors[request.class_indices])
    assert result.scores.tolist() == [2, 2, 2, 1, 4, 4]


@pytest.mark.parametrize(
    "arguments, error_type, message",
    [
        ({"tree": 3}, TypeError, "nested dict"),
        ({"beam": 0}, ValueError, "beam must be"),
        ({"within": difnb.Race}, TypeError, "must be an evaluator"),
        ({"within": difnb.Hierarchical(TREE)}, TypeError, "flat evaluators"),
        ({"within": [difnb.Race(), difnb.Race(loss="l1")]}, ValueError, "same loss"),
    ],
)
def test_invalid_settings_raise_type_or_value_error(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        difnb.Hierarchical(**{"tree": TREE} | arguments)
