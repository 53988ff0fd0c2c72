"""Two local Ray workers give the same results as one process."""

import os
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
import torch

import difnb
from difnb.experiments.profiles import list_experiments, select_artifacts
from difnb.experiments.runner import Runner
from difnb.utils.parallel import count_workers, map_distributed

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="the extra difnb[ray] is not installed")


@pytest.fixture(scope="module")
def worker_count():
    """The size of a local cluster, which starts on first use."""
    yield 2
    import_module("ray").shutdown()


def assert_model_is_loaded_once_per_worker(model, worker_count):
    def get_model_identity(item):
        return os.getpid(), vars(model).setdefault("first_item", item)  # unpickling again would reset the attribute

    identities = set(map_distributed(get_model_identity, range(6), worker_count))
    process_ids = {process_id for process_id, _ in identities}
    assert len(identities) == len(process_ids)
    assert len(process_ids) <= worker_count


def assert_crashed_task_is_retried(marker_path, worker_count):
    def crash_worker_once(item):
        if item == 1 and not marker_path.exists():
            marker_path.touch()
            os._exit(9)
        return item

    assert list(map_distributed(crash_worker_once, range(4), worker_count)) == [0, 1, 2, 3]
    assert marker_path.exists()


def assert_workers_listen_on_loopback_only():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections()]
    addresses = {connection.laddr.ip.removeprefix("::ffff:") for connection in connections if connection.status == "LISTEN"}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1"}


def assert_tif_matches_local_run(model, data, worker_count):
    local_classifier = difnb.TiF(model, steps=3, jitter=True).fit(data.images, data.labels)
    distributed_classifier = difnb.TiF(model, steps=3, jitter=True, cluster=worker_count).fit(data.images, data.labels)
    torch.testing.assert_close(distributed_classifier.adapters_.up, local_classifier.adapters_.up, atol=1e-4, rtol=0)
    candidates = [data.classes[: 2 + index % 2] for index in range(len(data))]
    expected = local_classifier.classify(data.images, difnb.Exhaustive(3), candidates)
    actual = local_classifier.set_params(cluster=worker_count).classify(data.images, difnb.Exhaustive(3), candidates)
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-5)


def assert_experiments_match_local_run(directory, worker_count):
    experiments = list_experiments(select_artifacts("tables", "quick", "hp-table-2", n_test=4, ways=2, shots=1), 1)[:3]

    def run_experiments(cluster):
        rows = Runner(cache=directory / str(cluster)).run(experiments, directory, cluster)
        return repr([{key: value for key, value in row.items() if "seconds" not in key} for row in rows])

    assert run_experiments(worker_count) == run_experiments(0)


def test_two_workers_match_one_process(model, three_class_data, tmp_path, worker_count):
    """A single test, so that parallel test processes do not each start Ray."""
    assert_model_is_loaded_once_per_worker(model, worker_count)
    assert count_workers(worker_count) == 2
    assert_crashed_task_is_retried(tmp_path / "crashed", worker_count)
    assert_workers_listen_on_loopback_only()
    assert_tif_matches_local_run(model, three_class_data, worker_count)
    assert_experiments_match_local_run(tmp_path, worker_count)
