"""One scoring pass of SDXL's and SD3's denoisers, from their real configs, with random weights and embeddings."""

import diffusers
import pytest
import torch
from accelerate import init_empty_weights
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

import difnb
from difnb.scoring.scorer import Conditions, Scorer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def random_values():
    return 0.02 * torch.randn(70_000_000, generator=torch.Generator().manual_seed(0))


def build_network(network_class, directory, random_values):
    """A network whose weight matrices are views of `random_values`, so that billions of parameters need little memory."""
    with init_empty_weights(include_buffers=False):
        if issubclass(network_class, diffusers.ModelMixin):
            network = network_class.from_config(network_class.load_config(directory))
        else:
            network = network_class(CLIPTextConfig.from_pretrained(directory, dtype=torch.float32))
    tensors = {}
    for index, (name, parameter) in enumerate(network.named_parameters()):
        if parameter.ndim > 1:
            tensors[name] = random_values[16 * index :][: parameter.numel()].view(parameter.shape)
        else:
            tensors[name] = torch.full(parameter.shape, float(name.endswith("weight")))
    network.load_state_dict(tensors, strict=False, assign=True)
    return network.eval()


def build_components(directory, network_classes, random_values):
    components = {name: build_network(cls, directory / name, random_values) for name, cls in network_classes.items()}
    tokenizer = CLIPTokenizer.from_pretrained(directory.parent / "stable-diffusion-v1-5/tokenizer")
    return components | {"tokenizer": tokenizer, "tokenizer_2": tokenizer}


def build_sdxl(config_root, random_values):
    directory = config_root / "stable-diffusion-xl-base-1.0"
    network_classes = {
        "unet": diffusers.UNet2DConditionModel,
        "vae": diffusers.AutoencoderKL,
        "text_encoder": CLIPTextModel,
        "text_encoder_2": CLIPTextModelWithProjection,
    }
    scheduler = diffusers.EulerDiscreteScheduler.from_pretrained(directory / "scheduler")
    return diffusers.StableDiffusionXLPipeline(scheduler=scheduler, **build_components(directory, network_classes, random_values))


def build_sd3(config_root, random_values):
    directory = config_root / "stable-diffusion-3-medium-diffusers"
    network_classes = {
        "transformer": diffusers.SD3Transformer2DModel,
        "vae": diffusers.AutoencoderKL,
        "text_encoder": CLIPTextModelWithProjection,
        "text_encoder_2": CLIPTextModelWithProjection,
    }
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(directory / "scheduler")
    components = build_components(directory, network_classes, random_values)
    return diffusers.StableDiffusion3Pipeline(scheduler=scheduler, text_encoder_3=None, tokenizer_3=None, **components)


@pytest.mark.parametrize("latent_side", [32, 128], ids=["256px", "1024px"])
@pytest.mark.parametrize(
    "build_pipeline, channel_count, text_shape, pooled_width",
    [(build_sdxl, 4, (77, 2048), 1280), (build_sd3, 16, (333, 4096), 2048)],
    ids=["sdxl", "sd3"],
)
@torch.inference_mode()
def test_denoiser_scores_one_trial(
    reference_data, random_values, build_pipeline, channel_count, text_shape, pooled_width, latent_side
):
    with torch.inference_mode(False):
        model = difnb.load_model(build_pipeline(reference_data / "model-configs", random_values), "cpu")
    assert model.latent_shape == (channel_count, 128, 128)
    assert model.image_size == 1024
    torch.manual_seed(0)
    conditions = Conditions({"text": torch.randn(1, *text_shape), "pooled": torch.randn(1, pooled_width)})
    latents, noise = torch.randn(2, 1, channel_count, latent_side, latent_side)
    error = Scorer(model, conditions).errors(latents, torch.tensor([0]), torch.tensor([500]), noise).item()
    assert 0 < error < 100
    assert error != pytest.approx(noise.square().mean().item(), rel=1e-3)
