"""The real annotation files against the counts that their authors and the papers report."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from difnb.authors import authors_split, read_split_file_names
from difnb.data.images import convert_to_pil, get_image_path, validate_images
from difnb.data.loading import load_data
from difnb.data.manifests import read_manifest
from difnb.data.trees import as_tree
from difnb.splits import few_shot

pytestmark = pytest.mark.filterwarnings("ignore:Incomplete copy")


@pytest.fixture
def load_reference(reference_data):
    return lambda name: load_data(name, root=reference_data / name)


def get_file_names(data):
    return [Path(get_image_path(data.images, index)).name for index in range(len(data))]


@pytest.mark.parametrize(
    ("name", "classes", "train", "test"),
    [("aircraft", 100, 3334, 3333), ("cub", 200, 5994, 5794), ("cars", 196, 8144, 8041), ("veri", 200, 11579 - 1678, 1678)],
)
def test_counts_match_official_release(load_reference, name, classes, train, test):
    data = load_reference(name)
    assert len(data.classes) == classes
    assert set(data.test.labels) == set(data.classes)
    assert len(data.train) == train
    assert len(data.test) == test


def test_isic_has_the_sizes_of_the_tif_split(load_reference):
    data = load_reference("isic")
    assert len(data.all) == 25331
    assert len(data.val) == 2529
    assert len(data.scored) == 3392
    assert [data.test.labels.count(name) for name in data.classes] == [2261, 6437, 1661, 433, 1312, 119, 126, 314]


def test_aircraft_tree_agrees_with_every_test_image(load_reference, reference_data):
    data = load_reference("aircraft")
    ancestors = {path[-1]: path[:-1] for path in as_tree(data.tree).iterate_paths()}
    assert len(ancestors) == 100
    assert len(set(ancestors.values())) == 70
    assert len(data.tree) == 30
    for depth, level in enumerate(["manufacturer", "family"]):
        lines = (reference_data / f"aircraft/data/images_{level}_test.txt").read_text().splitlines()
        examples = zip(get_file_names(data.test), data.test.labels, strict=True)
        assert [f"{Path(name).stem} {ancestors[label][depth]}" for name, label in examples] == lines


def test_cub_labels_agree_with_directory_names_and_taxonomy(load_reference, reference_data):
    data = load_reference("cub")
    assert [path.parent.name[4:].replace("_", " ") for path in data.test.images] == data.test.labels
    for row in csv.DictReader((reference_data / "cub/taxonomy.csv").read_text().splitlines()):
        assert data.classes[int(row["class_id"]) - 1] in data.tree[row["order"]][row["family"]]


def test_cars_devkit_agrees_with_the_lists(load_reference, reference_data, tmp_path):
    (tmp_path / "devkit").symlink_to(reference_data / "cars/devkit")
    with pytest.raises(FileNotFoundError, match="own test file has no labels"):
        load_data("cars", root=tmp_path)
    (tmp_path / "cars_test_annos_withlabels.mat").symlink_to(tmp_path / "devkit/cars_train_annos.mat")
    assert load_data("cars", root=tmp_path).train.labels == load_reference("cars").train.labels


def test_pets_labels_agree_with_file_names(load_reference, reference_data):
    data = load_reference("pets")
    support_set = few_shot(data.train, 16)
    assert Counter(support_set.labels) == dict.fromkeys(data.classes, 16)
    assert len(data.classes) == 37
    for name, label in zip(get_file_names(support_set), support_set.labels, strict=True):
        assert label.lower().startswith(name.rpartition("_")[0].replace("_", " ").lower())
        assert (label in data.tree["cat"]) == name[0].isupper()
    validate_images(sorted((reference_data / "pets/native-size").iterdir()))


@pytest.mark.parametrize(("name", "classes"), [("cifar10", 10), ("cifar100", 100)])
def test_cifar_npz_has_16_training_images_per_class(load_reference, name, classes):
    data = load_reference(name)
    assert Counter(data.train.labels) == dict.fromkeys(data.classes, 16)
    assert len(data.classes) == classes


def test_omniglot_split_is_equal_for_npz_and_directories(load_reference, reference_data, tmp_path):
    npz_data = load_reference("omniglot")
    assert len(npz_data.tree) == 30
    assert len(npz_data.classes) == 964
    assert len(npz_data.all) == 19280
    files = np.load(reference_data / "omniglot/background.npz")["filenames"]
    for image, label, file in zip(npz_data.all.images[:40], npz_data.all.labels, files, strict=False):
        (tmp_path / label).mkdir(parents=True, exist_ok=True)
        convert_to_pil(image).convert("1", dither=Image.Dither.NONE).save(tmp_path / label / file)
    directory_data = load_data("omniglot", root=tmp_path)
    assert directory_data.test.digests == npz_data.test.only(directory_data.classes).digests
    assert len(directory_data.test) == 8


def test_veri_overlap_is_removed_unless_keep_overlap(load_reference, reference_data):
    data = load_reference("veri")
    files = [reference_data / "tif-splits/veri" / name for name in ["train_16_1.data", "test.data"]]
    assert not set(get_file_names(data.train)) & set(get_file_names(data.test))
    with pytest.warns(UserWarning, match="481 of the 1,678 test images .* dropped"):
        splits = authors_split(data, *files)
    assert len(splits.train) == 3200
    assert len(splits.test) == 1678 - 481
    assert not set(get_file_names(splits.train)) & set(get_file_names(splits.test))
    with pytest.warns(UserWarning, match="481 .* kept"):
        assert len(authors_split(data, *files, keep_overlap=True).test) == 1678


def test_split_file_reader_matches_torch_load(load_reference, reference_data):
    files = [reference_data / "tif-splits/fgvc" / name for name in ["train_4_2.data", "test.data"]]
    records = torch.load(files[0], weights_only=True)
    assert read_split_file_names(files[0]) == [Path(record["impath"]).name for record in records]
    assert authors_split(load_reference("aircraft"), *files).train.labels == [record["classname"] for record in records]
    with pytest.raises(ValueError, match="does not contain"):
        authors_split(load_reference("cars"), *files)


@pytest.mark.parametrize(("name", "sizes"), [("pets", [12, 25]), ("cifar100", [5] * 20)])
def test_top_level_branches_have_expected_leaf_counts(name, sizes):
    assert [len(as_tree(branch).leaves) for branch in read_manifest(name).tree.values()] == sizes
