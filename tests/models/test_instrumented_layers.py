"""Stacked adapters equal peft's, and never affect another call on the same model."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch

from difnb.models.denoiser import RowRouting
from difnb.models.layers import select_rows

NOISY_LATENTS = torch.randn(3, 4, 8, 8, generator=torch.Generator().manual_seed(0))
T = torch.tensor([5, 400, 900])
ADAPTER_INDICES = np.array([1, 0, 1])


@pytest.fixture(scope="module")
def adapters(model):
    torch.manual_seed(0)
    adapters = model.create_adapters(model.select_lora_layers(".*"), count=2, rank=3, seed=0)
    for tensor in adapters.tensors:
        tensor.add_(0.03 * torch.randn_like(tensor)).requires_grad_()
    return adapters


def run_denoiser(model, adapters=None):
    return model.run_denoiser(
        NOISY_LATENTS, T, model.embed_prompts(["a bag", "a coat"]), RowRouting(ADAPTER_INDICES, adapters, ADAPTER_INDICES)
    )


def run_stock_unet(model):
    return model.unet(NOISY_LATENTS, T, model.encode_prompts(["a bag", "a coat"])[ADAPTER_INDICES]).sample


@pytest.mark.parametrize("index", [0, 1])
def test_stacked_adapters_equal_peft_in_outputs_and_gradients(model, adapters, index):
    actual = run_denoiser(model, adapters)
    actual_gradients = torch.autograd.grad(actual.square().sum(), adapters.tensors)
    config = peft.LoraConfig(r=3, lora_alpha=3, target_modules=list(adapters.down))
    unet = peft.inject_adapter_in_model(config, copy.deepcopy(model.unet))
    weights = [unet.get_parameter(f"{name}.lora_{factor}.default.weight") for factor in "AB" for name in adapters.down]
    for weight, tensor in zip(weights, adapters.tensors, strict=True):
        weight.data = tensor[index].detach().reshape(weight.shape)
    rows = index == ADAPTER_INDICES
    expected = unet(NOISY_LATENTS[rows], T[rows], model.encode_prompts(["a bag", "a coat"])[ADAPTER_INDICES[rows]]).sample
    torch.testing.assert_close(actual[rows], expected, atol=1e-4, rtol=1e-4)
    for gradient, expected_gradient in zip(actual_gradients, torch.autograd.grad(expected.square().sum(), weights), strict=True):
        assert (gradient[index].flatten() - expected_gradient.flatten()).norm() <= 1e-3 * expected_gradient.norm()


def test_concurrent_calls_use_their_own_adapters(model, adapters):
    expected = [run_denoiser(model, adapters), run_denoiser(model), run_stock_unet(model)]
    barrier = threading.Barrier(3, timeout=60)

    def wait_for_other_threads(unet, inputs):
        barrier.wait()

    with model.unet.register_forward_pre_hook(wait_for_other_threads), ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(run_denoiser, model, adapters), executor.submit(run_denoiser, model)]
        futures.append(executor.submit(run_stock_unet, model))
        torch.testing.assert_close([future.result() for future in futures], expected)


def test_interrupted_call_does_not_affect_the_next(model, adapters):
    expected = run_stock_unet(model)

    def raise_interrupt(unet, inputs):
        raise KeyboardInterrupt

    with model.unet.register_forward_pre_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        run_denoiser(model, adapters)
    torch.testing.assert_close(run_denoiser(model), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(run_stock_unet(model), expected)


def test_scoring_registers_no_hooks(model, adapters):
    hook_counts = []

    def count_hooks(unet, inputs):
        hook_counts.append(sum(len(layer._forward_hooks) + len(layer._forward_pre_hooks) for layer in unet.modules()))

    with model.unet.register_forward_pre_hook(count_hooks):
        run_denoiser(model, adapters)
    assert hook_counts == [1]


def test_features_equal_stock_activations(model):
    layers = ["down_blocks.0.resnets.0", "mid_block.attentions.0"]
    outputs = []
    with model.unet.mid_block.attentions[0].register_forward_hook(lambda layer, inputs, output: outputs.append(output[0])):
        model.unet(model.add_noise(NOISY_LATENTS, T, NOISY_LATENTS), T, model.encode_prompts([""] * 3))
    features = model.extract_features(NOISY_LATENTS, T, NOISY_LATENTS, layers)
    assert list(features) == layers
    torch.testing.assert_close(features[layers[1]], outputs[0].flatten(2), atol=1e-4, rtol=1e-4)


def test_row_selection_has_a_deterministic_gradient_on_several_threads():
    tensor = torch.zeros(2, 1024, requires_grad=True)
    output_gradient = torch.randn(4096, 1024, generator=torch.Generator().manual_seed(0))
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        gradients = [
            torch.autograd.grad(select_rows(tensor, torch.arange(4096) % 2), tensor, output_gradient)[0] for _ in range(5)
        ]
    finally:
        torch.set_num_threads(thread_count)
    assert all(map(gradients[0].equal, gradients[1:]))
