"""The baselines' recipes: views, schedules, the encoder contract, class balance and scaling with the class count."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_sample_weight
from transformers import AutoTokenizer, SiglipConfig, SiglipImageProcessorPil, SiglipModel

import difnb
from difnb.baselines import coop
from difnb.baselines.augmentation import Augmentation
from difnb.classifiers.class_balance import compute_sample_weights, sample_balanced_epoch
from difnb.experiments.imbalance import measure_imbalance
from difnb.models.base import EncodedImage
from difnb.models.encoders import Encoder
from difnb.paths import ASSETS
from difnb.splits import few_shot

TEMPLATES = ["a photo of a {}.", "a {}."]


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """A SigLIP with random weights and 64 text positions."""
    directory = tmp_path_factory.mktemp("siglip")
    tokenizer = AutoTokenizer.from_pretrained(ASSETS / "mini-clip")
    encoder_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text_config = encoder_config | {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": None}
    torch.manual_seed(0)
    network = SiglipModel(
        SiglipConfig(text_config=text_config, vision_config=encoder_config | {"image_size": 16, "patch_size": 8})
    )
    network.logit_scale.data.fill_(2)
    network.logit_bias.data.fill_(-7)
    for component in (network, tokenizer, SiglipImageProcessorPil(size={"height": 16, "width": 16})):
        component.save_pretrained(directory)
    return difnb.load_encoder(directory, "cpu")


def create_encoded_classes(sizes, seed, separation=0.7):
    """Gaussian classes in mini-clip's 64 dimensions, whose means do not depend on `seed`."""
    means = 3 + separation * torch.randn(len(sizes), 64, generator=torch.Generator().manual_seed(100))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = torch.randn(len(labels), 64, generator=torch.Generator().manual_seed(seed))
    return list(map(EncodedImage.from_latent, means[labels] + noise)), labels


@pytest.mark.parametrize(
    "classifier_type", [difnb.TipAdapter, difnb.CLIPAdapter, difnb.CoOp, difnb.CoCoOp, difnb.MaPLe, difnb.CaFo]
)
def test_training_on_siglip_updates_every_tensor(classifier_type, siglip, three_class_data):
    settings = {"dino": siglip, "generated": 0, "template": TEMPLATES} if classifier_type is difnb.CaFo else {}
    trained_classifier, untrained_classifier = (
        classifier_type(siglip, epochs=1, views=2, learning_rate=learning_rate, **settings).fit(
            three_class_data.images[:7], three_class_data.labels[:7]
        )
        for learning_rate in (1e-2, 1e-12)
    )
    assert not any(tensor.equal(untrained_classifier.weights_[name]) for name, tensor in trained_classifier.weights_.items())
    assert np.isfinite(trained_classifier.classify(three_class_data.images[7:]).scores).all()


def test_untrained_baselines_give_the_zero_shot_ensemble_on_siglip(siglip, three_class_data):
    expected = difnb.ZeroShotCLIP(siglip, three_class_data.classes, TEMPLATES).classify(three_class_data.images).scores
    adapter = difnb.CLIPAdapter(siglip, template=TEMPLATES, ratio=1e-9, epochs=0, views=1).fit(
        three_class_data.images, three_class_data.labels
    )
    tip_adapter = difnb.TipAdapter(siglip, template=TEMPLATES, views=1).fit(three_class_data.images, three_class_data.labels)
    tip_adapter.alpha_ = 0
    for classifier in (adapter, tip_adapter):
        np.testing.assert_allclose(classifier.classify(three_class_data.images).scores, expected, atol=1e-4)


@pytest.mark.parametrize("views", [1, 3])
def test_no_image_is_encoded_twice(views, clip, three_class_data, monkeypatch):
    difnb.TipAdapter(clip, views=views).fit(three_class_data.images, three_class_data.labels)
    monkeypatch.setattr(Encoder, "encode_image", None)
    if views == 1:
        monkeypatch.setattr(Augmentation, "render_views", None)
    difnb.CLIPAdapter(clip, views=views, epochs=1).fit(three_class_data.images[:9], three_class_data.labels[:9])


@pytest.mark.parametrize("framing", ["crop", "resize", "pad"])
def test_views_include_pixels_outside_centre_crop(framing, clip):
    image = np.zeros((60, 120, 3), np.uint8)
    image[:, :20] = 255
    views = Augmentation(clip.with_framing(framing), 0.5, False, 0).render_views(image, 1, range(20))
    assert views.shape == (20, 32, 32, 3)
    assert views[:, :, :16].max() == 255
    assert views[:, :, 24:].max() == 0


def test_learning_rate_matches_warmup_and_cosine_annealing():
    optimizer = torch.optim.SGD([torch.zeros(1)], 3.5e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    expected = [1e-5]
    for _ in range(4):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    actual = [difnb.MaPLe().compute_learning_rate(step, 3, 5) for step in range(15)]
    np.testing.assert_allclose(actual, np.repeat(expected, 3))


def test_cafo_fuses_standardized_cache_logits(clip, three_class_data):
    cafo = difnb.CaFo(clip, clip, generated=0, epochs=0, views=1).fit(three_class_data.images, three_class_data.labels)
    logits = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    zero_shot_logits, *cache_logits = (logits - logits.mean(2, keepdim=True)) / logits.std(2, keepdim=True)
    first_weight = (zero_shot_logits * (cache_logits[0] - cache_logits[1])).sum(1, keepdim=True).sigmoid()
    torch.testing.assert_close(
        cafo._fuse_cache_logits(logits[0], list(logits[1:])), cache_logits[1].lerp(cache_logits[0], first_weight)
    )


@pytest.mark.parametrize("copy_count", [1, 2])
def test_tip_adapter_at_one_shot_retains_zero_shot_accuracy(copy_count, clip):
    data = difnb.load_data("fashion-mnist")
    support_set = few_shot(data.train, 1)
    test_set = data.test.subset(slice(200))
    tip_adapter = difnb.TipAdapter(clip, views=1).fit(list(support_set.images) * copy_count, support_set.labels * copy_count)
    assert tip_adapter.beta_ == 1  # This value is not on the search grid.
    assert (
        tip_adapter.score(test_set.images, test_set.labels)
        > difnb.ZeroShotCLIP(clip, data.classes).score(test_set.images, test_set.labels) - 0.02
    )


def test_duplicate_images_do_not_reduce_probe_regularization(clip):
    images, labels = create_encoded_classes([15, 15], seed=0, separation=0)
    assert difnb.LinearProbe(clip).fit(images * 3, np.tile(labels, 3)).alpha_ >= 0.1
    assert difnb.LinearProbe(clip).fit(images * 3, np.tile(labels, 3), groups=range(90)).alpha_ < 0.1


def test_balanced_weights_and_epochs():
    class_indices = torch.tensor([0] + [1] * 9 + [2] * 50)
    np.testing.assert_allclose(compute_sample_weights(class_indices), compute_sample_weight("balanced", class_indices))
    assert class_indices[sample_balanced_epoch(class_indices, torch.Generator())].bincount().tolist() == [20, 20, 20]


@pytest.mark.parametrize("sizes", [(2, 40), (1, 64), (1, 30, 30)])
@pytest.mark.parametrize(
    ("classifier_type", "settings"),
    [(difnb.LinearProbe, {}), *((difnb.TipAdapter, {"views": 1, "names": False, "epochs": epochs}) for epochs in (0, 20))],
)
def test_rare_class_recall_is_preserved(classifier_type, settings, sizes, clip):
    classifier = classifier_type(clip, **settings).fit(*create_encoded_classes(sizes, seed=0))
    images, labels = create_encoded_classes([50] * len(sizes), seed=1)
    is_correct = (classifier.predict(images) == labels).reshape(len(sizes), 50)
    assert is_correct.mean(1).min() >= 0.8


def test_imbalance_rows_meet_the_recall_target(clip):
    rows = list(measure_imbalance(difnb.LinearProbe(clip), difnb.load_data("digits"), ("three", "eight"), range(3), 40))
    assert [(row["shots"], row["common_shots"]) for row in rows] == [(2, 2), (2, 40), (1, 1), (1, 64)]
    assert rows[1]["rare_recall_change"] == rows[1]["rare_recall"] - rows[0]["rare_recall"] > -25
    assert rows[3]["rare_recall"] > 40


@pytest.mark.parametrize("classifier_type", [difnb.CoOp, difnb.CoCoOp, difnb.MaPLe])
def test_chunked_prompts_give_the_same_weights(classifier_type, clip, three_class_data, monkeypatch):
    support_set = few_shot(three_class_data, 1)
    classifier = classifier_type(clip, epochs=1, views=1)
    expected = classifier.fit(support_set.images, support_set.labels).weights_
    monkeypatch.setattr(coop, "PROMPT_CHUNK_SIZE", 2)
    torch.testing.assert_close(classifier.fit(support_set.images, support_set.labels).weights_, expected)


def test_saved_activations_do_not_grow_with_the_classes(clip, three_class_data):
    classifier = difnb.CoOp(clip, epochs=1, views=1).fit(three_class_data.images, three_class_data.labels)
    classifier.weights_["context"].requires_grad_()

    def count_saved_bytes(class_count):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            classifier._score_prompts(torch.ones(1, 64), classifier.ids_[:1].expand(class_count, -1))
        return sum(sizes)

    assert count_saved_bytes(4 * coop.PROMPT_CHUNK_SIZE) < count_saved_bytes(coop.PROMPT_CHUNK_SIZE)


def test_sampled_softmax_is_exact_for_identical_negatives(clip, three_class_data, monkeypatch):
    classifier = difnb.CoOp(clip, epochs=1, views=1).fit(three_class_data.images, three_class_data.labels)
    classifier.ids_ = classifier.ids_[[0] * 9 + [1]]
    features = classifier._encode_image_features(three_class_data.images[:2])
    targets = torch.tensor([9, 9])
    expected = F.cross_entropy(classifier._compute_logits(features), targets)
    monkeypatch.setattr(coop, "MAX_CLASSES_PER_STEP", 4)
    torch.testing.assert_close(classifier._compute_loss(features, targets, torch.Generator()), expected, atol=1e-4, rtol=1e-4)
