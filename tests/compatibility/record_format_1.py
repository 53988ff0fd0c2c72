"""Writes format_1/: a saved classifier of each type of difnb 0.1.0, and the results that it gave after loading.

    PYTHONPATH=CHECKOUT python tests/compatibility/record_format_1.py

CHECKOUT is a checkout of commit b3a7e4a. If a later version fails on these files, it needs a migration, not new files.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from compatibility_tasks import build_tree, get_classes, get_encoder, get_model, round_values, select_images

import difnb

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED_PATH = FIXTURE_DIRECTORY / "expected.json"
DIFFUSION_TYPES = ("ZeroShot", "TiF", "LearnedPrompts")


def get_test_images():
    """Return three square images and a 32×64 one, of which a format-1 classifier must score the centre crop."""
    images, _ = select_images("test", get_classes(4), [1] * 4)
    images[-1] = np.hstack([images[0][:, :16], images[-1], images[1][:, 16:]])
    return images


def fit_classifiers():
    """Return the fitted classifiers by fixture name: the type, and after a hyphen the variant."""
    model = get_model()
    encoder = get_encoder()
    classes = get_classes(4)
    images, labels = select_images("train", classes, [2] * 4)
    integer_labels = [(30, 4, 100, 7)[classes.index(label)] for label in labels]
    unsorted_classes = classes[::-1]
    tree = build_tree(classes)
    diffusion = {"evaluator": difnb.Exhaustive(4), "seed": 1}
    tif = diffusion | {"steps": 3, "draws": 2, "rank": 1, "depth": 1}
    training = {"epochs": 3, "seed": 1}
    classifiers = {
        "ZeroShot": difnb.ZeroShot(model, unsorted_classes, **diffusion),
        "ZeroShot-tree": difnb.ZeroShot(model, classes, tree=tree, **diffusion),
        "TiF": difnb.TiF(model, **tif).fit(images[:4], labels[:4]),
        "TiF-text-integer-labels": difnb.TiF(model, text_learning_rate=5e-3, **tif).fit(images[:4], integer_labels[:4]),
        "LearnedPrompts-tree": difnb.LearnedPrompts(model, tree, epochs=1, held_out=0, **diffusion).fit(images, labels),
        "Cascade": difnb.Cascade(difnb.LinearProbe(encoder), difnb.ZeroShot(model, unsorted_classes), sure=1).fit(images, labels),
        "ZeroShotCLIP": difnb.ZeroShotCLIP(encoder, unsorted_classes),
        "LinearProbe-integer-labels": difnb.LinearProbe(encoder).fit(images, integer_labels).calibrate(),
        "TipAdapter": difnb.TipAdapter(encoder, **training).fit(images, labels),
        "CaFo": difnb.CaFo(encoder, encoder, model, generated=1, **training).fit(images, labels),
    }
    for name in ("CLIPAdapter", "CoOp", "CoCoOp", "MaPLe"):
        classifiers[name] = getattr(difnb, name)(encoder, **training).fit(images, labels)
    for name in ("ZeroShot", "TiF", "LearnedPrompts-tree"):
        calibration_classes = classifiers[name].classes_.tolist()
        classifiers[name].calibrate(*select_images("test", calibration_classes, [4] * len(calibration_classes)))
    return classifiers


def compute_results(classifier):
    """Return the results of `classifier` on the test images. Each diffusion fixture stores an `Exhaustive` evaluator."""
    result = classifier.classify(get_test_images())
    results = {"classes": classifier.classes_.tolist(), "labels": result.labels.tolist(), "scores": round_values(result.scores)}
    is_calibrated = hasattr(classifier, "calibration_")
    if is_calibrated:
        results["fitted_on"] = classifier.calibration_.fitted_on
    if is_calibrated or type(classifier).__name__ not in DIFFUSION_TYPES:
        results["probabilities"] = round_values(classifier.predict_proba(result))
    return results


def add_class(tif):
    """Extend the two-class `tif` with a third class."""
    return tif.partial_fit(*select_images("train", get_classes(4)[2:3], [2]))


def save_fixture(classifier, directory):
    """Save `classifier` without its lock file, and check that it is in format 1."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        classifier.save(temporary_directory)
        version = json.loads(Path(temporary_directory, "classifier.json").read_text())["difnb_format"]
        if version != 1:
            raise RuntimeError(f"{difnb.__file__} writes format {version}, expected 1. Set PYTHONPATH to a checkout of b3a7e4a.")
        shutil.copytree(temporary_directory, directory, ignore=shutil.ignore_patterns(".*"))


def record_fixtures():
    results = {}
    for name, classifier in fit_classifiers().items():
        save_fixture(classifier, FIXTURE_DIRECTORY / name)
        results[name] = compute_results(difnb.load(FIXTURE_DIRECTORY / name, device="cpu"))
    results["partial_fit"] = compute_results(add_class(difnb.load(FIXTURE_DIRECTORY / "TiF", device="cpu")))
    lines = [f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()]
    EXPECTED_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    print(f"Recording with {difnb.__file__}")
    record_fixtures()
