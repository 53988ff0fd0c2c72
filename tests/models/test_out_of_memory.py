"""Every batched path gives the same result after an allocation fails, and adapters stay within their memory limit."""

import weakref

import numpy as np
import pytest
import torch

import difnb
from difnb.models import lora
from difnb.models.lora import LoRAStack
from difnb.scoring.profiling import measure_denoiser_seconds
from difnb.scoring.sampling import generate_images
from difnb.scoring.scorer import Conditions
from difnb.tif.training import LoRATrainer, assemble_adapters
from difnb.utils.batching import Batcher, is_out_of_memory

MPS_MESSAGE = "MPS backend out of memory (MPS allocated: 17.94 GB, other allocations: 1.02 MB, max allowed: 18.13 GB)."
SETTINGS = {"steps": 2, "draws": 2, "optimiser": "published", "learning_rate": 1e-3, "text_learning_rate": 1e-3}


def limit_rows(network, max_row_count):
    """A context in which `network` fails as MPS does on more than `max_row_count` rows."""

    def check_row_count(network, inputs):
        if len(inputs[0]) > max_row_count:
            raise RuntimeError(MPS_MESSAGE)

    return network.register_forward_pre_hook(check_row_count)


def flatten_adapters(tif):
    return torch.cat([up.flatten(1) for up in tif.adapters_.up.values()], 1)


def assert_same_adapters(actual_tif, expected_tif):
    expected = flatten_adapters(expected_tif)
    assert (flatten_adapters(actual_tif) - expected).norm() < 0.01 * (expected[0] - expected[1]).norm()


@pytest.fixture(scope="module")
def fitted_tif(model, garments):
    return difnb.TiF(model, **SETTINGS).fit(garments[0][:3], range(3))


def test_failed_cpu_allocation_is_out_of_memory():
    with pytest.raises(RuntimeError) as exception_info:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(exception_info.value)


@pytest.mark.parametrize("message, expected_sizes", [(MPS_MESSAGE, [5, 2, 1]), ("shape mismatch", [5])])
def test_only_out_of_memory_is_retried(message, expected_sizes):
    sizes = []

    def fail_batch(batch_size):
        sizes.append(batch_size)
        raise RuntimeError(message)

    with pytest.raises(RuntimeError):
        Batcher(32).run_with_retry(fail_batch, 5)
    assert sizes == expected_sizes


def test_sampling_retries_after_out_of_memory(model):
    conditions = Conditions(model.embed_prompts(["a bag.", "a coat."]))
    expected = generate_images(model, conditions, [0, 1, 1, 0, 1], steps=2, guidance=3)
    with limit_rows(model.unet, 2), limit_rows(model.vae.decoder, 1):
        np.testing.assert_allclose(generate_images(model, conditions, [0, 1, 1, 0, 1], steps=2, guidance=3), expected, atol=1)


def test_timing_retries_after_out_of_memory(model):
    with limit_rows(model.unet, 3):
        assert measure_denoiser_seconds(model, 1) > 0


def test_encoding_and_scoring_retry_after_out_of_memory(model, fitted_tif, garments):
    expected = fitted_tif.errors(garments[0][:3], 2)
    with limit_rows(model.unet, 4), limit_rows(model.vae.encoder, 1), limit_rows(model.text_encoder, 1):
        np.testing.assert_allclose(fitted_tif.errors(garments[0][:3], 2), expected, rtol=1e-4)


def test_retried_step_does_not_accumulate_gradients_twice(model, garments, monkeypatch):
    settings = SETTINGS | {"draws": 4}
    compute_errors = LoRATrainer.compute_errors
    calls = []

    def fail_second_call(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            raise RuntimeError(MPS_MESSAGE)
        return compute_errors(*arguments)

    expected = difnb.TiF(model, **settings).fit(garments[0][:2], range(2))
    monkeypatch.setattr(LoRATrainer, "compute_errors", fail_second_call)
    assert_same_adapters(difnb.TiF(model, **settings, batch_size=2).fit(garments[0][:2], range(2)), expected)


def test_group_is_split_if_its_optimizer_runs_out_of_memory(model, fitted_tif, garments, monkeypatch):
    run_step = torch.optim.AdamW.step

    def step_single_adapter(optimizer):
        if len(optimizer.param_groups[0]["params"][0]) > 1:
            raise torch.OutOfMemoryError
        run_step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", step_single_adapter)
    assert_same_adapters(difnb.TiF(model, **SETTINGS).fit(garments[0][:3], range(3)), fitted_tif)


def test_offloaded_adapters_are_fetched_one_at_a_time(fitted_tif, garments, monkeypatch):
    expected = fitted_tif.errors(garments[0][:2], 4)
    fetch_rows = LoRAStack.fetch_rows
    fetched_counts = []

    def record_count(adapters, indices, device):
        fetched_adapters, new_indices = fetch_rows(adapters, indices, device)
        if adapters.down is fitted_tif.adapters_.down:
            fetched_counts.append(fetched_adapters.count)
        return fetched_adapters, new_indices

    monkeypatch.setattr(lora, "MAX_DEVICE_BYTES", 0)
    monkeypatch.setattr(LoRAStack, "fetch_rows", record_count)
    monkeypatch.setattr(fitted_tif, "batch_size", 4)
    np.testing.assert_allclose(fitted_tif.errors(garments[0][:2], 4), expected, rtol=1e-4)
    assert fetched_counts == [1] * 6


def test_only_small_stacks_move_to_the_device(fitted_tif, monkeypatch):
    adapters = fitted_tif.adapters_
    device = torch.device("meta")
    monkeypatch.setattr(lora, "MAX_DEVICE_BYTES", adapters.byte_count)
    assert all(tensor.is_meta for tensor in adapters.move_to_storage_device(device).tensors)
    assert all(tensor.is_cpu for tensor in adapters.allocate_like(4, device).move_to_storage_device(device).tensors)


def test_finished_groups_are_freed_during_assembly(fitted_tif):
    references = []

    def generate_groups():
        for index in (2, 0, 1, 0):
            assert sum(reference() is not None for reference in references) <= 1
            group = fitted_tif.adapters_[torch.tensor([index])]
            references.append(weakref.ref(group))
            yield group, None

    assembled_adapters, _ = assemble_adapters(generate_groups(), 4, torch.device("cpu"))
    torch.testing.assert_close(assembled_adapters.up, fitted_tif.adapters_[torch.tensor([2, 0, 1, 0])].up, rtol=0, atol=0)
