"""Inputs and the score comparison that the compatibility tests share. Uses public names only."""

from functools import cache

import numpy as np

import difnb

# The maximum error of a class-centred score, as a fraction of the standard deviation of those scores.
CENTRED_TOLERANCE = 5e-3
# The maximum error of an image's mean score, as a fraction of the mean absolute score.
MEAN_TOLERANCE = 1e-3


@cache
def get_model():
    return difnb.load_model("mini-sd", device="cpu")


@cache
def get_encoder():
    return difnb.load_encoder("mini-clip", device="cpu")


@cache
def get_wardrobe():
    return difnb.load_data("wardrobe")


def get_classes(count):
    """Return `count` wardrobe classes in sorted order, taken at a stride that mixes garments and colours."""
    classes = sorted(get_wardrobe().classes)
    return sorted(classes[7 * index % len(classes)] for index in range(count))


def select_images(split, classes, counts):
    """Return the first `counts[i]` images of `classes[i]` in the wardrobe's `split`, and their labels."""
    data = get_wardrobe()[split]
    indices = []
    for label, count in zip(classes, counts, strict=True):
        indices += np.flatnonzero(np.array(data.labels) == label)[:count].tolist()
    return [np.asarray(data.images[index]) for index in indices], [data.labels[index] for index in indices]


def build_tree(classes):
    """Return a tree of four `classes` whose branches differ in depth."""
    first, second, third, fourth = classes
    return {"clothes": {"top": [first, third], second: None}, "shoe": [fourth]}


def round_values(values):
    """Return `values` as nested lists with the 9 significant digits that identify a float32."""
    return [[float(f"{value:.9g}") for value in row] for row in values]


def assert_scores_close(actual, expected, tolerance=CENTRED_TOLERANCE):
    """Compare two arrays (images, classes) up to float rounding.

    Denoising errors differ between classes by a small fraction of their size, so a relative tolerance on the raw
    scores would miss most changes. The class-centred scores and the mean of each image are compared separately."""
    actual = np.asarray(actual, float)
    expected = np.asarray(expected, float)
    assert actual.shape == expected.shape
    actual_mean = actual.mean(1, keepdims=True)
    expected_mean = expected.mean(1, keepdims=True)
    centred = expected - expected_mean
    assert centred.std() > 0
    np.testing.assert_allclose(actual - actual_mean, centred, rtol=0, atol=tolerance * centred.std())
    np.testing.assert_allclose(actual_mean, expected_mean, rtol=0, atol=MEAN_TOLERANCE * np.abs(expected).mean())
