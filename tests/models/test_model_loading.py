"""Checkpoints that differ from mini-sd, fingerprints, and state that must not persist after a call."""

import copy
import gc
import json
import pickle
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import load_file, save_file
from torch import nn

import difnb
from difnb.classifiers.model_references import ModelResolver, describe_model
from difnb.models.fingerprints import compute_file_fingerprint
from difnb.models.hooks import isolate_hooks, register_scoped_hook
from difnb.models.sources import open_source
from difnb.scoring.sampling import generate_images
from difnb.scoring.scorer import Conditions
from difnb.selection.estimates import measure_pass_seconds


def save_sharded_unet(directory, bias_offset=0):
    unet = copy.deepcopy(UNet2DConditionModel.from_pretrained(directory / "unet"))
    unet.conv_out.bias.data += bias_offset
    shutil.rmtree(directory / "unet")
    unet.save_pretrained(directory / "unet", max_shard_size="1MB")


def test_sizes_and_schedule_come_from_the_configs(model, ddpm):
    assert model.image_size == 32
    assert model.encode(np.zeros((1, 32, 32, 3), np.uint8)).shape == (1, 4, 8, 8)
    assert ddpm.image_size == 8
    assert len(ddpm.alpha_bar) == 200
    assert not ddpm.reads_text


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("version, expected_side", [("0.6.0", 64), ("0.9.0.dev0", 32)])
def test_legacy_sample_size_is_corrected_as_in_the_stock_pipeline(create_edited_model, version, expected_side):
    directory = create_edited_model("unet/config.json", sample_size=32, _diffusers_version=version)
    assert StableDiffusionPipeline.from_pretrained(directory).unet.config.sample_size == expected_side
    assert difnb.load_model(directory).latent_side == expected_side


def test_tokenizer_without_vocabulary_is_rejected(create_edited_model):
    directory = create_edited_model()
    (directory / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(OSError, match="has no vocabulary"):
        difnb.load_model(directory)


def test_tokenizer_without_merges_is_rejected(create_edited_model):
    path = create_edited_model() / "tokenizer/tokenizer.json"
    path.with_name("vocab.json").write_text(json.dumps(json.loads(path.read_bytes())["model"]["vocab"]))
    path.unlink()
    with pytest.raises((OSError, ValueError), match="merges"):
        difnb.load_model(path.parents[1])


def test_sampling_at_zero_terminal_snr_equals_stock_ddim(create_edited_model):
    directory = create_edited_model(
        "scheduler/scheduler_config.json", prediction_type="v_prediction", rescale_betas_zero_snr=True
    )
    model = difnb.load_model(directory, "cpu")
    stock = StableDiffusionPipeline.from_pretrained(directory)
    stock.scheduler = DDIMScheduler.from_config(stock.scheduler.config, timestep_spacing="trailing", set_alpha_to_one=False)
    generator = torch.Generator().manual_seed(0)
    expected = stock("a bag.", num_inference_steps=3, guidance_scale=3, generator=generator, output_type="np").images * 255
    actual = generate_images(model, Conditions(model.embed_prompts(["a bag."])), [0], steps=3, guidance=3)
    assert expected.std() > 10
    assert np.abs(actual - expected).mean() < 1


def test_sampling_an_epsilon_model_at_zero_terminal_snr_stays_finite(create_edited_model, monkeypatch):
    model = difnb.load_model(create_edited_model("scheduler/scheduler_config.json", rescale_betas_zero_snr=True), "cpu")
    monkeypatch.setattr(model, "decode", lambda latents: latents.numpy())
    assert np.isfinite(generate_images(model, Conditions(model.embed_prompts(["a bag."])), [0], steps=2)).all()


@pytest.mark.parametrize(
    "run_classifier",
    [
        lambda model, images: difnb.ZeroShot(model, ["bag", "coat"]).predict(images),
        lambda model, images: difnb.ZeroShot(model, ["bag", "coat"]).draw("bag"),
        lambda model, images: difnb.TiF(model, steps=1).fit(images, ["bag", "coat"]),
        lambda model, images: difnb.LearnedPrompts(model, held_out=0).fit(images, ["bag", "coat"]),
    ],
    ids=["scoring", "sampling", "adapter-training", "prompt-training"],
)
def test_non_finite_output_raises(garments, run_classifier):
    corrupt_model = difnb.load_model("mini-sd", "cpu")
    corrupt_model.unet.conv_out.bias.data = torch.full((4,), torch.nan)
    with pytest.raises(FloatingPointError, match="non-finite"):
        run_classifier(corrupt_model, garments[0][:2])


def test_fingerprint_does_not_depend_on_the_location(model, create_edited_model):
    assert len({model, difnb.load_model(create_edited_model(), "cpu")}) == 1


def test_unpickling_detects_changed_weights(create_edited_model):
    path = create_edited_model() / "unet/diffusion_pytorch_model.safetensors"
    pickle_bytes = pickle.dumps(difnb.load_model(path.parents[1], "cpu"))
    save_file({name: tensor + 1e-3 for name, tensor in load_file(path).items()}, path.with_name("changed"))
    path.with_name("changed").replace(path)
    with pytest.raises(ValueError, match="have changed"):
        pickle.loads(pickle_bytes)


def test_sharded_weights_are_fingerprinted(create_edited_model):
    directory = create_edited_model()
    fingerprints = []
    for bias_offset in (0, 0, 1):
        save_sharded_unet(directory, bias_offset)
        fingerprints.append(difnb.load_model(directory).fingerprint)
    assert fingerprints[0] == fingerprints[1]
    assert fingerprints[1] != fingerprints[2]


def test_format_1_reference_loads_sharded_weights_at_the_declared_size(create_edited_model, tmp_path):
    directory = create_edited_model()
    save_sharded_unet(directory)
    config_path = directory / "unet/config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"_diffusers_version": "0.6.0"}))
    model = difnb.load_model(directory)
    unsharded_files = [directory / "vae/diffusion_pytorch_model.safetensors", directory / "text_encoder/model.safetensors"]
    reference = {name: describe_model(model)[name] for name in ("kind", "source", "dtype", "device")}
    reference["fingerprint"] = compute_file_fingerprint(open_source(model.location), [model.tokenizer], unsharded_files)
    resolved_model = ModelResolver(tmp_path, [], None).open_model(reference)
    assert model.image_size == 256
    assert resolved_model.image_size == 32
    difnb.ZeroShot(resolved_model, ["bag", "coat"]).save(tmp_path / "saved")
    assert pickle.loads(pickle.dumps(difnb.load(tmp_path / "saved").model)).image_size == 32


def test_model_that_was_used_in_inference_mode_can_be_trained(model, garments):
    with torch.inference_mode():
        loaded_model = difnb.load_model("mini-sd", "cpu")
        assert not loaded_model.encode_prompts(["a photo of a hta."] * 2).is_inference()
    actual = difnb.TiF(loaded_model, steps=1).fit(garments[0][:2], [0, 1])
    expected = difnb.TiF(model, steps=1).fit(garments[0][:2], [0, 1])
    torch.testing.assert_close(actual.adapters_.up, expected.adapters_.up)


def test_timing_and_unpickling_do_not_leak_the_model(ddpm):
    pickle_bytes = pickle.dumps(ddpm)
    unpickled_model = pickle.loads(pickle_bytes)
    assert pickle.loads(pickle_bytes) is unpickled_model
    assert measure_pass_seconds(unpickled_model) > 0
    reference = weakref.ref(unpickled_model.unet)
    del unpickled_model
    gc.collect()
    assert reference() is None


def test_importing_difnb_and_papermill_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, difnb, papermill; assert 'torch' not in sys.modules"], check=True)


def test_interrupted_registration_leaves_no_hook(monkeypatch):
    layer = nn.Identity()
    register_hook = layer.register_forward_hook

    def interrupt_after_registration(hook):
        register_hook(hook)
        raise KeyboardInterrupt

    monkeypatch.setattr(layer, "register_forward_hook", interrupt_after_registration)
    with pytest.raises(KeyboardInterrupt), register_scoped_hook(layer, lambda inputs, output: output + 1):
        pass
    assert not layer._forward_hooks


def test_hook_whose_cleanup_was_skipped_is_inactive():
    layer = nn.Identity()
    managers = []

    @isolate_hooks
    def enter_hook_without_exit():
        managers.append(register_scoped_hook(layer, lambda inputs, output: output + 1))
        managers[0].__enter__()
        return layer(1)

    assert enter_hook_without_exit() == 2
    assert layer(1) == 1
    assert isolate_hooks(layer.__call__)(1) == 1
    managers.clear()
    assert not layer._forward_hooks
