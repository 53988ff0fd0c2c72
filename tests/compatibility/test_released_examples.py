"""Every Python example in the README and the docs of difnb 0.1.0 runs. released_examples.toml contains them verbatim."""

import pickle
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from compatibility_tasks import get_model
from PIL import Image
from record_public_api import EXAMPLES_PATH
from safetensors.numpy import load_file

import difnb
from difnb.data import synthetic

EXAMPLES = tomllib.loads(EXAMPLES_PATH.read_text("utf-8"))
CLASSES = ["coat", "pullover", "sandal", "shirt", "sneaker"]

# Substitutions reduce sizes, replace hub models by the bundled ones, and fill in one placeholder path.
SUBSTITUTIONS = {
    "README-1": {'difnb.load_model("mini-sd"))': 'difnb.load_model("mini-sd"), steps=1)', "[:10]": "[:2]"},
    "baselines-1": {"CoOp(clip)": "CoOp(clip, epochs=2)", "facebook/dinov2-small": "mini-clip"},
    "classifying-1": {"TiF(model, seed=0)": "TiF(model, seed=0, steps=2)", "steps=25": "steps=4"},
    "hierarchy-1": {"tree, seed=0)": "tree, seed=0, epochs=1)", "Exhaustive(25)": "Exhaustive(4)"},
    "own-images-1": {'"images")': '"images", encoder="mini-clip")', "labels)": 'labels, encoder="mini-clip")'},
    "own-images-2": {"/new/place": "moved-model"},
    "tif-1": {"seed=0": "seed=0, steps=2", "count=8": "count=1"},
}

# For each example, a condition on its variables and files after it has run.
POSTCONDITIONS = {
    "README-1": lambda scope: len(difnb.load("digit-reader").classes_) == 10,
    "baselines-1": lambda scope: difnb.ZeroShotCLIP(scope["clip"], CLASSES).predict(scope["images"][:1]).tolist() == ["coat"],
    "classifying-1": lambda scope: scope["result"].draws.tolist() == [[4, 4]] * 4,
    "data-1": lambda scope: len(scope["mine"].labels) == 4 and len(scope["shots"].labels) == 4 * 37,
    "data-2": lambda scope: scope["theirs"].train.labels == scope["theirs"].test.labels == ["car 1", "car 2"],
    "hierarchy-1": lambda scope: scope["learned"].classes_.tolist() == CLASSES,
    "own-images-1": lambda scope: len(pd.read_csv(next(Path("runs").glob("*/predictions.csv")))) == 2,
    "own-images-2": lambda scope: difnb.load("mosses").classes_.tolist() == CLASSES,
    "tif-1": lambda scope: scope["tif"].classes_.tolist() == ["bag", "coat", "sandal"] and len(load_file("coat.safetensors")) > 0,
    "tif-2": lambda scope: scope["tif"].get_params()["steps"] == 200,
}


def select_garments(classes, shots):
    """Return `shots` Fashion-MNIST images of each of `classes`, and their labels."""
    images, class_indices = synthetic.load_fashion_mnist("train")
    names = np.array([name.lower() for name in synthetic.GARMENTS])[class_indices]
    indices = np.concatenate([np.flatnonzero(names == name)[:shots] for name in classes])
    return list(images[indices]), names[indices].tolist()


def write_images(paths, seed=0):
    """Write a distinct 64×64 noise image to each of `paths`. At that size, `choose` fits only a probe."""
    generator = np.random.default_rng(seed)
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    return paths


def write_list_layout(image_directory, labels_by_file, count):
    """Write annotation files with `count` images of each label, in the layout of Pets and Aircraft."""
    for seed, (file, labels) in enumerate(labels_by_file.items()):
        rows = {f"{seed}_{index}": label for index, label in enumerate(labels * count)}
        write_images([f"{image_directory}/{name}.jpg" for name in rows], seed)
        Path(file).parent.mkdir(exist_ok=True)
        Path(file).write_text("".join(f"{name} {label}\n" for name, label in rows.items()))


def prepare_two_classes():
    images, labels = select_garments(["coat", "sandal"], 2)
    more_images, new_labels = select_garments(["bag"], 2)
    return {"images": images, "shots": images, "labels": labels, "more_images": more_images, "new_labels": new_labels}


def prepare_tree_classes():
    images, labels = select_garments(CLASSES, 1)
    return {"images": images, "labels": labels, "classes": CLASSES}


def prepare_photos_and_pets():
    write_images([f"photos/mosses/{label}/{index}.png" for label in ("peat", "haircap") for index in range(2)])
    labels = [f"{class_number} 1 1" for class_number in range(1, 38)]
    files = {f"data/pets/annotations/{split}.txt": labels for split in ("trainval", "test")}
    write_list_layout("data/pets/images", files, 4)
    return {}


def prepare_aircraft():
    files = {f"fgvc-aircraft-2013b/data/images_variant_{split}.txt": ["ATR-42", "ATR-72"] for split in ("train", "val", "test")}
    write_list_layout("fgvc-aircraft-2013b/data/images", files, 1)
    return {}


def prepare_veri():
    for seed, (directory, file) in enumerate({"image_test": "train_16_1.data", "image_query": "test.data"}.items()):
        paths = write_images([f"veri/{directory}/{identity:04}_c00{seed}_0.jpg" for identity in (1, 2)], seed)
        Path(file).write_bytes(pickle.dumps([{"impath": path} for path in paths]))
    return {"folder": "veri"}


def prepare_own_images():
    labels = ["peat", "haircap"] * 3
    paths = write_images([f"train/{label}/{index}.png" for index, label in enumerate(labels)])
    write_images(["images/0.png", "images/nested/1.png"], seed=1)
    return {"images": paths, "labels": labels}


def prepare_moved_model():
    get_model().path.copy("moved-model")
    return {"classifier": difnb.ZeroShot(get_model(), CLASSES)}


# For each example, a function that writes the files that it reads and returns the variables that it assumes.
PREPARATIONS = {
    "README-1": dict,
    "baselines-1": prepare_two_classes,
    "classifying-1": prepare_two_classes,
    "data-1": prepare_photos_and_pets,
    "data-2": prepare_veri,
    "hierarchy-1": prepare_tree_classes,
    "own-images-1": prepare_own_images,
    "own-images-2": prepare_moved_model,
    "tif-1": prepare_two_classes,
    "tif-2": prepare_aircraft,
}


@pytest.mark.filterwarnings("ignore:Incomplete copy")
@pytest.mark.parametrize("name", EXAMPLES)
def test_released_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    source = EXAMPLES[name]
    for original, replacement in SUBSTITUTIONS.get(name, {}).items():
        assert source.count(original) == 1
        source = source.replace(original, replacement)
    scope = {"difnb": difnb, "model": get_model()} | PREPARATIONS[name]()
    exec(compile(source, name, "exec"), scope)
    assert POSTCONDITIONS[name](scope)
