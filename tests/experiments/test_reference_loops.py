"""The reference loop over stock diffusers as an oracle, and the stored labels of the published schedule."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import difnb
from difnb.data.images import compute_pixel_key
from difnb.evaluators.defaults import get_published_schedule
from difnb.evaluators.hierarchical import TRIALS_PER_LEVEL
from difnb.experiments.episodes import build_episode
from difnb.experiments.profiles import Task
from difnb.experiments.reference import get_reference_path
from difnb.experiments.reference_loops import ReferenceClassifier
from difnb.models.base import EncodedImage

RESULT_DIRECTORY = Path(__file__).parents[2] / "results"
UNBALANCED_TREE = {
    "feet": {"open": ["sandal"], "closed": ["sneaker", "ankle boot"]},
    "tops": ["coat", "shirt", "pullover"],
    "bag": None,
}


def test_greedy_descent_matches_reference_loop(model, garments, monkeypatch):
    noise = torch.randn(1000, *model.latent_shape, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(EncodedImage, "generate_noise", lambda self, seed, index: noise[index % TRIALS_PER_LEVEL].numpy())
    tree = difnb.as_tree(UNBALANCED_TREE)
    images = garments[0][:30]
    classifier = difnb.ZeroShot(model, tree.leaves, evaluator=difnb.Hierarchical(tree, difnb.Exhaustive(2), beam=1))
    loop = ReferenceClassifier.from_classifier(classifier, difnb.Staged([1], [2]), tree)
    expected = classifier.classes_[[loop.predict(model.prepare_image(image), noise) for image in images]]
    np.testing.assert_array_equal(classifier.predict(images), expected)
    assert len(set(expected)) > 4
    assert not np.array_equal(classifier.classify(images, difnb.Exhaustive(2)).labels, expected), "the tree had no effect"


def test_reference_loop_rejects_descent_over_adapters(model, garments):
    tif = difnb.TiF(model, steps=1).fit(garments[0][:2], ["a", "b"])
    with pytest.raises(ValueError, match="LoRAs"):
        ReferenceClassifier.from_classifier(tif, difnb.Staged([1], [2]), difnb.as_tree({"all": ["a", "b"]}))


def test_reference_path_is_equal_before_and_after_fit(model, three_class_data, tmp_path):
    tif = difnb.TiF(model, steps=1)
    assert get_reference_path(tif, tmp_path, three_class_data) == get_reference_path(
        tif.fit(three_class_data.images, three_class_data.labels), tmp_path
    )


def assert_reference_labels_are_stored(episode):
    settings = {"evaluator": get_published_schedule(len(episode.test.classes))}
    if episode.task.shots:
        classifier = difnb.TiF(episode.model, seed=episode.seed, **settings)
        config = classifier.build_config(len(episode.test.classes))
        path = get_reference_path(classifier.set_params(seed=2**31), RESULT_DIRECTORY, episode.support, config)
    else:
        path = get_reference_path(difnb.ZeroShot(episode.model, episode.test.classes, seed=2**31, **settings), RESULT_DIRECTORY)
    key = compute_pixel_key(episode.model.prepare_image(episode.test.images[0]))
    assert f"{key:016x}" in pd.read_csv(path, dtype=str).image.tolist()


@pytest.mark.parametrize("dataset, shots", [("fashion-mnist", 0), ("wardrobe", 0), ("digits", 5)])
def test_stored_reference_labels_are_found(dataset, shots):
    assert_reference_labels_are_stored(build_episode(Task(dataset, "mini-sd", 10_000, shots, 100), seed=1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
def test_stored_omniglot_reference_labels_are_found(reference_data, seed):
    assert_reference_labels_are_stored(
        build_episode(Task("omniglot", "mini-sd", 10_000, 5, 100), seed, reference_data / "omniglot")
    )
