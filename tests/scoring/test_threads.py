"""Worker threads give the results of a single thread."""

import threading

import numpy as np
import pytest
import torch

import difnb
from difnb.data.synthetic import GARMENTS
from difnb.scoring import threads


@pytest.fixture
def set_thread_count(monkeypatch):
    monkeypatch.setattr(threads, "MIN_CHUNK_SIZE", 4)
    initial_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(initial_count)


@pytest.mark.parametrize("has_adapters", [False, True])
def test_worker_threads_reproduce_single_thread_scores(model, garments, set_thread_count, has_adapters):
    classifier = difnb.TiF(model, steps=3, draws=1) if has_adapters else difnb.ZeroShot(model, GARMENTS)
    classifier.fit(garments[0][:7], range(7))
    classifier.set_params(evaluator=difnb.Race(max_draws=4))
    images = garments[0][50:53]
    set_thread_count(1)
    expected = classifier.classify(images)
    set_thread_count(3)
    passes = set()
    with model.unet.register_forward_pre_hook(lambda *arguments: passes.add((threading.get_ident(), torch.is_grad_enabled()))):
        actual = classifier.classify(images)
    worker_passes = [entry for entry in passes if entry[0] != threading.get_ident()]
    assert len(worker_passes) == 6  # three workers, each with and without gradients
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4)
    np.testing.assert_array_equal(actual.calls, expected.calls)
    np.testing.assert_array_equal(classifier.classify(images).scores, actual.scores)


def test_worker_exception_propagates_and_worker_remains_usable(model, set_thread_count):
    set_thread_count(2)
    with pytest.raises(ZeroDivisionError):
        threads.map_threaded(model, lambda rows: torch.tensor([1 / rows.start]), 100)
    assert threads.map_threaded(model, torch.arange(100).__getitem__, 100).tolist() == list(range(100))
