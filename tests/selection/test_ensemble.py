"""The default classifier: its members, weights, unknown images, incremental fits and explanations."""

import shutil

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import difnb
from difnb.data.images import convert_to_pil
from difnb.selection import diffusion_members, ensemble_fit
from difnb.selection.combination import Evidence, compute_threshold, estimate_encoder_fractions, fit_combiner, fit_weights
from difnb.selection.example_head import SupportLayout, fit_example_head
from difnb.splits import few_shot

CLASSES = ["Bag", "Sneaker", "Trouser"]


@pytest.fixture(scope="module")
def data():
    return difnb.load_data("fashion-mnist").only(CLASSES)


@pytest.fixture(scope="module")
def support(data):
    return few_shot(data.train, 8)


@pytest.fixture(scope="module")
def queries(data):
    return few_shot(data.test, 15)


@pytest.fixture(scope="module")
def ensemble(clip, support):
    return difnb.Ensemble(clip, model=False).fit(support.images, support.labels)


@pytest.fixture(scope="module")
def diffusion_ensemble(clip, model, three_class_data):
    return difnb.Ensemble(clip, model).fit(three_class_data.images[:8], three_class_data.labels[:8])


def test_zero_shot_probabilities_equal_zero_shot_clip(clip, queries):
    actual = difnb.Ensemble(clip, classes=CLASSES).fit([], []).predict_proba(queries.images)
    np.testing.assert_allclose(actual, difnb.ZeroShotCLIP(clip, CLASSES).predict_proba(queries.images), atol=1e-5)


def test_without_names_the_labels_equal_gda(clip, support, queries):
    overlong_labels = [f"{'very ' * 90}{label}" for label in support.labels]
    ensemble = difnb.Ensemble(clip, model=False).fit(support.images, overlong_labels)
    expected = difnb.GDA(clip, names=False).fit(support.images, overlong_labels).predict(queries.images)
    assert "The class names are not used" in ensemble.notes_[0]
    assert ensemble.predict(queries.images).tolist() == expected.tolist()


@pytest.mark.parametrize("shots", [1, 4])
@pytest.mark.parametrize("names", [["class_1", "class_2", "class_3"], ["Sneaker", "Trouser", "Bag"]])
def test_uninformative_names_do_not_lower_the_accuracy(clip, data, queries, shots, names):
    support = few_shot(data.train, shots)
    names_by_label = dict(zip(CLASSES, names, strict=True))
    labels = [names_by_label[label] for label in support.labels]
    expected = difnb.GDA(clip, names=False).fit(support.images, support.labels).score(queries.images, queries.labels)
    ensemble = difnb.Ensemble(clip, model=False).fit(support.images, labels)
    assert ensemble.score(queries.images, [names_by_label[label] for label in queries.labels]) >= expected - 0.03


@pytest.mark.parametrize("sizes", [(1, 0, 0), (4, 0, 0), (1, 1, 0), (8, 1, 0), (8, 2, 1)])
def test_classes_with_any_support_size_are_predicted(clip, support, queries, sizes):
    indices = support.get_indices_by_class()
    subset = support.subset([index for label, size in zip(CLASSES, sizes, strict=True) for index in indices[label][:size]])
    ensemble = difnb.Ensemble(clip, model=False, classes=CLASSES).fit(subset.images, subset.labels)
    assert ensemble.score(queries.images, queries.labels) > 0.9


def test_zero_shot_class_is_predicted_among_numbered_classes(clip, support, queries):
    names = {"Bag": "class_1", "Sneaker": "class_2", "Trouser": "Trouser"}
    subset = support.only(CLASSES[:2])
    ensemble = difnb.Ensemble(clip, model=False, classes=["Trouser"]).fit(
        subset.images, [names[label] for label in subset.labels]
    )
    assert ensemble.score(queries.images, [names[label] for label in queries.labels]) > 0.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": ["bag"]}, "Use one spelling"),
        ({"classes": ["very " * 90]}, "have no support images"),
        ({"unknown_rate": 5}, "unknown_rate must be"),
        ({"template": "a photo"}, "template must be"),
    ],
)
def test_invalid_settings_are_rejected(clip, support, settings, message):
    with pytest.raises(ValueError, match=message):
        difnb.Ensemble(clip, model=False, **settings).fit(support.images, support.labels)


def test_held_out_cosine_distances_equal_refits():
    features = torch.randn(12, 5, generator=torch.Generator().manual_seed(0), dtype=torch.double)
    layout = SupportLayout(torch.arange(12) // 6, torch.arange(12) // 2)
    head, distances = fit_example_head(features, layout)
    refitted_head, _ = fit_example_head(features[2:], SupportLayout(layout.class_indices[2:], layout.groups[2:]))
    expected = refitted_head.compute_distances(features[:2])[1] * refitted_head.units[1]
    torch.testing.assert_close(distances[1, :2] * head.units[1], expected, atol=1e-5, rtol=0)


def test_weights_recover_the_generating_weights():
    generator = np.random.default_rng(0)
    terms = generator.normal(size=(3, 1500, 4))
    class_indices = (np.tensordot([0.5, 2, 0], terms, 1) + generator.gumbel(size=(1500, 4))).argmax(1)
    layout = SupportLayout(torch.from_numpy(class_indices), torch.arange(1500))
    weights = fit_weights(torch.from_numpy(terms), layout, 1.0, torch.tensor([0.5, 0.5]))
    np.testing.assert_allclose(weights, [0.5, 2, 0], atol=0.15)


def test_one_shot_prior_upweights_the_encoder_that_separates_the_classes():
    names = ["google/siglip-base-patch16-224", "facebook/dinov2-small"]
    separated_features = torch.eye(8)
    clustered_features = torch.eye(8) + 1
    assert estimate_encoder_fractions(names, [separated_features, clustered_features])[0] > 0.99
    assert estimate_encoder_fractions(names, [clustered_features, separated_features])[1] > 0.99


def test_threshold_is_the_conformal_quantile():
    assert compute_threshold(torch.arange(1.0, 100), 0.05) == 95


def test_inaccurate_names_do_not_determine_unknown_scores_at_one_shot():
    name_logits = torch.eye(4).double()[[0, 0, 0, 0]]
    distances = torch.ones(1, 2, 4, 4).double()
    evidence = Evidence(name_logits, name_logits, 0 * distances, distances[:0, 0])
    layout = SupportLayout(torch.arange(4), torch.arange(4))
    combiner, _ = fit_combiner(evidence, layout, torch.ones(4, dtype=torch.bool), torch.tensor([1.0, 3.0]).double(), 0.05)
    evidence.distances = distances - torch.eye(4)
    assert (combiner.combine_evidence(evidence)[1] < 0).all()


def test_known_images_are_flagged_at_the_requested_rate(clip, data):
    support = few_shot(data.train, 40)
    ensemble = difnb.Ensemble(clip, model=False, unknown_rate=0.2).fit(support.images, support.labels)
    assert ensemble.is_unknown(data.test.images[:200]).mean() == pytest.approx(0.2, abs=0.09)


@pytest.mark.parametrize("shots", [0, 1, 8])
def test_unknown_score_separates_other_classes(clip, data, queries, shots):
    support = few_shot(data.train, shots) if shots else data.train.subset(slice(0))
    ensemble = difnb.Ensemble(clip, model=False, classes=CLASSES).fit(support.images, support.labels)
    unknown_images = difnb.load_data("fashion-mnist").test.only(["Pullover", "Shirt"]).images[:30]
    scores = ensemble.classify([*queries.images, *unknown_images]).unknown_scores
    assert roc_auc_score(np.arange(len(scores)) >= len(queries), scores) > 0.9


def test_partial_fit_after_loading_equals_one_fit(clip, support, queries, ensemble, tmp_path):
    first_subset = support.subset(slice(12))
    second_subset = support.subset(slice(12, None))
    difnb.Ensemble(clip, model=False).fit(first_subset.images, first_subset.labels).save(tmp_path)
    loaded_ensemble = difnb.load(tmp_path, clip).partial_fit(second_subset.images, second_subset.labels)
    np.testing.assert_allclose(loaded_ensemble.predict_proba(queries.images), ensemble.predict_proba(queries.images), atol=1e-5)


def test_partial_fit_adds_support_images_and_classes_to_a_zero_shot_classifier(clip, support):
    ensemble = difnb.Ensemble(clip, model=False, classes=["Coat", "Bag"]).fit([], [])
    ensemble.partial_fit(support.images, support.labels).partial_fit([], [], classes=["Dress"])
    assert ensemble.classes_.tolist() == ["Bag", "Coat", "Dress", "Sneaker", "Trouser"]
    assert ensemble.support_.labels == support.labels


def test_failed_partial_fit_leaves_the_classifier_unchanged(ensemble, support):
    with pytest.raises(ValueError, match="two labels"):
        ensemble.partial_fit(support.images[:1], ["Coat"])
    assert ensemble.classes_.tolist() == CLASSES


def test_diffusion_probe_contributes_to_the_scores(diffusion_ensemble, queries):
    evidence, calls = diffusion_ensemble.compute_evidence(queries.images[:3])
    expected = diffusion_ensemble.members_[0].predict_log_proba(queries.images[:3]).clip(-30)
    np.testing.assert_allclose(evidence.member_logits[0], expected)
    assert calls.tolist() == [1, 1, 1]


def test_one_shot_with_bundled_models_equals_the_probe(clip, model):
    digits = difnb.load_data("digits").only(["zero", "three", "eight"])
    support = few_shot(digits.train, 1)
    ensemble = difnb.Ensemble(clip, model).fit(support.images, [0, 1, 2])
    assert ensemble.predict(digits.test.images[:20]).tolist() == ensemble.members_[0].predict(digits.test.images[:20]).tolist()


def test_partial_fit_of_diffusion_members_requires_the_support_images(
    diffusion_ensemble, clip, model, three_class_data, tmp_path
):
    diffusion_ensemble.save(tmp_path)
    with pytest.raises(ValueError, match="include_support"):
        difnb.load(tmp_path, clip, model).partial_fit(three_class_data.images[8:], three_class_data.labels[8:])
    diffusion_ensemble.save(tmp_path, include_support=True)
    loaded_ensemble = difnb.load(tmp_path, clip, model).partial_fit(three_class_data.images[8:], three_class_data.labels[8:])
    assert len(loaded_ensemble.members_[0].class_indices_) == 12


@pytest.mark.parametrize("is_informative", [True, False])
def test_tif_is_retained_only_if_it_improves_the_accuracy(clip, model, garments, monkeypatch, is_informative):
    def cross_validate(trainer, member, seed):
        return member.UNCALIBRATED, 5.0 * is_informative * torch.eye(2).double()[trainer.layout.class_indices]

    monkeypatch.setattr(diffusion_members.MemberTrainer, "cross_validate", cross_validate)
    monkeypatch.setattr(ensemble_fit, "TiF", lambda model, **_: difnb.TiF(model, steps=1, evaluator=difnb.Exhaustive(1)))
    monkeypatch.setattr(ensemble_fit, "DiffusionProbe", lambda model, seed: difnb.DiffusionProbe(model, augment=False))
    monkeypatch.setattr(ensemble_fit, "has_enough_errors", lambda is_correct: True)
    images = garments[0][np.array(garments[1]) == "Bag"][:16]
    ensemble = difnb.Ensemble(clip, model).fit(images, [0, 1] * 8)
    assert isinstance(ensemble.members_[-1], difnb.TiF) == is_informative
    assert ensemble.classify(images[:1]).calls[0] == (3 if is_informative else 1)


def test_cross_validated_logits_equal_a_fit_without_the_image(clip, three_class_data):
    class_indices = torch.from_numpy(np.unique(three_class_data.labels, return_inverse=True)[1])
    groups = torch.empty(12, dtype=torch.long).scatter(0, class_indices.argsort(), torch.arange(12) % 2)
    trainer = diffusion_members.MemberTrainer(three_class_data.images, SupportLayout(class_indices, groups))
    member = difnb.GDA(clip, names=False)
    calibration, logits = trainer.cross_validate(member, seed=0)
    result = trainer.fit_member(member, np.flatnonzero(groups == 1).tolist()).classify(
        three_class_data.images[(groups == 0).numpy()]
    )
    expected = calibration.compute_log_probabilities(result.scores, result.draws).clip(-30)
    np.testing.assert_allclose(logits[groups == 0], expected, atol=1e-5)


def test_heat_is_the_decrease_of_the_gap_under_occlusion(ensemble, queries):
    pixels = np.array(convert_to_pil(queries.images[queries.labels.index("Trouser")]).resize((30, 30)))
    occluded_pixels = pixels.copy()
    occluded_pixels[:10, 20:] = np.median(pixels)
    scores = ensemble.classify([pixels, occluded_pixels]).scores
    gaps = scores[:, CLASSES.index("Sneaker")] - scores[:, CLASSES.index("Trouser")]
    assert ensemble.explain(pixels, against="Sneaker").heat[0, -1] == pytest.approx(gaps[0] - gaps[1], abs=1e-2)


def test_nearest_example_of_a_support_image_is_that_image(ensemble, support):
    examples = ensemble.explain(support.images[0], against="Trouser").examples
    assert [example.label for example in examples] == ["Bag", "Bag", "Trouser", "Trouser"]
    np.testing.assert_array_equal(examples[0].pixels, convert_to_pil(support.images[0]))


def test_loaded_classifier_explanation_uses_only_unmodified_support_files(photo_directory, clip):
    data = difnb.load_data(photo_directory / "train")
    difnb.Ensemble(clip).fit(data.images, data.labels).save(photo_directory / "saved")
    shutil.rmtree(photo_directory / "train/<b>é")
    for index in (1, 2):
        shutil.copy(photo_directory / "new/<b>é/@0.jpg", photo_directory / f"train/=1+1/@{index}.jpg")
    examples = difnb.load(photo_directory / "saved", clip).explain(photo_directory / "new/=1+1/@0.jpg").examples
    assert [example.path for example in examples] == [str(photo_directory / "train/=1+1/@3.jpg")]


def test_default_save_contains_no_support_path(photo_directory, clip, monkeypatch):
    data = difnb.load_data(photo_directory / "train")
    ensemble = difnb.Ensemble(clip).fit(data.images, data.labels)
    ensemble.save(photo_directory / "default")
    ensemble.save(photo_directory / "complete", include_support=True)
    assert "@3.jpg" in (photo_directory / "complete/classifier.json").read_text()
    assert "@3.jpg" not in (photo_directory / "default/classifier.json").read_text()
    monkeypatch.setenv("XDG_CACHE_HOME", str(photo_directory / "another-cache"))
    assert difnb.load(photo_directory / "default", clip).explain(photo_directory / "new/=1+1/@0.jpg").examples == []


def test_one_shot_threshold_scales_with_an_encoder_without_a_preset(clip):
    digits = difnb.load_data("digits")
    support = few_shot(digits.train, 1)
    ensemble = difnb.Ensemble(clip, model=False).fit(support.images, support.labels)
    assert ensemble.is_unknown(digits.test.subset(slice(100)).images).mean() <= 0.1
