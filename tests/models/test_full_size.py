"""Peak memory at the size of the real models. Each case runs in its own process, which isolates its peak."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROLOGUE = """
import sys
import numpy as np
import difnb
from difnb.data import synthetic
from difnb.published import get_published_settings
images = synthetic.load_fashion_mnist("train")[0]
"""
EPILOGUE = """
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def measure_peak_gigabytes(code, *arguments):
    command = [sys.executable, "-c", PROLOGUE + code + EPILOGUE, *map(str, arguments)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1]) * 1024 / 1e9


def test_delta_star_of_3200_images_fits_in_2_gb():
    code = """
latents = np.random.default_rng(0).standard_normal((3200, 4, 64, 64), np.float32)
latents[:, :, :8] = 0  # a padded border
assert 10 < difnb.theory.compute_delta_star(latents, np.arange(3200) % 200) < 40
"""
    assert measure_peak_gigabytes(code) < 2


def test_tif_on_stable_diffusion_2_fits_in_16_gb(full_size):
    code = """
model = difnb.load_model(sys.argv[1], device="cpu")
targets = model.family.lora_targets
assert [len(model.select_lora_layers(targets, depth)) for depth in (1, 2, None)] == [54, 99, 144]
assert [len(model.select_lora_layers(targets, blocks=blocks)) for blocks in ("encoder", "no-mid")] == [54, 135]
settings = get_published_settings("TiF", "aircraft", 16) | {"steps": 1, "prior": 0}
del settings["stages"]
classifier = difnb.TiF(model, **settings).fit(images[:2], ["a", "b"])
assert all(tensor.any() for tensor in classifier.adapters_.tensors + classifier.text_adapters_.tensors)
assert np.ptp(classifier.classify(images[:1], difnb.Exhaustive(1)).scores) > 0
"""
    assert measure_peak_gigabytes(code, full_size("stable-diffusion-2-1-base")) < 16


def test_learned_prompts_on_stable_diffusion_1_fit_in_16_gb(full_size):
    code = """
from difnb.hierarchy.prompt_parameters import LearnablePrompts
settings = get_published_settings("Hierarchy + prompts", "pets") | {"epochs": 1, "shots_per_step": 2, "temperature": 0.05}
del settings["stages"]
contexts = []
embed_nodes = LearnablePrompts.embed_nodes
def record_context(prompts, node_indices):
    contexts.append(prompts.context.detach().clone())
    return embed_nodes(prompts, node_indices)
LearnablePrompts.embed_nodes = record_context
model = difnb.load_model(sys.argv[1], device="cpu")
classifier = difnb.LearnedPrompts(model, rivals=None, **settings).fit(images[:2], ["cat", "dog"])
assert classifier.text_.shape == (2, 77, 768)
assert (contexts[0] != contexts[-1]).any()
"""
    assert measure_peak_gigabytes(code, full_size("stable-diffusion-v1-5")) < 16


def test_memory_of_learned_prompts_is_almost_independent_of_the_class_count():
    code = """
class_count = int(sys.argv[1])
settings = {"optimiser": "published", "epochs": 1, "shots_per_step": 20, "denoising": 0, "rivals": None, "held_out": 0}
labels = [f"class {index}" for index in range(class_count)]
difnb.LearnedPrompts(difnb.load_model(device="cpu"), **settings).fit(images[:class_count], labels)
"""
    assert measure_peak_gigabytes(code, 200) <= 1.2 * measure_peak_gigabytes(code, 20)
