"""TiF's fitting, incremental fitting, export and checkpoints."""

import copy
import itertools

import numpy as np
import peft
import pytest
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from sklearn.exceptions import NotFittedError

import difnb
from difnb.models.base import encode_images
from difnb.scoring import memory
from difnb.tif.training import LoRATrainer
from difnb.utils import checkpoints

FULL_RECIPE = {"steps": 3, "draws": 2, "text_learning_rate": 1e-2, "template": "a hta {}.", "jitter": True}


def compute_scores(classifier, images):
    return classifier.classify(images, difnb.Exhaustive(3)).scores


def list_adapter_tensors(tif):
    return tif.adapters_.tensors + tif.text_adapters_.tensors


def test_adapter_is_independent_of_other_classes_and_of_image_order(model, garments):
    images = garments[0][:9]
    labels = np.arange(9) % 3
    settings = {"steps": 6, "weights": "uniform"}
    expected = compute_scores(difnb.TiF(model, **settings).fit(images, labels), images[:2])
    subset_tif = difnb.TiF(model, batch_size=3, **settings).fit(images[labels > 0][::-1], labels[labels > 0][::-1])
    np.testing.assert_allclose(compute_scores(subset_tif, images[:2]), expected[:, 1:], rtol=1e-3)
    assert np.ptp(expected, axis=1).min() > 1e-2 * expected.mean()


def test_seed_determines_the_fit(model, garments):
    images = garments[0][:4]
    fits = [difnb.TiF(model, steps=2, seed=seed).fit(images, [7, 3, 7, 3]) for seed in (0, 0, 1)]
    scores = [compute_scores(fit.set_params(seed=0), images) for fit in fits]
    assert np.array_equal(scores[0], scores[1])
    assert not np.allclose(scores[0], scores[2])
    assert fits[0].classes_.tolist() == [3, 7]


def test_fit_changes_neither_the_model_nor_the_global_generator(model, garments):
    images = garments[0][:2]
    zero_shot = difnb.ZeroShot(model, ["bag", "coat"])
    expected_scores = compute_scores(zero_shot, images)
    generator_state = torch.get_rng_state()
    difnb.TiF(model, steps=2).fit(images, [0, 1])
    assert np.array_equal(compute_scores(zero_shot, images), expected_scores)
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_unconditional_model_separates_dark_from_light_images(ddpm):
    rng = np.random.default_rng(0)
    images = [rng.integers(minimum, minimum + 60, (8, 8, 3), np.uint8) for minimum in [0, 190] * 8]
    classifier = difnb.TiF(ddpm, steps=40, targets=".*").fit(images[:4], ["dark", "light"] * 2)  # the base weights are random
    assert classifier.predict(images[4:]).tolist() == ["dark", "light"] * 6


def test_half_precision_trains_float32_adapters(garments):
    half_model = difnb.load_model("mini-sd", device="cpu", dtype="float16")
    adapters = difnb.TiF(half_model, steps=2, draws=1).fit(garments[0][:2], [0, 1]).adapters_
    assert {tensor.dtype for tensor in adapters.tensors} == {torch.float32}
    assert all(tensor.any() for tensor in adapters.tensors)


@pytest.mark.parametrize(
    "settings, labels, message",
    [
        ({}, [0, 1, 0], "2 images but 3 labels"),
        ({}, ["a", "a"], "at least (two|2) classes"),
        ({}, [0.0, float("nan")], "(position|index) 1"),
        ({"weights": "rt"}, [0, 1], "one of exact, released, uniform"),
        ({"targets": "to_z"}, [0, 1], "matches targets"),
        ({"steps": 0}, [0, 1], "steps must be"),
        ({"weights": [1, 2]}, [0, 1], "1000 finite"),
        ({"blocks": "decoder"}, [0, 1], "one of all, encoder, no-mid"),
        ({"shared": True}, [0, 1], "template needs a {}"),
        ({"template": ["a hta.", "the hta."]}, [0, 1], "template must be a string"),
        ({"template": "hta " * 50}, [0, 1], "accepts at most 48"),
        ({"tree": {"a": [0, 2]}}, [0, 1], "missing from the tree: 1"),
    ],
)
def test_failed_fit_leaves_the_classifier_unfitted(model, garments, settings, labels, message):
    classifier = difnb.TiF(model, **settings)
    with pytest.raises(ValueError, match=message):
        classifier.fit(garments[0][:2], labels)
    with pytest.raises(NotFittedError):
        classifier.predict(garments[0][:1])


def test_invalid_support_set_is_rejected_before_training(model, garments, monkeypatch):
    monkeypatch.setattr("difnb.tif.classifier.train_adapters", None)
    with pytest.raises(ValueError, match="two labels, 'a' and 'b'"):
        difnb.TiF(model).fit(garments[0][[0, 1, 0]], ["a", "b", "b"])
    with pytest.raises(ValueError, match="no image: 'c'"):
        difnb.TiF(model).fit(garments[0][:2], ["a", "b"], classes=["a", "b", "c"])


@pytest.mark.parametrize("class_sizes", [(1, 1), (8, 1)])
def test_one_shot_classes_reach_80_percent_accuracy(model, class_sizes):
    data = difnb.load_data("digits").train.only(["zero", "one"])
    first_class, second_class = data.get_indices_by_class().values()
    support = data.subset(first_class[: class_sizes[0]] + second_class[: class_sizes[1]])
    test_set = data.subset(first_class[10:20] + second_class[10:20])
    classifier = difnb.TiF(model, steps=40, evaluator=difnb.Exhaustive(8)).fit(support.images, support.labels)
    assert classifier.score(test_set.images, test_set.labels) >= 0.8


def test_partial_fit_preserves_adapters_and_equals_one_fit(model, garments):
    images = garments[0][:8]
    labels = np.array(list("bdbdacac"))
    incremental_tif = difnb.TiF(model, **FULL_RECIPE).partial_fit(images[:4], labels[:4])
    original_tensors = [tensor.clone() for tensor in list_adapter_tensors(incremental_tif)]
    incremental_tif.partial_fit(images[4:], labels[4:])
    expected = difnb.TiF(model, **FULL_RECIPE).fit(images, labels)
    assert incremental_tif.classes_.tolist() == list("abcd")
    torch.testing.assert_close(
        [tensor[[1, 3]] for tensor in list_adapter_tensors(incremental_tif)], original_tensors, rtol=0, atol=0
    )
    assert incremental_tif.delta_ == pytest.approx(expected.delta_, rel=1e-5)
    np.testing.assert_allclose(compute_scores(incremental_tif, images[:2]), compute_scores(expected, images[:2]), rtol=1e-3)


@pytest.mark.parametrize(
    "settings, image_index, label, message",
    [
        ({}, 2, "a", "(fitted already|already fitted): 'a'"),
        ({}, 1, "c", "two labels, 'b' and 'c'"),
        ({"rank": 2}, 2, "c", r"\['rank'\] changed"),
    ],
)
def test_rejected_partial_fit_preserves_the_scores(model, garments, settings, image_index, label, message):
    images = garments[0]
    fitted_tif = difnb.TiF(model, steps=1).fit(images[:2], ["a", "b"])
    expected = compute_scores(fitted_tif, images[:1])
    with pytest.raises(ValueError, match=message):
        fitted_tif.set_params(**settings).partial_fit([images[image_index]], [label])
    assert np.array_equal(compute_scores(fitted_tif.set_params(rank=4), images[:1]), expected)


@pytest.mark.parametrize("settings", [FULL_RECIPE | {"shared": True}, {"steps": 4, "targets": ".*(conv1|to_q)"}])
def test_exported_class_gives_the_same_errors_in_stock_diffusers(model, garments, tmp_path, settings):
    fitted_tif = difnb.TiF(model, **settings).fit(garments[0][:2], ["coat", "bag"])
    prompt = fitted_tif.export("coat", tmp_path / "coat.safetensors")
    pipeline = StableDiffusionPipeline.from_pretrained(model.path)
    encoded_image = next(encode_images(model, garments[0][:1]))
    t = torch.tensor([500])
    noise = torch.tensor(encoded_image.generate_noise(0, 500))[None]
    noisy_latents = DDPMScheduler.from_config(pipeline.scheduler.config).add_noise(encoded_image.latent[None], noise, t)

    def compute_stock_error():
        return (
            (pipeline.unet(noisy_latents, t, pipeline.encode_prompt(prompt, "cpu", 1, False)[0]).sample - noise)
            .square()
            .mean()
            .item()
        )

    actual = fitted_tif.errors(garments[0][:1], steps=1)[0, 1, 0]
    assert actual != pytest.approx(compute_stock_error(), rel=1e-3)
    pipeline.load_lora_weights(tmp_path / "coat.safetensors")
    assert actual == pytest.approx(compute_stock_error(), rel=1e-5)
    with pytest.raises(FileExistsError):
        fitted_tif.export("bag", tmp_path / "coat.safetensors")


def test_published_optimizer_equals_peft_with_adamw(model, garments, monkeypatch):
    loss_factor = 1000  # makes the gradient clipping active
    compute_errors = LoRATrainer.compute_errors
    trials = []

    def record_trial(trainer, *arguments):
        trials.append(arguments[-3:])
        return loss_factor * compute_errors(trainer, *arguments)

    monkeypatch.setattr(LoRATrainer, "compute_errors", record_trial)
    settings = {"optimiser": "published", "learning_rate": 1e-3, "steps": 3, "draws": 1, "batch_size": 2}
    actual = difnb.TiF(model, **settings).fit(garments[0][:2], [0, 1]).adapters_
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=list(actual.down))
    unet = peft.inject_adapter_in_model(config, copy.deepcopy(model.unet))
    for name, down in model.create_adapters(list(actual.down), count=1, rank=4, seed=0, std=1 / 4).down.items():
        unet.get_submodule(name).lora_A.default.weight.data = down[0]
    weights = [weight for weight in unet.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-3)
    for latents, t, noise in trials:
        output = unet(model.add_noise(latents, t, noise)[1:], t[1:], model.encode_prompts(["a photo of a hta."])).sample
        (loss_factor * (output - noise[1:]).square().mean()).backward()
        assert torch.nn.utils.clip_grad_norm_(weights, 1) > 1
        optimizer.step()
        optimizer.zero_grad()
    for name, up in actual.up.items():
        assert (up[1] - unet.get_submodule(name).lora_B.default.weight).norm() < 0.01 * up[1].norm()


def test_prior_preservation_lowers_the_error_on_other_images(model, garments):
    def compute_mean_error(prior):
        classifier = difnb.TiF(model, steps=15, prior=prior, prior_prompt="a photo of a thing.", template="a photo of a thing.")
        return classifier.fit(255 - garments[0][:2], [0, 1]).errors(garments[0][2:12], 5).mean()

    assert compute_mean_error(4) < compute_mean_error(0)


@pytest.mark.parametrize("options, expected_block", [({"depth": 0}, "mid_block"), ({"blocks": "encoder"}, "down_blocks.1")])
def test_depth_and_blocks_restrict_the_adapted_layers(ddpm, options, expected_block):
    layers = ddpm.select_lora_layers(ddpm.family.lora_targets, **options)
    assert {name.split(".attentions")[0] for name in layers} == {expected_block}


def test_group_size_decreases_with_the_free_memory(model, garments, monkeypatch):
    row_counts = []
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 10_000_000)
    with model.unet.register_forward_pre_hook(lambda unet, inputs: row_counts.append(len(inputs[0]))):
        difnb.TiF(model, steps=1).fit(garments[0][:6], range(6))
    assert 1 < max(row_counts) < 16
    assert sum(row_counts) == 1 + 6 * 4


def test_interrupted_fit_resumes_to_the_same_adapters(model, garments, tmp_path, monkeypatch):
    settings = FULL_RECIPE | {"prior": 1, "batch_size": 4, "checkpoint": tmp_path}
    images = garments[0][:2]
    monkeypatch.setattr("difnb.tif.examples.PRIOR_SAMPLING_STEPS", 2)
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    expected = difnb.TiF(model, **settings).fit(images, range(2))
    compute_gradients = LoRATrainer.compute_gradients
    step_counter = itertools.count()

    def interrupt_fifth_step(*arguments):
        if next(step_counter) == 4:
            raise KeyboardInterrupt
        compute_gradients(*arguments)

    monkeypatch.setattr(LoRATrainer, "compute_gradients", interrupt_fifth_step)
    with pytest.raises(KeyboardInterrupt):
        difnb.TiF(model, **settings).fit(images, range(2))
    difnb.TiF(model, **settings).fit(garments[0][1:3], range(2))  # another fit must neither read nor delete the checkpoint
    row_counts = []
    with model.unet.register_forward_pre_hook(lambda unet, inputs: row_counts.append(len(inputs[0]))):
        resumed_tif = difnb.TiF(model, **settings).fit(images, range(2))
    assert row_counts == [4, 4]
    torch.testing.assert_close(list_adapter_tensors(resumed_tif), list_adapter_tensors(expected), rtol=0, atol=0)
    assert not list(tmp_path.iterdir())


def test_unwritable_checkpoint_directory_only_warns(model, garments, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="will not resume"):
        assert difnb.TiF(model, steps=1, checkpoint=tmp_path / "file").fit(garments[0][:2], [0, 1]).delta_ > 0


def test_corrupt_checkpoint_error_includes_the_file_name(tmp_path):
    (tmp_path / "plan.pt").write_bytes(b"truncated")
    with pytest.raises(OSError, match="plan.pt is corrupt"):
        checkpoints.CheckpointStore(tmp_path).load("plan")
