"""Properties of `few_shot` and `divide`."""

import os
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from difnb.data import duplicates
from difnb.data.dataset import Data
from difnb.data.duplicates import compute_pixel_digest
from difnb.data.loading import load_data
from difnb.data.trees import as_tree
from difnb.splits import divide, few_shot

HYPOTHESIS_SETTINGS = settings(derandomize=True, max_examples=40, deadline=None, database=None)
SEEDS = st.integers(0, 2**40)
CLASS_SIZES = st.dictionaries(st.text(max_size=4), st.integers(4, 12), min_size=1, max_size=5)


def create_indexed_data(class_sizes):
    """Data in which each image is one pixel whose value is the image's index."""
    labels = [name for name, size in class_sizes.items() for _ in range(size)]
    return Data(np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1, 1), labels, list(class_sizes))


def get_pixel_values(data):
    return data.images.ravel().tolist()


@HYPOTHESIS_SETTINGS
@given(CLASS_SIZES, st.integers(1, 4), SEEDS, st.sets(st.integers(0, 59)))
def test_support_set_is_disjoint_and_balanced_or_error_names_class(class_sizes, shots, seed, leaked_indices):
    train = create_indexed_data(class_sizes)
    test = train.subset([index in leaked_indices for index in get_pixel_values(train)])
    available_counts = Counter(train.labels) - Counter(test.labels)
    if small_classes := [name for name in class_sizes if available_counts[name] < shots]:
        with pytest.raises(ValueError) as error:
            few_shot(train, shots, seed, test=test)
        assert all(f"{name} ({available_counts[name]})" in str(error.value) for name in small_classes)
    else:
        support_set = few_shot(train, shots, seed, test=test)
        assert Counter(support_set.labels) == dict.fromkeys(class_sizes, shots)
        assert len(set(get_pixel_values(support_set)) - leaked_indices) == len(support_set)
        assert support_set.labels == [train.labels[index] for index in get_pixel_values(support_set)]


@HYPOTHESIS_SETTINGS
@given(CLASS_SIZES, SEEDS)
def test_support_set_is_seeded_nested_and_independent_of_other_classes(class_sizes, seed):
    train = create_indexed_data(class_sizes)
    three_shot_set = few_shot(train, 3, seed)
    assert get_pixel_values(three_shot_set) == get_pixel_values(few_shot(train, 3, seed))
    assert set(get_pixel_values(few_shot(train, 2, seed))) < set(get_pixel_values(three_shot_set))
    assert get_pixel_values(few_shot(train.only(train.classes[-1:]), 3, seed)) == get_pixel_values(three_shot_set)[-3:]


def test_sampling_is_uniform_over_seeds():
    train = create_indexed_data({"a": 5})
    counts = Counter(get_pixel_values(few_shot(train, 1, seed))[0] for seed in range(500))
    assert sorted(counts) == [0, 1, 2, 3, 4]
    assert all(70 < count < 130 for count in counts.values())


@HYPOTHESIS_SETTINGS
@given(CLASS_SIZES, SEEDS, st.integers(1, 89))
def test_divide_is_seeded_stratified_partition(class_sizes, seed, percent):
    data = create_indexed_data(class_sizes)
    fractions = {"test": percent / 100, "val": 0.1}
    splits = divide(data, fractions, seed)
    assert sorted(
        get_pixel_values(splits.train) + get_pixel_values(splits.val) + get_pixel_values(splits.test)
    ) == get_pixel_values(data)
    assert all(splits.test.labels.count(name) == size * percent // 100 for name, size in class_sizes.items())
    assert get_pixel_values(splits.test) == get_pixel_values(divide(data, fractions, seed).test)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, write_image):
    directory = tmp_path_factory.mktemp("images")
    for index in range(12):
        write_image(directory / "ab"[index % 2] / f"{index}.png")
    return directory


@HYPOTHESIS_SETTINGS
@given(SEEDS, st.randoms(use_true_random=True), st.permutations(range(12)))
def test_support_set_is_independent_of_listing_order(image_directory, seed, random, permutation):
    expected = few_shot(load_data(image_directory), 2, seed).images
    scandir = os.scandir
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: sorted(scandir(path), key=lambda _: random.random()))
        assert few_shot(load_data(image_directory).subset(permutation), 2, seed).images == expected


def test_copies_of_test_images_are_excluded(tmp_path, write_image):
    for name in ["test/a/1.png", "test/a/2.png", "test/b/3.png", "train/a/1.png", "train/b/unique.png"]:
        write_image(tmp_path / name)
    shutil.copy(tmp_path / "test/a/1.png", tmp_path / "train/a/renamed.png")
    Image.open(tmp_path / "test/a/1.png").save(tmp_path / "train/b/other class and format.bmp")
    Image.linear_gradient("L").save(tmp_path / "test/a/2.png")
    Image.linear_gradient("L").resize((99, 99)).save(tmp_path / "train/a/2.jpg")
    with pytest.warns(UserWarning, match=r"a \(1\), b \(1\)"):
        support_set = few_shot(load_data(tmp_path).train, 3, allow_fewer=True)
    assert support_set.images == [tmp_path / "train/a/1.png", tmp_path / "train/b/unique.png"]


def test_unreadable_support_images_are_listed_in_one_error(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)2 of 2.*x\.png.*y\.png"):
        few_shot(Data([tmp_path / "x.png", tmp_path / "y.png"], ["a", "b"], ["a", "b"]), 1)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda data: few_shot(data, 0), "shots must be"),
        (lambda data: few_shot(data, 1, seed=-1), "seed must be"),
        (lambda data: few_shot(divide(data, {"test": 0.5}), 1), "data.train"),
        (lambda data: divide(data, {"test": 50}), "shares must be"),
        (lambda data: data.only(["b"]), "no such classes: 'b'"),
        (lambda data: Data([], ["a"], ["a"]), "0 images but 1 labels"),
        (lambda data: Data(["a.png"], ["a"], ["b"]), "not among the classes: a"),
    ],
)
def test_invalid_argument_is_named(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call(create_indexed_data({"a": 4}))


def test_only_prunes_tree_with_uneven_depth():
    data = Data([], [], ["boot", "sandal", "bag"], {"shoe": {"closed": ["boot"], "sandal": None}, "other": ["bag"]})
    assert as_tree(data.only(["boot", "sandal"]).tree) == as_tree({"shoe": {"closed": ["boot"], "sandal": None}})


@pytest.mark.parametrize("variant", ["copy", "other format", "centre crop", "uniform"])
def test_duplicate_image_is_sampled_under_only_one_label(tmp_path, write_image, variant):
    for name in ["a/1.png", "a/2.png", "b/1.png", "b/2.png"]:
        write_image(tmp_path / name)
    first_image = Image.linear_gradient("L").resize((90, 60))
    if variant == "uniform":
        first_image = Image.new("L", (90, 60), 77)
    first_image.save(tmp_path / "a/duplicate.jpg")
    with Image.open(tmp_path / "a/duplicate.jpg") as image:
        second_image = {"centre crop": image.crop((15, 0, 75, 60)), "uniform": image.resize((20, 50))}.get(variant, image)
        second_image.save(tmp_path / "b/duplicate.jpg", "PNG")
    if variant == "copy":
        shutil.copy(tmp_path / "a/duplicate.jpg", tmp_path / "b/duplicate.jpg")
    data = load_data(tmp_path)
    replaced_count = 0
    for seed in range(12):
        per_class_images = [image for name in "ab" for image in few_shot(data.only([name]), 2, seed).images]
        support_images = few_shot(data, 2, seed).images
        if sum(path.stem == "duplicate" for path in per_class_images) == 2:
            replaced_count += 1
            assert sum(path.stem == "duplicate" for path in support_images) == 1
        else:
            assert support_images == per_class_images
        assert set(few_shot(data, 1, seed).images) < set(support_images)
    assert replaced_count > 0


def test_pixel_index_fully_decodes_only_possible_matches(tmp_path, monkeypatch):
    gradient = Image.linear_gradient("L")
    images = {"same": gradient, "other content": gradient.rotate(90), "other size": gradient.resize((99, 99))}
    for name, image in images.items():
        image.save(tmp_path / f"{name}.jpg")
    test = Data([tmp_path / f"{name}.jpg" for name in images], ["a"] * 3, ["a"])
    gradient.save(tmp_path / "copy.jpg", progressive=True)
    gradient.save(tmp_path / "recompressed.jpg", quality=20)
    Image.open(tmp_path / "same.jpg").save(tmp_path / "copy.png")
    hashed_files = set()
    monkeypatch.setattr(
        duplicates, "compute_pixel_digest", lambda file: hashed_files.add(file.name) or compute_pixel_digest(file)
    )
    assert tmp_path / "copy.jpg" in test.pixel_index
    assert hashed_files == {"same.jpg", "copy.jpg"}
    assert tmp_path / "recompressed.jpg" not in test.pixel_index
    assert tmp_path / "copy.png" in test.pixel_index
