"""Every manifest, on a small synthetic copy of its official layout, built from the release's own description."""

import gzip
import pickle
import struct
from collections import Counter

import datasets
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

import difnb
from difnb.data.images import convert_to_pil, validate_images
from difnb.data.loading import load_data
from difnb.data.manifests import list_manifest_names, read_manifest
from difnb.data.trees import as_tree
from difnb.splits import few_shot

pytestmark = pytest.mark.filterwarnings("ignore:Incomplete copy")
SPLIT_NAMES = ["train", "test"]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else "".join(f"{line}\n" for line in content).encode())


def create_random_pixels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


# Each layout writer creates a copy under `root` and returns the expected (pixels, label) of every image.


def write_aircraft(root, write_image):
    data = root / "fgvc-aircraft-2013b/data"
    rows = {split: {f"00{index}1": "F/A-18", f"00{index}2": "Cessna 172"} for index, split in enumerate([*SPLIT_NAMES, "val"])}
    for split, images in rows.items():
        write_file(data / f"images_variant_{split}.txt", [f"{name} {label}" for name, label in images.items()])
    return [(write_image(data / f"images/{name}.jpg"), label) for images in rows.values() for name, label in images.items()]


BIRDS = {"001.Black_footed_Albatross": "Black footed Albatross", "134.Cape_Glossy_Starling": "Cape Glossy Starling"}


def write_cub(root, write_image):
    root = root / "CUB_200_2011"
    rows = list(enumerate([*BIRDS, *BIRDS], 1))
    write_file(root / "classes.txt", [f"{int(bird[:3])} {bird}" for bird in BIRDS])
    write_file(root / "images.txt", [f"{index} {bird}/{index}.jpg" for index, bird in rows])
    write_file(root / "image_class_labels.txt", [f"{index} {int(bird[:3])}" for index, bird in rows])
    write_file(root / "train_test_split.txt", [f"{index} {int(index < 3)}" for index, _ in rows])
    return [(write_image(root / f"images/{bird}/{index}.jpg"), BIRDS[bird]) for index, bird in rows]


def write_cub_paintings(root, write_image):
    return [
        (write_image(root / f"CUB-200-Painting/images/{bird}/{index}.jpg"), BIRDS[bird]) for bird in BIRDS for index in range(2)
    ]


def write_cars(root, write_image):
    names = ["smart fortwo Convertible 2012", "Ram C/V Cargo Van Minivan 2012"]
    table = np.array([(1, "00001.jpg"), (2, "00002.jpg")], [("class", "O"), ("fname", "O")])
    (root / "devkit").mkdir()
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array(names, object)})
    for file in ["devkit/cars_train_annos.mat", "cars_test_annos_withlabels.mat"]:
        savemat(root / file, {"annotations": table})
    return [
        (write_image(root / f"cars_{split}/0000{index + 1}.jpg"), names[index]) for split in SPLIT_NAMES for index in range(2)
    ]


def write_pets(root, write_image):
    for index, file in enumerate(["trainval", "test"]):
        write_file(root / f"annotations/{file}.txt", [f"Bengal_{index} 6 1 2", f"pug_{index} 26 2 18"])
    breeds = {"Bengal": "Bengal cat", "pug": "Pug dog"}
    return [(write_image(root / f"images/{breed}_{index}.jpg"), label) for breed, label in breeds.items() for index in range(2)]


def write_isic(root, write_image):
    one_hot_rows = {"Melanoma": "1.0" + ",0.0" * 8, "Squamous Cell Carcinoma": "0.0," * 7 + "1.0,0.0"}
    rows = {f"ISIC_000000{index}": label for index, label in enumerate([*one_hot_rows, *one_hot_rows])}
    lines = [f"{name},{one_hot_rows[label]}" for name, label in rows.items()]
    write_file(root / "ISIC_2019_Training_GroundTruth.csv", ["image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK", *lines])
    return [(write_image(root / f"ISIC_2019_Training_Input/{name}.jpg"), label) for name, label in rows.items()]


def create_identity_writer(gallery, query, label_prefix, size, crop_columns):
    def write_layout(root, write_image):
        write_image(root / gallery / "0002_c1_1.jpg")  # This name is also a query.
        write_image(root / gallery / "0900_c1_0.jpg")  # This identity has no query.
        files = [
            (root / directory / f"{identity:04}_c1_{index}.jpg", identity)
            for index, directory in enumerate([gallery, query])
            for identity in [2, 77]
        ]
        return [
            (np.pad(write_image(file, size=size)[:, crop_columns], [(0, 0), (6, 6), (0, 0)]), f"{label_prefix} {identity}")
            for file, identity in files
        ]

    return write_layout


def create_cifar_writer(directory, files, meta, labels, names, classes, protocol):
    def write_layout(root, write_image):
        pixels = create_random_pixels(len(files), 2, 32, 32, 3)
        write_file(
            root / directory / meta, pickle.dumps({names: [name.replace(" ", "_").encode() for name in classes]}, protocol)
        )
        for file, image_pair in zip(files, pixels, strict=True):
            batch = {b"data": image_pair.transpose(0, 3, 1, 2).reshape(2, 3072), labels: [0, 1]}
            write_file(root / directory / file, pickle.dumps(batch, protocol))
        return [(image_pair[index], classes[index]) for image_pair in pixels for index in range(2)]

    return write_layout


def write_cifar10_c(root, write_image):
    root = root / "CIFAR-10-C"
    root.mkdir()
    pixels = create_random_pixels(2, 10, 32, 32, 3)
    for name, array in [("labels", np.array([3, 9] * 5, np.uint8)), ("snow", pixels[0]), ("fog", pixels[1])]:
        np.save(root / f"{name}.npy", array)
    return list(zip(pixels.reshape(20, 32, 32, 3), ["cat", "truck"] * 10, strict=True))


def write_fashion_mnist(root, write_image):
    pixels = create_random_pixels(2, 2, 28, 28)
    for stem, image_pair in zip(["train", "t10k"], pixels, strict=True):
        write_file(
            root / f"{stem}-images-idx3-ubyte.gz", gzip.compress(struct.pack(">4I", 2051, 2, 28, 28) + image_pair.tobytes())
        )
        write_file(root / f"{stem}-labels-idx1-ubyte.gz", gzip.compress(struct.pack(">2I", 2049, 2) + bytes([5, 8])))
    return [(image_pair[index], label) for image_pair in pixels for index, label in enumerate(["Sandal", "Bag"])]


def write_omniglot(root, write_image):
    characters = ["Greek/character01", "Latin/character02"]
    return [
        (write_image(root / f"images_background/{name}/0001_0{index}.png"), name) for name in characters for index in range(5)
    ]


CIFAR_BATCHES = [*(f"data_batch_{index}" for index in range(1, 6)), "test_batch"]
LAYOUT_WRITERS = {
    "aircraft": write_aircraft,
    "cub": write_cub,
    "cub-paintings": write_cub_paintings,
    "cars": write_cars,
    "pets": write_pets,
    "isic": write_isic,
    "veri": create_identity_writer("VeRi/image_test", "VeRi/image_query", "car", (20, 8), slice(None)),
    "duke": create_identity_writer("bounding_box_test", "query", "person", (20, 12), slice(2, 10)),
    "cifar10": create_cifar_writer(
        "cifar-10-batches-py", CIFAR_BATCHES, "batches.meta", b"labels", b"label_names", ["truck", "cat"], 2
    ),
    "cifar100": create_cifar_writer(
        "cifar-100-python", SPLIT_NAMES, "meta", b"fine_labels", b"fine_label_names", ["oak tree", "bee"], 5
    ),
    "cifar100-vehicles": create_cifar_writer(
        "cifar-100-python", SPLIT_NAMES, "meta", b"fine_labels", b"fine_label_names", ["tank", "bus"], 5
    ),
    "cifar10-c": write_cifar10_c,
    "fashion-mnist": write_fashion_mnist,
    "omniglot": write_omniglot,
}


def count_examples(images_and_labels):
    return Counter((convert_to_pil(image).tobytes(), label) for image, label in images_and_labels)


@pytest.mark.parametrize("name", list_manifest_names())
def test_manifest_metadata_is_complete(name):
    manifest = read_manifest(name)
    assert "" not in (manifest.credit, manifest.licence, manifest.source)
    assert len(manifest.classes) in (0, manifest.counts["classes"])
    assert manifest.tree is None or manifest.tree_source


def assert_classifiable(data, model):
    """Assert that the tree of `data` matches its classes, and that two of its test images get finite scores."""
    assert not data.tree or sorted(as_tree(data.tree).leaves) == sorted(data.classes)
    data = data.only(list(dict.fromkeys(data.test.labels))[:2])
    if "train" in data.parts:
        support_set = few_shot(data.train, 1)
        classifier = difnb.TiF(model, steps=1, checkpoint=False).fit(support_set.images, support_set.labels)
    else:
        classifier = difnb.ZeroShot(model, data.classes, template=data.templates["class"])
    scores = classifier.classify(data.test.images[:2], evaluator=difnb.Exhaustive(steps=1)).scores
    assert sorted(classifier.classes_) == sorted(data.classes)
    assert np.isfinite(scores).tolist() == [[True, True], [True, True]]


@pytest.mark.parametrize("name", [name for name in list_manifest_names() if read_manifest(name).layouts])
def test_official_layout_loads_expected_pixels_and_labels(name, tmp_path, write_image, model):
    manifest = read_manifest(name)
    expected = LAYOUT_WRITERS[name](tmp_path, write_image)
    with pytest.warns(UserWarning, match=f"classes has 2 of {manifest.counts['classes']}[.;]") as caught_warnings:
        data = load_data(name, root=tmp_path)
    assert manifest.source in str(caught_warnings[0].message)
    splits = [split for split_name, split in data.parts.items() if split_name in [*SPLIT_NAMES, "val"]]
    examples = [example for split in splits for example in zip(split.images, split.labels, strict=True)]
    assert count_examples(examples) == count_examples(expected)
    assert_classifiable(data, model)


@pytest.mark.parametrize("name", [name for name in list_manifest_names() if not read_manifest(name).layouts])
def test_generated_data_set_matches_manifest_counts(name, model):
    data = load_data(name)
    counts = {split_name: len(split) for split_name, split in data.parts.items()} | {"classes": len(data.classes)}
    assert data.manifest.counts.items() <= counts.items()
    assert min(Counter(data.train.labels).values()) >= 16
    assert_classifiable(data, model)


@pytest.mark.parametrize("name", LAYOUT_WRITERS)
def test_missing_copy_error_names_source(name, tmp_path):
    with pytest.raises(FileNotFoundError, match="found no") as error:
        load_data(name, root=tmp_path)
    assert read_manifest(name).source in str(error.value)


def test_missing_image_is_reported_and_stays_listed(tmp_path, write_image):
    write_pets(tmp_path, write_image)
    (tmp_path / "images/pug_1.jpg").unlink()
    with pytest.warns(UserWarning, match=r"test has 2 of 3,669.*1 listed images are missing.*pug_1.*robots\.ox"):
        data = load_data("Oxford-IIIT Pets", root=tmp_path)
    with pytest.raises(ValueError, match="pug_1"):
        validate_images(data.test.images)


def test_out_of_range_class_number_is_rejected(tmp_path, write_image):
    write_pets(tmp_path, write_image)
    write_file(tmp_path / "annotations/test.txt", ["pug_1 0 2 18"])
    with pytest.raises(ValueError, match="from 1 to 37, got 0"):
        load_data("pets", root=tmp_path)


def test_missing_annotation_file_is_named(tmp_path, write_image):
    write_pets(tmp_path, write_image)
    (tmp_path / "annotations/trainval.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"trainval\.txt.*robots\.ox"):
        load_data("pets", root=tmp_path)


def test_subset_manifest_selects_classes_in_file_order(tmp_path, write_image):
    for split in SPLIT_NAMES:
        for name in ["aquarium_fish", "lawn_mower", "bus"]:
            write_image(tmp_path / split / name / "1.png")
    data = load_data("cifar100-vehicles", root=tmp_path)
    assert data.train.images == [tmp_path / "train/bus/1.png", tmp_path / "train/lawn_mower/1.png"]
    assert data.test.labels == ["bus", "lawn mower"]
    assert data.train.manifest.subset_of == "cifar100"
    assert data.classes == sorted(read_manifest("cifar100").tree["vehicles 1"] + read_manifest("cifar100").tree["vehicles 2"])


def test_corruption_split_selects_name_and_severity(tmp_path, write_image):
    expected = write_cifar10_c(tmp_path, write_image)
    with pytest.warns(UserWarning, match="frost has 0 of 50,000"):
        data = load_data("CIFAR-10-C", root=tmp_path)
    assert count_examples(zip(data["fog-2"].images, data["fog-2"].labels, strict=True)) == count_examples(expected[12:14])


def test_duke_selects_identities_by_gallery_size_and_query_count(tmp_path):
    for identity in range(1, 154):
        for directory, count in [("bounding_box_test", 15 if identity == 1 else 16), ("query", 1 if identity in (5, 9) else 2)]:
            for index in range(count):
                write_file(tmp_path / directory / f"{identity:04}_{directory}_{index}.jpg", b"")
    assert set(load_data("duke", root=tmp_path).classes) == {f"person {identity}" for identity in set(range(2, 154)) - {5, 9}}


def test_pickled_callable_is_not_executed(tmp_path, write_image):
    class ExecutablePayload:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    LAYOUT_WRITERS["cifar100"](tmp_path, write_image)
    write_file(tmp_path / "cifar-100-python/test", pickle.dumps(ExecutablePayload()))
    with pytest.raises(ValueError, match="forbidden global"):
        load_data("cifar100", root=tmp_path)
    assert not (tmp_path / "marker").exists()


def create_hub_dataset(names):
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_dict(
        {"img": list(map(Image.fromarray, create_random_pixels(2, 8, 8, 3))), "label": [0, 1]}, features
    )


@pytest.mark.parametrize("name", [name for name in list_manifest_names() if read_manifest(name).hub])
def test_hub_labels_are_matched_by_name(name, monkeypatch):
    manifest = read_manifest(name)
    requested_splits = []
    alias_by_class = {label: alias for alias, label in manifest.aliases.items()}
    table = create_hub_dataset(
        [alias_by_class.get(label, label).upper().replace(" ", "_") for label in reversed(manifest.classes)]
    )
    table = table.rename_column("label", "fine_label") if name.startswith("cifar100") else table
    monkeypatch.setattr(datasets, "load_dataset", lambda _, split, **options: requested_splits.append(split) or table)
    data = load_data(name, hub=True)
    assert requested_splits == SPLIT_NAMES
    assert data.test.labels == manifest.classes[:-3:-1]
    assert data.classes == manifest.classes
    table = create_hub_dataset(["class 0", "class 1"]).rename_column("label", table.column_names[1] + "_")
    with pytest.raises(ValueError, match="not classes of|label_column"):
        load_data(name, hub=True)


def test_hub_accepts_local_clone(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split in SPLIT_NAMES:
        create_hub_dataset(["truck", "cat"]).to_parquet(tmp_path / f"clone/data/{split}-00000-of-00001.parquet")
    data = load_data("cifar10", hub=tmp_path / "clone")
    assert data.test.labels == ["truck", "cat"]
    assert np.array_equal(convert_to_pil(data.test.images[1]), create_random_pixels(2, 8, 8, 3)[1])


MANIFEST_TEXT = """
title = "Mosses"
credit = "A botanist."
licence = "CC0."
source = "Ask the botanist."
counts = { classes = 2, all = 4 }
templates = { class = "a photo of {} moss." }
classes = ["Peat", "Haircap"]
layouts = [{ kind = "folders", marker = "peat" }]
"""


@pytest.mark.filterwarnings("error")
def test_user_manifest_defines_data_set(tmp_path, write_image):
    for name in ["peat/1.png", "peat/2.png", "haircap/1.png", "haircap/2.png"]:
        write_image(tmp_path / "mosses" / name)
    write_file(tmp_path / "mosses.toml", [MANIFEST_TEXT])
    data = load_data(tmp_path / "mosses.toml", root=tmp_path)
    assert sorted(data.test.labels) == sorted(data.train.labels) == ["Haircap", "Peat"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MANIFEST_TEXT + 'tree = { moss = ["Peat"] }', "each class once"),
        (
            MANIFEST_TEXT + 'preprocessing = { fit = "crop", mirror = "false" }',
            "preprocessing.mirror must be a valid boolean, got 'false'",
        ),
        (MANIFEST_TEXT + 'preprocessing = { fit = "pad", aspekt = 0.5 }', "preprocessing.aspekt is not a known field"),
        (MANIFEST_TEXT.replace("all = 4", 'all = "4"'), "counts.all must be a valid integer, got '4'"),
        (MANIFEST_TEXT + 'metrik = "accuracy"', "metrik is not a known field"),
        (MANIFEST_TEXT + 'metric = "f1"', "metric must be 'accuracy' or 'macro-f1', got 'f1'"),
        (MANIFEST_TEXT.replace('credit = "A botanist."', ""), "credit is required"),
        (MANIFEST_TEXT.replace('"peat" }', '"peat", full_names = "no" }'), "layouts.0.full_names must be a valid boolean"),
        (MANIFEST_TEXT + 'hub = { id = "pandas", files = "rows.pkl" }', "owner/name"),
        (MANIFEST_TEXT.replace('"folders"', '"unknown"'), "kind must be one of lists, cub"),
        (MANIFEST_TEXT.replace(', marker = "peat"', ""), "layouts.0.marker is required"),
    ],
)
def test_invalid_manifest_error_names_field(tmp_path, write_image, text, message):
    write_image(tmp_path / "peat/1.png")
    write_file(tmp_path / "mosses.toml", [text])
    with pytest.raises(ValueError, match=message):
        load_data(tmp_path / "mosses.toml", root=tmp_path)
