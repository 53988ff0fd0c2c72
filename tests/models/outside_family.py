"""A model family defined outside difnb: a class-conditional MLP-Mixer on pixels that predicts v."""

import torch
from diffusers import ConfigMixin, DDPMScheduler, DiffusionPipeline, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import get_timestep_embedding
from torch import nn

import difnb


class MixerBlock(nn.Module):
    def __init__(self, position_count, width):
        super().__init__()
        self.token_mixer = nn.Linear(position_count, position_count)
        self.channel_mixer = nn.Linear(width, width)

    def forward(self, tokens):
        return tokens + self.channel_mixer(self.token_mixer(tokens.mT).mT.tanh())


class Mixer(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, in_channels=3, sample_size=4, width=16, label_count=3):
        super().__init__()
        self.input_layer = nn.Linear(in_channels, width)
        self.label_embedding = nn.Embedding(label_count, width)
        self.blocks = nn.ModuleList(MixerBlock(sample_size**2, width) for _ in range(2))
        self.output_layer = nn.Linear(width, in_channels)

    def forward(self, noisy_latents, timesteps, labels):
        condition = self.label_embedding(labels) + get_timestep_embedding(timesteps, self.config.width)
        tokens = self.input_layer(noisy_latents.flatten(2).mT) + condition[:, None]
        for block in self.blocks:
            tokens = block(tokens)
        return self.output_layer(tokens).mT.reshape(noisy_latents.shape)


class MixerPipeline(DiffusionPipeline):
    def __init__(self, mixer, scheduler):
        self.register_modules(mixer=mixer, scheduler=scheduler)


@difnb.register_model_family
class MixerFamily(difnb.ModelFamily):
    pipeline_names = ("MixerPipeline",)
    denoiser_name = "mixer"
    denoiser_class = Mixer
    lora_targets = r".*_mixer"

    def get_label_count(self, denoiser):
        return denoiser.config.label_count

    def run_denoiser(self, denoiser, noisy_latents, timesteps, embeddings):
        return denoiser(noisy_latents, timesteps, embeddings["label"])


def build_mixer_pipeline():
    return MixerPipeline(Mixer(), DDPMScheduler(100, prediction_type="v_prediction"))


def compute_mixer_error(pipeline, pixels, label, t, noise):
    timesteps = torch.tensor([t])
    labels = torch.tensor([2 if label is None else label])
    output = pipeline.mixer(pipeline.scheduler.add_noise(pixels, noise, timesteps), timesteps, labels)
    velocity_error = (output - pipeline.scheduler.get_velocity(pixels, noise, timesteps)).square().mean()
    return pipeline.scheduler.alphas_cumprod[t] * velocity_error
