import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import difnb
from difnb.data import synthetic


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    """Keeps the checkpoints of test fits out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def model():
    return difnb.load_model("mini-sd", device="cpu")


@pytest.fixture(scope="session")
def reference_data():
    if not os.environ.get("DIFNB_REFERENCE_DATA"):
        pytest.skip("DIFNB_REFERENCE_DATA is unset")
    return Path(os.environ["DIFNB_REFERENCE_DATA"])


@pytest.fixture(scope="session")
def garments():
    """Bundled training photographs and their class names."""
    photos, kinds = synthetic.load_fashion_mnist("train")
    return photos, [synthetic.GARMENTS[kind] for kind in kinds]


@pytest.fixture
def create_edited_model(model, tmp_path):
    """Returns a function that creates a copy of mini-sd's directory with some keys of one config file changed."""

    def edit(file="model_index.json", **changes):
        directory = shutil.copytree(model.path, tmp_path / "edited")
        (directory / file).write_text(json.dumps(json.loads((directory / file).read_text()) | changes))
        return directory

    return edit


@pytest.fixture(scope="session")
def ddpm(tmp_path_factory):
    """An unconditional pixel-space DDPM with random weights and a schedule of its own."""
    import torch
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=["DownBlock2D", "AttnDownBlock2D"],
        up_block_types=["AttnUpBlock2D", "UpBlock2D"],
    )
    directory = tmp_path_factory.mktemp("ddpm")
    DDPMPipeline(unet, DDPMScheduler(200, beta_schedule="squaredcos_cap_v2")).save_pretrained(directory)
    return difnb.load_model(directory, device="cpu")


@pytest.fixture
def full_size(reference_data, tmp_path):
    """Returns a function that creates a Stable Diffusion directory from the real configs, with random weights."""
    import torch
    from diffusers import AutoencoderKL, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    directory = tmp_path / "full-size"

    def build(name):
        shutil.copytree(reference_data / "model-configs" / name, directory, copy_function=shutil.copyfile)
        for path in [directory, *directory.iterdir()]:
            path.chmod(0o755)
        torch.manual_seed(0)
        for kind, part in [(UNet2DConditionModel, "unet"), (AutoencoderKL, "vae")]:
            kind.from_config(kind.load_config(directory / part)).save_pretrained(directory / part)
        CLIPTextModel(CLIPTextConfig.from_pretrained(directory / "text_encoder")).save_pretrained(directory / "text_encoder")
        return directory

    yield build
    shutil.rmtree(directory, ignore_errors=True)  # 5 GB


@pytest.fixture(scope="session")
def write_image():
    """Write a small image, whose pixels follow from `key` (by default its whole path), and return the pixels."""

    def write_image(path, key=None, size=(12, 12)):
        pixels = np.random.default_rng(zlib.crc32(str(key or path).encode())).integers(0, 256, (*size, 3), np.uint8)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, "PNG")
        return pixels

    return write_image


@pytest.fixture(scope="session")
def clip():
    return difnb.load_encoder("mini-clip", "cpu")


@pytest.fixture(scope="session")
def three_class_data():
    """Four images each of three garments."""
    data = difnb.load_data("fashion-mnist").train.only(["Bag", "Coat", "Sandal"])
    return data.subset(sorted(index for own in data.get_indices_by_class().values() for index in own[:4]))
