"""The baselines against stock transformers and scikit-learn, and their checkpointing."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from transformers import (
    BitImageProcessorPil,
    CLIPConfig,
    CLIPImageProcessorPil,
    CLIPModel,
    CLIPTokenizer,
    Dinov2Config,
    Dinov2Model,
)

import difnb
from difnb.data.images import convert_to_pil
from difnb.paths import ASSETS
from difnb.splits import few_shot
from difnb.utils import checkpoints


@pytest.fixture(scope="module")
def run_stock_clip():
    """A function that returns the outputs of transformers' CLIPModel for images and prompts."""
    network = CLIPModel.from_pretrained(ASSETS / "mini-clip")
    tokenizer = CLIPTokenizer.from_pretrained(ASSETS / "mini-clip")
    processor = CLIPImageProcessorPil.from_pretrained(ASSETS / "mini-clip")

    @torch.no_grad()
    def compute_outputs(images, prompts=("a",)):
        return network(
            **tokenizer(list(prompts), padding=True, return_tensors="pt"),
            **processor(list(map(convert_to_pil, images)), return_tensors="pt"),
        )

    return compute_outputs


def test_zero_shot_logits_match_transformers(clip, run_stock_clip, three_class_data):
    logits = run_stock_clip(
        three_class_data.images, [f"a photo of a {name}." for name in three_class_data.classes]
    ).logits_per_image
    np.testing.assert_allclose(
        -difnb.ZeroShotCLIP(clip, three_class_data.classes).classify(three_class_data.images).scores, logits, atol=1e-3
    )


@pytest.mark.parametrize("class_count", [2, 10])
def test_linear_probe_matches_scikit_learn(clip, run_stock_clip, class_count):
    data = difnb.load_data("wardrobe-sketch")
    data = data.only(data.classes[:class_count])
    support_set = few_shot(data.train, 8)
    test_set = data.test
    probe = difnb.LinearProbe(clip).fit(support_set.images, support_set.labels)
    support_features, test_features = (
        normalize(run_stock_clip(split.images).image_embeds.double()) for split in (support_set, test_set)
    )
    reference_classifier = LogisticRegression(alpha=probe.alpha_, max_iter=5000, tol=1e-8).fit(
        support_features, support_set.labels
    )
    np.testing.assert_allclose(
        torch.tensor(-probe.classify(test_set.images).scores).softmax(1),
        reference_classifier.predict_proba(test_features),
        atol=5e-3,
    )


def test_tip_adapter_matches_paper_formula(clip, run_stock_clip, three_class_data):
    tip_adapter = difnb.TipAdapter(clip).fit(three_class_data.images[:9], three_class_data.labels[:9])
    outputs = run_stock_clip(three_class_data.images[9:], [f"a photo of a {name}." for name in tip_adapter.classes_])
    cache_logits = torch.exp(-tip_adapter.beta_ * (1 - outputs.image_embeds @ tip_adapter.weights_["keys0"].T))
    one_hot_labels = torch.eye(3)[tip_adapter.key_classes_]
    cache_logits = cache_logits @ (3 * one_hot_labels / one_hot_labels.sum(0)) + tip_adapter.offsets_ / tip_adapter.alpha_
    np.testing.assert_allclose(
        -tip_adapter.classify(three_class_data.images[9:]).scores,
        outputs.logits_per_image + tip_adapter.alpha_ * cache_logits,
        atol=1e-2,
    )


@pytest.mark.parametrize(
    ("classifier_type", "step_count"), [(difnb.CoOp, 3), (difnb.CoCoOp, 18), (difnb.MaPLe, 3), (difnb.CLIPAdapter, 3)]
)
def test_training_updates_every_tensor_and_resumes_exactly(classifier_type, step_count, clip, three_class_data, monkeypatch):
    def fit_weights(**settings):
        return (
            classifier_type(clip, epochs=3, views=3, **settings)
            .fit(three_class_data.images[::2], three_class_data.labels[::2])
            .weights_
        )

    expected_weights = fit_weights()
    initial_weights = fit_weights(learning_rate=1e-12)
    cross_entropy = F.cross_entropy
    call_count = 0

    def interrupt_third_call(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 3:
            raise KeyboardInterrupt
        return cross_entropy(*arguments)

    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(F, "cross_entropy", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        fit_weights()
    torch.testing.assert_close(fit_weights(), expected_weights, rtol=0, atol=0)
    assert call_count == step_count + 1
    assert not any(tensor.equal(initial_weights[name]) for name, tensor in expected_weights.items())


def test_dinov2_features_match_transformers(tmp_path, garments):
    torch.manual_seed(0)
    network = Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=28)).eval()
    processor = BitImageProcessorPil(size={"shortest_edge": 36}, crop_size={"height": 28, "width": 28}, image_std=[0.2] * 3)
    network.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    encoder = difnb.load_encoder(tmp_path, "cpu", framing="crop")
    images = list(map(convert_to_pil, garments[0][:2]))
    features = encoder.encode(np.stack([encoder.prepare_image(image) for image in images]))
    torch.testing.assert_close(features, network(**processor(images, return_tensors="pt")).pooler_output, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="prompts"):
        difnb.CoOp(encoder).fit(images, ["a", "b"])


def test_text_model_directory_is_rejected_as_encoder(model):
    with pytest.raises(OSError, match="clip_text_model"):
        difnb.load_encoder(model.path / "text_encoder")


def test_diffusion_model_is_rejected_as_encoder(model, three_class_data):
    with pytest.raises(TypeError, match="load_encoder"):
        difnb.LinearProbe(model).fit(three_class_data.images, three_class_data.labels)


@pytest.mark.slow
def test_each_baseline_trains_on_full_size_clip_config(reference_data, tmp_path, three_class_data, model):
    directory = tmp_path / "clip"
    shutil.copytree(reference_data / "model-configs/clip-vit-base-patch16", directory, copy_function=shutil.copyfile)
    directory.chmod(0o755)
    torch.manual_seed(0)
    CLIPModel(CLIPConfig.from_pretrained(directory)).save_pretrained(directory)
    encoder = difnb.load_encoder(directory, "cpu")
    images = three_class_data.images[:2]
    labels = ["Boeing 737", "F/A-18"]
    classifier_types = (difnb.TipAdapter, difnb.CLIPAdapter, difnb.CoOp, difnb.CoCoOp, difnb.MaPLe)
    classifiers = [classifier_type(encoder, epochs=1) for classifier_type in classifier_types]
    for classifier in [*classifiers, difnb.CaFo(encoder, encoder, model, generated=1, epochs=1)]:
        initial_weights = type(classifier)(**classifier.get_params() | {"learning_rate": 1e-12}).fit(images, labels).weights_
        weights = classifier.fit(images, labels).weights_
        assert any(not tensor.equal(initial_weights[name]) for name, tensor in weights.items()), classifier
    assert classifiers[-1].weights_["coupling"].shape == (9, 768, 513)
    classifiers.append(difnb.ZeroShotCLIP(encoder, labels))
    classifiers.append(difnb.TipAdapter(encoder).fit(images, labels))
    classifiers.append(difnb.LinearProbe(encoder).fit(images, labels))
    for classifier in classifiers:
        assert np.isfinite(classifier.classify(three_class_data.images[2:3]).scores).all()
