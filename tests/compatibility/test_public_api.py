"""The names that difnb 0.1.0 documented still exist. Parameters may be added, but not removed or reordered."""

import json
import re
import tomllib
from configparser import ConfigParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from compatibility_tasks import build_tree, get_classes, get_encoder, get_model, get_wardrobe, select_images
from matplotlib.figure import Figure
from PIL import Image
from record_public_api import PUBLIC_API_PATH, read_notebook_parameters, read_signature

import difnb

ROOT = Path(__file__).parents[2]
PUBLIC_API = json.loads(PUBLIC_API_PATH.read_text())
COMMON_COLUMNS = (
    "table dataset model method shots seed metric value ci_low ci_high n_test calls_per_image seconds_per_image source"
)
EXPERIMENT_COLUMNS = (
    "paper_dataset variant note classes fit_seconds loss loss_low loss_high evaluator speed_up speed_up_alone fewer_calls "
    "shortlist shortlist_recall over_our_greedy times_100 of_bare_unet peak_mb"
)
MANIFEST = """
title = "Mosses"
credit = "Who made it."
licence = "CC0."
source = "A sentence on where to get it; errors repeat it."
counts = { classes = 2, all = 4 }
classes = ["peat", "haircap"]
templates = { class = "a photo of {} moss." }
layouts = [{ kind = "folders", marker = "peat" }]
"""


@pytest.mark.parametrize("name", PUBLIC_API["signatures"])
def test_signature_accepts_released_calls(name):
    expected = PUBLIC_API["signatures"][name]
    if name.endswith(".save"):  # 0.1.0's docs pass this argument only by position
        expected = json.loads(json.dumps(expected).replace('"folder"', '"directory"'))
    actual = read_signature(name)
    assert actual["positional"][: len(expected["positional"])] == expected["positional"]
    assert set(actual["keyword"]) >= set(expected["keyword"])
    assert set(actual["variadic"]) >= set(expected["variadic"])
    assert set(actual["required"]) <= set(expected["required"])


@pytest.mark.parametrize("path", PUBLIC_API["notebooks"])
def test_notebook_keeps_its_path_and_parameters(path):
    assert set(read_notebook_parameters(ROOT / path)) >= set(PUBLIC_API["notebooks"][path])


def test_result_and_explanation_members():
    classes = get_classes(2)
    images, labels = select_images("test", classes, [2, 1])
    classifier = difnb.ZeroShot(get_model(), classes, evaluator=difnb.Exhaustive(3))
    result = classifier.classify(images)
    assert result.labels.tolist() == classifier.classes_[result.scores.argmin(1)].tolist()
    assert result.calls.tolist() == [6] * 3
    assert result.draws.tolist() == [[3, 3]] * 3
    assert classifier.calibrate(images, labels).calibration_.fitted_on == 3
    explanation = classifier.explain(images[0], steps=4)
    assert explanation.heat.ndim == 2
    assert explanation.t.tolist() == [125, 375, 625, 875]
    assert explanation.gaps.shape == (4,)
    assert isinstance(explanation.plot(), Figure)


def test_learned_prompts_members():
    images, labels = select_images("train", get_classes(2), [4, 4])
    classifier = difnb.LearnedPrompts(get_model(), epochs=1, optimiser="published", rivals=1, held_out=0.5).fit(images, labels)
    assert classifier.chosen_ in ("learned", "written")
    assert set(classifier.held_out_accuracy_) == {"learned", "written"}


def test_data_members(tmp_path, write_image):
    data = get_wardrobe()
    assert len(data.train.images) == len(data["train"].labels) == 3000
    assert data.scored.labels == data.test.labels
    assert data.test.subset([2, 0]).labels == [data.test.labels[2], data.test.labels[0]]
    assert data.only(data.classes[:2]).classes == data.classes[:2]
    assert isinstance(data.tree, dict)
    assert "{}" in data.templates["class"]
    assert data.manifest.metric == "accuracy"
    assert "Fashion-MNIST" in difnb.load_data("fashion-mnist").manifest.credit
    for split in ("train", "val", "test"):
        write_image(tmp_path / "splits" / split / "cat" / "0.png")
    assert difnb.load_data(tmp_path / "splits").val.labels == ["cat"]


def test_manifest_without_a_split_has_all_images(tmp_path, write_image):
    for label in ("peat", "haircap"):
        for index in range(2):
            write_image(tmp_path / "mosses" / label / f"{index}.png")
    (tmp_path / "mosses.toml").write_text(MANIFEST)
    data = difnb.load_data(tmp_path / "mosses.toml", root=tmp_path / "mosses")
    assert sorted(data.all.labels) == ["haircap", "haircap", "peat", "peat"]


def test_tree_levels():
    classes = get_classes(4)
    tree = difnb.as_tree(build_tree(classes))
    assert "clothes" in str(tree)
    assert "clothes" not in str(tree.levels(1))


def test_bundled_model_paths():
    from difnb.paths import ASSETS

    assert (ASSETS / "README.md").is_file()
    assert Path(get_model().path) == ASSETS / "mini-sd"


def test_choose_returns_a_fitted_classifier():
    images, labels = select_images("train", get_classes(2), [1, 1])
    choice = difnb.choose(images, labels, model=get_model(), encoder=get_encoder())
    assert choice.classifier.predict(images).tolist() == labels


def test_classify_folder_writes_documented_files_and_common_columns(tmp_path):
    for image, label in zip(*select_images("train", get_classes(2), [1, 1]), strict=True):
        (tmp_path / "train" / label).mkdir(parents=True)
        Image.fromarray(image).save(tmp_path / "train" / label / "0.png")
    difnb.classify_folder(tmp_path / "train", tmp_path / "train", tmp_path / "out", model=get_model(), encoder=get_encoder())
    names = ["results.csv", "predictions.csv", "confusion.csv", "report.html", "classifier/classifier.json"]
    assert [name for name in names if not (tmp_path / "out" / name).is_file()] == []
    assert set(pd.read_csv(tmp_path / "out" / "results.csv").columns) >= set(COMMON_COLUMNS.split())


def test_experiment_columns_occur_in_the_source():
    """A static check for a string or a keyword argument of each name: the benchmarks that write them are too slow here."""
    notebooks = [json.loads(path.read_bytes()) for path in (ROOT / "nbs").glob("*.ipynb")]
    sources = ["".join(cell["source"]) for notebook in notebooks for cell in notebook["cells"] if cell["cell_type"] == "code"]
    source = "\n".join(sources + [path.read_text("utf-8") for path in (ROOT / "difnb").rglob("[!_]*.py")])
    names = set(re.findall(r'"(\w+)"', source)) | set(re.findall(r"\b(\w+)=", source))
    assert names >= set(EXPERIMENT_COLUMNS.split())


def test_tif_accepts_documented_weights():
    images, labels = select_images("train", get_classes(2), [1, 1])
    tif = difnb.TiF(get_model(), steps=1, evaluator=difnb.Exhaustive(4)).fit(images, labels)
    weightings = ["exact", "released", "uniform", "pdae", "exp", difnb.theory.band(500, 1000)]
    scores = [tif.set_params(weights=weights).classify(images[:1]).scores[0] for weights in weightings]
    assert len(np.unique(scores, axis=0)) == len(weightings)


def test_tif_accepts_documented_blocks():
    images, labels = select_images("train", get_classes(2), [1, 1])
    scores = [
        difnb.TiF(get_model(), steps=1, draws=1, blocks=blocks).fit(images, labels).errors(images[:1], steps=2).ravel()
        for blocks in ("all", "encoder", "no-mid")
    ]
    assert len(np.unique(scores, axis=0)) == 3


def test_project_keeps_its_commands_extras_profiles_and_datasets():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini", "utf-8")
    make_targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert "difnb" in project["scripts"]
    assert set(project["optional-dependencies"]) >= {"ray", "corruptions"}
    assert set(settings.sections()) >= {"quick", "full", "paper"}
    assert set(make_targets) >= {"tables", "test", "test-slow", "lab"}
    assert {path.stem for path in ROOT.glob("data_manifests/*.toml")} >= set(PUBLIC_API["names"]["datasets"])
