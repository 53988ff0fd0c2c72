"""For each built-in family, a tiny stock pipeline with random weights, and its denoising error without difnb."""

import string

import diffusers
import torch
from outside_family import build_mixer_pipeline, compute_mixer_error
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
    T5Tokenizer,
)

from difnb.experiments.family_checks import FamilyExample
from difnb.paths import ASSETS

CLASSES = ["bag", "coat"]
ID2LABEL = {"0": "coat, overcoat", "1": "dress", "2": "bag"}
LABEL_INDICES = {"coat": 0, "bag": 2, None: 3}
UNET_SIZE = {"sample_size": 4, "block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
TRANSFORMER_SIZE = {"num_attention_heads": 2, "attention_head_dim": 8}


def build_autoencoder(**options):
    return diffusers.AutoencoderKL(
        block_out_channels=(4, 4),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=2,
        sample_size=8,
        scaling_factor=1.5,
        mid_block_add_attention=False,
        **options,
    )


def build_clip(encoder_class):
    directory = ASSETS / "mini-sd"
    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "projection_dim": 8}
    encoder = encoder_class(CLIPTextConfig.from_pretrained(directory / "text_encoder", **size))
    return encoder, CLIPTokenizer.from_pretrained(directory / "tokenizer")


def build_t5():
    vocabulary = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", ".", *string.ascii_lowercase]]
    encoder = T5EncoderModel(T5Config(vocab_size=len(vocabulary), d_model=24, d_kv=4, d_ff=8, num_layers=1, num_heads=1))
    return encoder.eval(), T5Tokenizer(vocab=vocabulary, extra_ids=0)


def build_text_unet(**options):
    return diffusers.UNet2DConditionModel(
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["UpBlock2D", "UpBlock2D"],
        mid_block_type=None,
        attention_head_dim=2,
        **UNET_SIZE,
        **options,
    )


def build_sd(prediction_type="epsilon"):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction_type, steps_offset=1, clip_sample=False)
    unet = build_text_unet(cross_attention_dim=8)
    return diffusers.StableDiffusionPipeline(
        build_autoencoder(), *build_clip(CLIPTextModel), unet, scheduler, None, None, requires_safety_checker=False
    )


def build_sdxl():
    encoder, tokenizer = build_clip(CLIPTextModel)
    second_encoder, second_tokenizer = build_clip(CLIPTextModelWithProjection)
    unet = build_text_unet(
        cross_attention_dim=16,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    components = (build_autoencoder(), encoder, second_encoder, tokenizer, second_tokenizer, unet)
    return diffusers.StableDiffusionXLPipeline(*components, diffusers.EulerDiscreteScheduler(), add_watermarker=False)


def build_ddpm(label_count=None):
    block_types = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    unet = diffusers.UNet2DModel(num_class_embeds=label_count, **block_types, **UNET_SIZE)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(num_train_timesteps=200, beta_schedule="squaredcos_cap_v2"))
    if label_count:
        pipeline.register_to_config(id2label=ID2LABEL)
    return pipeline


def build_dit():
    transformer = diffusers.DiTTransformer2DModel(
        out_channels=8, num_layers=2, sample_size=4, num_embeds_ada_norm=3, **TRANSFORMER_SIZE
    )
    pipeline = diffusers.DiTPipeline(transformer.eval(), build_autoencoder(), diffusers.DDIMScheduler(), ID2LABEL)
    pipeline.register_to_config(id2label=ID2LABEL)
    return pipeline


def build_sd3(has_t5=True):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=4,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=24,
        caption_projection_dim=16,
        pooled_projection_dim=16,
        pos_embed_max_size=4,
        **TRANSFORMER_SIZE,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer,
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        build_autoencoder(shift_factor=0.3),
        *build_clip(CLIPTextModelWithProjection),
        *build_clip(CLIPTextModelWithProjection),
        *(build_t5() if has_t5 else (None, None)),
    )


def build_flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=24,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
        **TRANSFORMER_SIZE,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.FluxPipeline(
        scheduler, build_autoencoder(shift_factor=0.3), *build_clip(CLIPTextModel), *build_t5(), transformer
    )


def encode_pixels(pipeline, pixels):
    config = pipeline.vae.config
    return (pipeline.vae.encode(pixels).latent_dist.mean - (config.shift_factor or 0)) * config.scaling_factor


def add_noise(pipeline, latents, noise, t):
    return diffusers.DDPMScheduler.from_config(pipeline.scheduler.config).add_noise(latents, noise, torch.tensor([t]))


def compute_sd_error(pipeline, pixels, prompt, t, noise):
    latents = encode_pixels(pipeline, pixels)
    output = pipeline.unet(add_noise(pipeline, latents, noise, t), t, pipeline.encode_prompt(prompt, "cpu", 1, False)[0]).sample
    if pipeline.scheduler.config.prediction_type == "epsilon":
        return (output - noise).square().mean()
    velocity = pipeline.scheduler.get_velocity(latents, noise, torch.tensor([t]))
    return pipeline.scheduler.alphas_cumprod[t] * (output - velocity).square().mean()


def compute_sdxl_error(pipeline, pixels, prompt, t, noise):
    text, _, pooled_embeddings, _ = pipeline.encode_prompt(prompt, do_classifier_free_guidance=False)
    size = tuple(pixels.shape[2:])
    time_ids = pipeline._get_add_time_ids(size, (0, 0), size, torch.float32, pooled_embeddings.shape[1])
    noisy_latents = add_noise(pipeline, encode_pixels(pipeline, pixels), noise, t)
    output = pipeline.unet(
        noisy_latents, t, text, added_cond_kwargs={"text_embeds": pooled_embeddings, "time_ids": time_ids}
    ).sample
    return (output - noise).square().mean()


def compute_ddpm_error(pipeline, pixels, label, t, noise):
    labels = torch.tensor([LABEL_INDICES[label]]) if pipeline.unet.config.num_class_embeds else None
    return (pipeline.unet(add_noise(pipeline, pixels, noise, t), t, labels).sample - noise).square().mean()


def compute_dit_error(pipeline, pixels, label, t, noise):
    noisy_latents = add_noise(pipeline, encode_pixels(pipeline, pixels), noise, t)
    output = pipeline.transformer(noisy_latents, torch.tensor([t]), torch.tensor([LABEL_INDICES[label]])).sample
    return (output.chunk(2, 1)[0] - noise).square().mean()


def compute_sd3_error(pipeline, pixels, prompt, t, noise):
    text, _, pooled_embeddings, _ = pipeline.encode_prompt(prompt, None, None, do_classifier_free_guidance=False)
    latents = encode_pixels(pipeline, pixels)
    timestep = pipeline.scheduler.timesteps[-1 - t, None]
    output = pipeline.transformer(
        pipeline.scheduler.scale_noise(latents, timestep, noise), text, pooled_embeddings, timestep
    ).sample
    return (1 - pipeline.scheduler.sigmas[-1 - t]) ** 2 * (output - (noise - latents)).square().mean()


def compute_flux_error(pipeline, pixels, prompt, t, noise):
    text, pooled_embeddings, text_ids = pipeline.encode_prompt(prompt, None)
    latents = pipeline._pack_latents(encode_pixels(pipeline, pixels), *noise.shape)
    image_ids = pipeline._prepare_latent_image_ids(1, noise.shape[2] // 2, noise.shape[3] // 2, "cpu", torch.float32)
    noise = pipeline._pack_latents(noise, *noise.shape)
    sigma = pipeline.scheduler.time_shift(pipeline.scheduler.config.max_shift, 1.0, torch.tensor([(t + 1) / 1000]))
    output = pipeline.transformer(
        latents.lerp(noise, sigma), text, pooled_embeddings, sigma, image_ids, text_ids, torch.ones(1)
    ).sample
    return (1 - sigma[0]) ** 2 * (output - (noise - latents)).square().mean()


EXAMPLES = {
    "sd-v-prediction": (lambda: build_sd("v_prediction"), compute_sd_error, CLASSES),
    "sdxl": (build_sdxl, compute_sdxl_error, CLASSES),
    "ddpm": (build_ddpm, compute_ddpm_error, CLASSES),
    "class-conditional-ddpm": (lambda: build_ddpm(label_count=4), compute_ddpm_error, CLASSES),
    "dit": (build_dit, compute_dit_error, CLASSES),
    "sd3": (build_sd3, compute_sd3_error, CLASSES),
    "flux": (build_flux, compute_flux_error, CLASSES),
    "outside": (build_mixer_pipeline, compute_mixer_error, [0, 1]),
}


def build_example(name, directory):
    build_pipeline, compute_error, classes = EXAMPLES[name]
    torch.manual_seed(0)
    return FamilyExample(build_pipeline(), compute_error, classes, directory)
