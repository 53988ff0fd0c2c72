"""With the ideal denoiser of a Gaussian mixture, every prediction type gives the Bayes classifier."""

import numpy as np
import pytest
import torch
from diffusers import ConfigMixin, DDPMScheduler, DiffusionPipeline, FlowMatchEulerDiscreteScheduler, ModelMixin
from diffusers.configuration_utils import register_to_config
from scipy.stats import norm

import difnb

STEP_COUNT = 200
STD = 0.2
MEANS = torch.tensor([[-0.06], [0.06]]).expand(2, 12)
SIGMAS = torch.arange(1, STEP_COUNT + 1, dtype=torch.float64) / STEP_COUNT
ALPHA_BAR = (1 - SIGMAS) ** 2 / ((1 - SIGMAS) ** 2 + SIGMAS**2)


class IdealDenoiser(ModelMixin, ConfigMixin):
    """The posterior mean of the `prediction_type` target, if class k is N(MEANS[k], STD²)."""

    @register_to_config
    def __init__(self, prediction_type, in_channels=3, sample_size=2):
        super().__init__()
        self.means = torch.nn.Parameter(MEANS.clone())

    def forward(self, noisy_latents, timesteps, label_weights):
        means = (label_weights @ self.means).view_as(noisy_latents)
        if self.config.prediction_type == "flow":
            noise_scale = timesteps.view(-1, 1, 1, 1) / STEP_COUNT
            signal_scale = 1 - noise_scale
        else:
            signal_scale = ALPHA_BAR[timesteps].sqrt().view(-1, 1, 1, 1)
            noise_scale = (1 - signal_scale**2).sqrt()
        residual = (noisy_latents - signal_scale * means) / ((signal_scale * STD) ** 2 + noise_scale**2)
        clean_latents = means + signal_scale * STD**2 * residual
        noise = noise_scale * residual
        targets = {
            "epsilon": noise,
            "v_prediction": signal_scale * noise - noise_scale * clean_latents,
            "flow": noise - clean_latents,
        }
        return targets[self.config.prediction_type]


class GaussianPipeline(DiffusionPipeline):
    def __init__(self, transformer, scheduler):
        self.register_modules(transformer=transformer, scheduler=scheduler)


@difnb.register_model_family
class GaussianFamily(difnb.ModelFamily):
    pipeline_names = ("GaussianPipeline",)
    denoiser_class = IdealDenoiser

    def get_label_count(self, denoiser):
        return 2

    def run_denoiser(self, denoiser, noisy_latents, timesteps, embeddings):
        return denoiser(noisy_latents, timesteps, embeddings["label"])


def build_classifier(prediction_type, **settings):
    betas = 1 - ALPHA_BAR / torch.cat([torch.ones(1), ALPHA_BAR[:-1]])
    scheduler = DDPMScheduler(STEP_COUNT, trained_betas=betas.tolist(), prediction_type=prediction_type)
    if prediction_type == "flow":
        scheduler = FlowMatchEulerDiscreteScheduler(STEP_COUNT)
    model = difnb.load_model(GaussianPipeline(IdealDenoiser(prediction_type), scheduler), "cpu")
    return difnb.ZeroShot(model, [0, 1], evaluator=difnb.Exhaustive(100), **settings)


def sample_images(count):
    labels = np.arange(count) % 2
    values = MEANS.numpy()[labels] + STD * np.random.default_rng(0).standard_normal((count, 12))
    return (127.5 * values + 127.5).round().astype(np.uint8).reshape(count, 2, 2, 3), labels


@pytest.mark.parametrize("weights", ["uniform", lambda alpha_bar, delta: alpha_bar])
@pytest.mark.parametrize("prediction_type", ["v_prediction", "flow"])
def test_prediction_types_give_equal_scores(prediction_type, weights):
    images, _ = sample_images(6)
    actual = build_classifier(prediction_type, weights=weights).classify(images).scores
    expected = build_classifier("epsilon", weights=weights).classify(images).scores
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), atol=0.01 * np.diff(expected).std())


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "flow"])
def test_accuracy_equals_bayes_accuracy(prediction_type):
    images, labels = sample_images(300)
    bayes_labels = images.mean((1, 2, 3)) > 127.5
    bayes_accuracy = norm.cdf(float((MEANS[1] - MEANS[0]).norm()) / (2 * STD))
    predicted_labels = build_classifier(prediction_type).predict(images).astype(int)
    assert np.mean(predicted_labels == bayes_labels) >= 0.95
    assert np.mean(predicted_labels == labels) == pytest.approx(np.mean(bayes_labels == labels), abs=0.02)
    assert np.mean(predicted_labels == labels) == pytest.approx(bayes_accuracy, abs=0.04)
