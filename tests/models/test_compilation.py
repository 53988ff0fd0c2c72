"""With compile=True, the denoiser is one graph, and gives the eager results."""

import family_examples
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import difnb
from difnb.scoring.scorer import Conditions, Scorer


@pytest.fixture(scope="module")
def pipeline():
    torch.manual_seed(0)
    return family_examples.build_sd()


def build_conditions(model, has_adapters):
    embeddings = model.embed_prompts(["a bag", "a coat", "a dress"]) if model.reads_text else model.embed_neutral(3)
    if not has_adapters:
        return Conditions(embeddings)
    adapters = model.create_adapters(model.select_lora_layers(model.family.lora_targets), count=3, rank=2, seed=0)
    for up in adapters.up.values():
        up.normal_(generator=torch.Generator().manual_seed(0))
    adapters.scale = 0.6
    return Conditions(embeddings, adapters)


def sample_trials(model, count):
    latents, noise = torch.randn(2, count, *model.latent_shape, generator=torch.Generator().manual_seed(0))
    return latents, torch.arange(1, count + 1) * 20, noise


@torch.inference_mode()
def compute_errors(model, conditions, row_count):
    latents, t, noise = sample_trials(model, 2)
    rows = torch.arange(row_count)
    return Scorer(model, conditions).errors(latents, rows % 3, t, noise, trial_indices=rows // 4)


def compute_screening_estimates(model, conditions):
    latents, t, noise = sample_trials(model, 3)
    return Scorer(model, conditions).estimate_errors_by_gradient(latents, torch.full((3, 3), 1 / 3), t, noise)


def assert_same_gaps(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    assert (actual.diff() - expected.diff()).norm() < 0.02 * expected.diff().norm()


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_scoring_compiles_to_one_graph_with_eager_errors(pipeline, backend, has_adapters):
    eager_model = difnb.load_model(pipeline, "cpu")
    compiled_model = difnb.load_model(pipeline, "cpu", compile=True)
    conditions = build_conditions(eager_model, has_adapters)
    counter = CompileCounterWithBackend(backend)
    with torch.compiler.set_stance(force_backend=counter):
        for row_count in (8, 5):
            assert_same_gaps(
                compute_errors(compiled_model, conditions, row_count), compute_errors(eager_model, conditions, row_count)
            )
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_screening_and_training_compile_with_eager_gradients(pipeline, backend):
    eager_model = difnb.load_model(pipeline, "cpu")
    compiled_model = difnb.load_model(pipeline, "cpu", compile=True)
    conditions = build_conditions(eager_model, has_adapters=True)
    images = torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy()
    settings = {"steps": 2, "draws": 2, "rank": 2, "text_learning_rate": 0.01, "checkpoint": False}
    counter = CompileCounterWithBackend(backend)
    with torch.compiler.set_stance(force_backend=counter):
        estimates = compute_screening_estimates(compiled_model, conditions)
        actual = difnb.TiF(compiled_model, **settings).fit(images, [0, 1]).adapters_
    expected = difnb.TiF(eager_model, **settings).fit(images, [0, 1]).adapters_
    assert_same_gaps(estimates, compute_screening_estimates(eager_model, conditions))
    torch.testing.assert_close(actual.up, expected.up, atol=2e-4, rtol=0)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sdxl", "class-conditional-ddpm", "dit", "sd3", "flux"])
def test_every_family_compiles(name, tmp_path):
    pipeline = family_examples.build_example(name, tmp_path).pipeline
    eager_model = difnb.load_model(pipeline, "cpu")
    conditions = build_conditions(eager_model, has_adapters=True)
    with torch.compiler.set_stance(force_backend="eager"):
        actual = compute_errors(difnb.load_model(pipeline, "cpu", compile=True), conditions, 8)
    assert_same_gaps(actual, compute_errors(eager_model, conditions, 8))
