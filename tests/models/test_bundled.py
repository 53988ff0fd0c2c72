"""The bundled models, mostly through the stock libraries."""

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionPipeline
from sklearn.linear_model import LogisticRegression
from transformers import CLIPImageProcessorPil, CLIPModel, CLIPTokenizer

import difnb
from difnb.data.synthetic import CLASSES, GARMENTS, load_fashion_mnist, render_dataset
from difnb.paths import ASSETS


@pytest.fixture(scope="module")
def pipeline():
    return StableDiffusionPipeline.from_pretrained(ASSETS / "mini-sd")


@pytest.fixture(scope="module")
def stock_clip():
    return CLIPModel.from_pretrained(ASSETS / "mini-clip")


def test_assets_are_small_and_contain_no_pickles():
    files = [path for path in ASSETS.glob("mini-*/**/*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 15e6
    assert {path.suffix for path in files} <= {".json", ".safetensors"}
    assert (ASSETS / "fashion-mnist.npz").stat().st_size <= 3e6


def test_mini_sd_has_the_text_encoder_of_mini_clip(pipeline, stock_clip):
    torch.testing.assert_close(pipeline.text_encoder.state_dict(), stock_clip.text_model.state_dict(), rtol=0, atol=0)


def test_pixel_classifier_recognizes_generated_images(pipeline, garments):
    targets = GARMENTS * 3
    prompts = [f"a photo of a white solid {name} on a black background." for name in targets]
    images = pipeline(prompts, num_inference_steps=20, guidance_scale=3, generator=torch.Generator().manual_seed(0)).images
    classifier = LogisticRegression(max_iter=300).fit(garments[0].reshape(-1, 784) / 255, garments[1])
    predicted_labels = classifier.predict([np.ravel(image.convert("L").resize((28, 28))) / 255 for image in images])
    assert (predicted_labels == targets).mean() >= 0.75


@torch.no_grad()
def test_mini_clip_classifies_the_wardrobe_classes(stock_clip):
    garment_images, garment_indices = load_fashion_mnist("test")
    images, targets = render_dataset(garment_images[:300], garment_indices[:300])
    prompts = [f"a photo of a {name}." for name in CLASSES]
    text_inputs = CLIPTokenizer.from_pretrained(ASSETS / "mini-clip")(prompts, padding=True, return_tensors="pt")
    image_inputs = CLIPImageProcessorPil.from_pretrained(ASSETS / "mini-clip")(list(images), return_tensors="pt")
    logits = stock_clip(**text_inputs, **image_inputs).logits_per_image
    assert (np.array(list(CLASSES))[logits.argmax(1)] == targets).mean() >= 0.7


def test_prompts_are_case_insensitive(model):
    assert torch.equal(model.encode_prompts(["a photo of a T-SHIRT/TOP."]), model.encode_prompts(["a photo of a t-shirt/top."]))


def test_tokenizer_encodes_any_unicode_text(model):
    assert model.tokenizer.unk_token_id not in model.tokenizer("Ünï 鞋 🥾 F/A-18").input_ids[:-1]


@pytest.mark.parametrize("image_count, minimum_accuracy", [(40, 0.7), pytest.param(150, 0.8, marks=pytest.mark.slow)])
def test_zero_shot_accuracy(model, image_count, minimum_accuracy):
    images, label_indices = load_fashion_mnist("test")
    targets = np.array(GARMENTS)[label_indices[:image_count]]
    assert difnb.ZeroShot(model, GARMENTS).score(images[:image_count], targets) >= minimum_accuracy
