"""The encoder contract against stock transformers, the feature cache, and framing."""

import io
import json
import os
import pickle
import shutil
import sqlite3
from unittest.mock import Mock

import numpy as np
import pytest
import sentencepiece
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel, AutoTokenizer, SiglipConfig, SiglipImageProcessorPil, SiglipModel, SiglipTokenizer

import difnb
from difnb.data import synthetic
from difnb.data.images import frame_image
from difnb.models import encoders as encoders_module
from difnb.paths import ASSETS
from difnb.splits import few_shot
from difnb.utils import file_cache

CLASSES = ["Ankle boot", "Bag", "T-shirt/top"]


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def siglip_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("siglip")
    vocabulary = io.BytesIO()
    sentences = [f"a photo of a {name.lower()} drawing" for name in synthetic.GARMENTS]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=vocabulary, vocab_size=30, bos_id=-1, eos_id=1, unk_id=2, pad_id=0
    )
    (directory / "spiece.model").write_bytes(vocabulary.getvalue())
    SiglipTokenizer(str(directory / "spiece.model")).save_pretrained(directory)
    torch.manual_seed(0)
    tower_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    network = SiglipModel(
        SiglipConfig(text_config=tower_config | {"vocab_size": 30}, vision_config=tower_config | {"image_size": 32})
    )
    network.logit_scale.data.fill_(3)
    network.logit_bias.data.fill_(-7)
    network.save_pretrained(directory)
    SiglipImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(directory)
    return directory


def generate_images(count, seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, 40, 56, 3), np.uint8))


def record_batch_sizes(encoder):
    batch_sizes = []
    encoder.network.vision_model.embeddings.register_forward_hook(lambda module, inputs, output: batch_sizes.append(len(output)))
    return batch_sizes


def assert_logits_equal_stock(source):
    images = list(map(Image.fromarray, generate_images(2)))
    prompts = [f"a photo of a {name}." for name in CLASSES]
    ids = AutoTokenizer.from_pretrained(source)(prompts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    pixels = SiglipImageProcessorPil.from_pretrained(source)(images, return_tensors="pt").pixel_values
    with torch.no_grad():
        expected = AutoModel.from_pretrained(source)(input_ids=ids, pixel_values=pixels).logits_per_image
    scores = difnb.ZeroShotCLIP(difnb.load_encoder(source, "cpu"), CLASSES).classify(images).scores
    np.testing.assert_allclose(-scores, expected, atol=1e-4)


def test_siglip_logits_equal_stock_transformers(siglip_directory):
    assert_logits_equal_stock(siglip_directory)


@pytest.mark.slow
def test_public_siglip_logits_equal_stock_transformers():
    assert_logits_equal_stock("google/siglip-base-patch16-224")


def test_siglip_context_replaces_the_first_words(siglip_directory):
    encoder = difnb.load_encoder(siglip_directory, "cpu")
    word_ids = encoder.tokenizer("a photo", add_special_tokens=False).input_ids
    context = encoder.text_encoder.embeddings.token_embedding.weight[word_ids][None]
    actual = encoder.encode_text(encoder.tokenize_prompts(["bag"], reserve=len(word_ids)), context)
    torch.testing.assert_close(actual, encoder.encode_text(encoder.tokenize_prompts(["a photo bag"])))


def test_template_list_averages_unit_length_features():
    encoder = difnb.load_encoder(device="cpu")
    images = generate_images(2)
    templates = ["a photo of a {}.", "a red {}."]
    with torch.no_grad():
        inputs = [
            encoder.tokenizer([template.format(name) for name in CLASSES], padding=True, return_tensors="pt")
            for template in templates
        ]
        text = F.normalize(sum(F.normalize(encoder.network.get_text_features(**tokens).pooler_output) for tokens in inputs))
    features = F.normalize(encoder.encode(np.stack(list(map(encoder.prepare_image, images)))))
    scores = difnb.ZeroShotCLIP(encoder, CLASSES, templates).classify(images).scores
    np.testing.assert_allclose(-scores, encoder.network.logit_scale.exp() * features @ text.T, atol=1e-4)


def test_size_given_as_height_and_width_gives_the_same_features(tmp_path):
    config_path = shutil.copytree(ASSETS / "mini-clip", tmp_path / "clip") / "preprocessor_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"size": {"height": 32, "width": 32}}))
    encoders = [difnb.load_encoder(source, "cpu") for source in (config_path.parent, "mini-clip")]
    pixels = np.stack([encoders[0].prepare_image(image) for image in generate_images(2)])
    torch.testing.assert_close(*(encoder.encode_image(encoder.normalize_pixels(pixels)) for encoder in encoders))


def test_second_encoder_instance_encodes_only_new_images():
    expected = [encoded_image.latent for encoded_image in difnb.load_encoder(device="cpu").encode_sources(generate_images(3))]
    encoder = difnb.load_encoder(device="cpu")
    batch_sizes = record_batch_sizes(encoder)
    actual = [
        encoded_image.latent for encoded_image in encoder.encode_sources(generate_images(3) + generate_images(1, seed=1) * 2)
    ]
    assert batch_sizes == [1]
    torch.testing.assert_close(actual[:3], expected, atol=0, rtol=0)


def test_different_normalization_does_not_share_cached_features(tmp_path):
    config_path = shutil.copytree(ASSETS / "mini-clip", tmp_path / "clip") / "preprocessor_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"image_std": [0.2] * 3}))
    list(difnb.load_encoder(device="cpu").encode_sources(generate_images(2)))
    encoder = difnb.load_encoder(config_path.parent, "cpu")
    batch_sizes = record_batch_sizes(encoder)
    list(encoder.encode_sources(generate_images(2)))
    assert batch_sizes == [2]


def test_corrupt_cache_gives_the_same_features(tmp_path):
    encoder = difnb.load_encoder(device="cpu")
    database = tmp_path / "cache/difnb/features/features.sqlite"
    pixels = np.stack(list(map(encoder.prepare_image, generate_images(2))))
    expected = encoder.encode(pixels)
    with sqlite3.connect(database) as connection:
        connection.execute("UPDATE features SET vector = zeroblob(length(vector))")
    connection.close()
    torch.testing.assert_close(encoder.encode(pixels), expected)
    database.write_bytes(b"not a database" * 100)
    with pytest.warns(UserWarning, match="Cannot cache features"):
        torch.testing.assert_close(encoder.encode(pixels), expected)


def test_modified_file_invalidates_cached_features(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cache, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    encoder = difnb.load_encoder(device="cpu")
    path = tmp_path / "image.bmp"
    for index, image in enumerate(generate_images(2)):
        Image.fromarray(image).save(path)
        os.utime(path, (index, index))
        for _ in range(2):
            torch.testing.assert_close(next(encoder.encode_sources([path])).latent, next(encoder.encode_sources([image])).latent)


def test_two_encoders_decode_a_file_once(tmp_path, monkeypatch):
    monkeypatch.setattr(file_cache, "TIMESTAMP_RESOLUTION_SECONDS", 0)
    monkeypatch.setattr(encoders_module, "frame_image", spy := Mock(wraps=frame_image))
    path = tmp_path / "image.bmp"
    Image.fromarray(generate_images(1)[0]).save(path)
    for _ in range(2):
        next(difnb.load_encoder(device="cpu").encode_sources([path]))
    assert spy.call_count == 1


@pytest.mark.parametrize(("framing", "left_value", "top_value"), [("resize", 255, 100), ("pad", 255, 0), ("crop", 100, 100)])
def test_framing_of_a_wide_image(framing, left_value, top_value):
    image = np.full((30, 90, 3), 100, np.uint8)
    image[:, :20] = 255
    pixels = frame_image(image, 30, framing)
    assert pixels[15, 1, 0] == left_value
    assert pixels[1, 15, 0] == top_value


def test_default_framing_retains_a_subject_outside_the_centre_crop():
    data = difnb.load_data("fashion-mnist").only(["Trouser", "Sneaker", "Bag"])
    support = few_shot(data.train, 8)
    test_set = few_shot(data.test, 10)
    padding = ((0, 0), (0, 0), (0, 56))
    support_images = np.pad(support.images, padding)
    test_images = np.pad(test_set.images, padding)
    assert difnb.LinearProbe().fit(support_images, support.labels).score(test_images, test_set.labels) >= 0.9


def test_pickle_preserves_the_framing():
    encoder = difnb.load_encoder(device="cpu", framing="pad")
    assert pickle.loads(pickle.dumps(encoder)).framing == "pad"
    assert encoder != encoder.with_framing("resize")
