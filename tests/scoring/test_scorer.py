"""The scorer, compared with an unbatched reference implementation that uses diffusers."""

import gc

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from PIL import Image

import difnb
from difnb.models.base import encode_images
from difnb.scoring.conditions import Conditions, assign_templates
from difnb.scoring.scorer import Scorer

CLASSES = ["coat", "sandal"]
TEMPLATES = ["a photo of a {}.", "a large red {} on a black background."]


@torch.inference_mode()
def compute_diffusers_scores(directory, image, noise_by_timestep, loss):
    pipeline = StableDiffusionPipeline.from_pretrained(
        directory, safety_checker=None, feature_extractor=None, dtype=torch.float32
    )
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    side = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
    pixels = pipeline.image_processor.preprocess(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))
    latent = pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor
    scores = np.zeros(len(CLASSES))
    for class_index, name in enumerate(CLASSES):
        text = pipeline.encode_prompt(f"a photo of a {name}.", "cpu", 1, False)[0]
        for t, noise in noise_by_timestep.items():
            output = pipeline.unet(scheduler.add_noise(latent, noise, torch.tensor([t])), t, text).sample
            if scheduler.config.prediction_type == "v_prediction":  # ε − ε̂ = √ᾱ (v − v̂)
                residual = (scheduler.get_velocity(latent, noise, torch.tensor([t])) - output) * scheduler.alphas_cumprod[
                    t
                ].sqrt()
            else:
                residual = noise - output
            scores[class_index] += (residual.abs() if loss == "l1" else residual.square()).mean().item()
    return scores / len(noise_by_timestep)


def assert_scores_match_diffusers(directory, pixels, timesteps, loss):
    image = Image.fromarray(pixels)
    model = difnb.load_model(directory, device="cpu")
    actual = difnb.ZeroShot(model, CLASSES, seed=3).classify([image], difnb.Exhaustive(len(timesteps), loss)).scores[0]
    encoded_image = next(encode_images(model, [image]))
    del model
    gc.collect()
    expected = compute_diffusers_scores(
        directory, image, {t: torch.tensor(encoded_image.generate_noise(3, t))[None] for t in timesteps}, loss
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), rtol=2e-2)  # the class gap is far smaller than the scores


@pytest.mark.parametrize("prediction_type, loss", [("epsilon", "l2"), ("epsilon", "l1"), ("v_prediction", "l1")])
def test_mini_sd_scores_match_diffusers(create_edited_model, garments, prediction_type, loss):
    directory = create_edited_model("scheduler/scheduler_config.json", prediction_type=prediction_type)
    assert_scores_match_diffusers(directory, garments[0][0], [100, 300, 500, 700, 900], loss)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stable-diffusion-v1-5", "stable-diffusion-2-1"])
def test_full_size_scores_match_diffusers(full_size, garments, name):
    assert_scores_match_diffusers(full_size(name), garments[0][0], [500], "l2")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_reduced_in_float32(model, garments, dtype):
    half_model = difnb.load_model("mini-sd", device="cpu", dtype=dtype)
    actual = difnb.ZeroShot(half_model, CLASSES).classify(garments[0][:2], difnb.Exhaustive(1)).scores
    expected = difnb.ZeroShot(model, CLASSES).classify(garments[0][:2], difnb.Exhaustive(1)).scores
    np.testing.assert_allclose(actual, expected, rtol=0.05)
    assert (torch.tensor(actual).to(half_model.dtype).double().numpy() != actual).any()


@pytest.fixture(scope="module", params=["prompts", "adapters"])
def scorer(request, model, garments):
    classes = ["sandal", "coat", "bag"]
    if request.param == "prompts":
        return Scorer(model, Conditions(model.embed_prompts(classes)))
    tif = difnb.TiF(model, steps=5, balance=False, checkpoint=False).fit(garments[0][:3], classes)
    return Scorer(model, Conditions(model.embed_prompts(classes[:1] * 3), tif.adapters_))


def test_shared_prefix_does_not_change_errors(scorer):
    latents, noise = torch.randn(2, 2, *scorer.model.latent_shape, generator=torch.Generator().manual_seed(0))
    t = torch.tensor([200, 600])
    class_indices = torch.tensor([0, 1, 2, 2, 0])
    trial_indices = torch.tensor([0, 0, 0, 1, 1])
    expected = [
        scorer.errors(latents[trial], class_index, t[trial], noise[trial])
        for class_index, trial in zip(class_indices[:, None], trial_indices[:, None], strict=True)
    ]
    actual = scorer.errors(latents, class_indices, t, noise, trial_indices=trial_indices)
    torch.testing.assert_close(actual, torch.cat(expected), rtol=1e-5, atol=0)


def test_gradient_estimates_equal_finite_differences(scorer):
    latent, noise = torch.randn(2, 1, *scorer.model.latent_shape, generator=torch.Generator().manual_seed(0))
    t = torch.tensor([300])
    uniform_weights = torch.full((1, 3), 1 / 3)
    step_size = 0.1

    def compute_mixture_errors(mixture_weights):
        rows = torch.arange(len(mixture_weights))
        return Scorer(scorer.model, scorer.conditions.mix(mixture_weights)).errors(latent, rows, t, noise, trial_indices=0 * rows)

    steps = step_size * (torch.eye(3) - uniform_weights)
    expected = (compute_mixture_errors(uniform_weights + steps) - compute_mixture_errors(uniform_weights - steps)) / (
        2 * step_size
    )
    actual = scorer.estimate_errors_by_gradient(latent, uniform_weights, t, noise)[0] - compute_mixture_errors(uniform_weights)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_each_timestep_uses_one_template_for_all_classes(model, garments):
    images = garments[0][:1]
    template_indices = assign_templates(1000, 2)[difnb.Exhaustive(10).get_timesteps(1000)]
    errors_by_template = [difnb.ZeroShot(model, CLASSES, template).errors(images, 10) for template in TEMPLATES]
    actual = difnb.ZeroShot(model, CLASSES, TEMPLATES).errors(images, 10)
    assert set(template_indices) == {0, 1}
    np.testing.assert_allclose(actual, np.choose(template_indices, errors_by_template), rtol=1e-5)


@pytest.mark.parametrize("has_tree", [False, True])
def test_repeated_template_equals_single_template(model, has_tree):
    data = difnb.load_data("wardrobe").train
    data = data.only(data.classes[::8]).subset(slice(2))
    tree = data.tree if has_tree else None
    actual = difnb.ZeroShot(model, data.classes, [TEMPLATES[0]] * 2, tree=tree).classify(data.images)
    expected = difnb.ZeroShot(model, data.classes, TEMPLATES[0], tree=tree).classify(data.images)
    np.testing.assert_allclose(actual.scores, expected.scores, rtol=1e-4)


@pytest.mark.parametrize("template, message", [([], "non-empty list"), ([TEMPLATES[0], "a photo."], "template needs a {}")])
def test_invalid_template_list_is_rejected(model, template, message):
    with pytest.raises(ValueError, match=message):
        difnb.ZeroShot(model, CLASSES, template).build_scoring_task()


@pytest.mark.parametrize(
    "weights", ["exp", np.exp(-0.007 * np.arange(1000)), lambda alpha_bar, delta: np.exp(-0.007 * np.arange(1000))]
)
def test_zero_shot_scores_are_weighted_mean_errors(model, garments, weights):
    classifier = difnb.ZeroShot(model, CLASSES, weights=weights)
    step_weights = np.exp(-0.007 * np.arange(1000))
    expected = (classifier.errors(garments[0][:1], 4) * step_weights[125::250] / step_weights.mean()).mean(2)
    np.testing.assert_allclose(classifier.classify(garments[0][:1], difnb.Exhaustive(4)).scores, expected, rtol=1e-5)
