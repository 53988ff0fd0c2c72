"""`classify_folder`, `classify.ipynb` and the report."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import difnb
from difnb.data.dataset import Data
from difnb.selection import job
from difnb.selection.diagnostics import Evaluation
from difnb.splits import few_shot

NAMES = ["=1+1", "<b>é"]


@pytest.fixture(autouse=True)
def change_directory(photo_directory, monkeypatch):
    monkeypatch.chdir(photo_directory)


def run_notebook(**parameters):
    """Execute classify.ipynb in this process with `parameters`, and return its outcome."""
    namespace = {}
    for cell in nbformat.read(Path(__file__).parents[2] / "nbs/classify.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace.update(parameters)
    return namespace["outcome"]


def test_notebook_writes_class_names_as_text():
    run_notebook(
        train="train", images="new", out="out", encoder="mini-clip", layout="class", value_range="0,255", background="black"
    )
    rows = pd.read_csv("out/predictions.csv")
    page = Path("out/report.html").read_text("utf-8")
    assert rows.image.tolist() == ["<b>é/@0.jpg", "'=1+1/@0.jpg"]
    assert rows.label.tolist() == ["<b>é", "'=1+1"]
    assert list(pd.read_csv("out/confusion.csv")) == ["true class", "<b>é", "'=1+1"]
    assert "<b>é" not in page
    assert "&lt;b&gt;é" in page
    assert "mini-sd was not trained on photographs" in page


def test_notebook_reuses_a_saved_classifier():
    first_outcome = run_notebook(classes="Bag, Coat", images="new", out="first", encoder="mini-clip")
    second_outcome = run_notebook(classifier="first/classifier", images="new", out="second")
    pd.testing.assert_frame_equal(first_outcome.predictions, second_outcome.predictions)


def test_classifier_and_train_are_mutually_exclusive():
    with pytest.raises(ValueError, match="do not apply: train"):
        difnb.classify_folder("train", "new", classifier="saved")


def test_existing_output_is_not_overwritten(monkeypatch):
    monkeypatch.setattr(job, "choose", None)
    Path("predictions.csv").write_text("original")
    with pytest.raises(FileExistsError, match="predictions.csv"):
        difnb.classify_folder("train", "new", ".")
    assert Path("predictions.csv").read_text() == "original"


def test_unreadable_image_is_reported_before_training(monkeypatch):
    monkeypatch.setattr(job, "choose", None)
    Path("new/truncated.jpg").write_bytes(Path("new/=1+1/@0.jpg").read_bytes()[:200])
    with pytest.raises(ValueError, match="truncated.jpg"):
        difnb.classify_folder("train", "new", "out")
    assert not Path("out").exists()


def test_one_shot_reports_no_accuracy(clip):
    outcome = difnb.classify_folder("new", out="out", encoder=clip)
    assert "accuracy is unknown" in str(outcome)
    assert pd.read_csv("out/results.csv").empty


def test_images_in_class_directories_give_a_test_accuracy(clip):
    shutil.copy("new/=1+1/@0.jpg", "new/<b>é/misplaced.jpg")
    difnb.classify_folder("train", "new", "out", encoder=clip)
    assert pd.read_csv("out/results.csv").set_index("table").value["test"] == pytest.approx(100 * (1 / 1 + 1 / 2) / 2)
    assert "&lt;b&gt;é/misplaced.jpg" in Path("out/report.html").read_text("utf-8").partition("Misclassified test images")[2]


def test_swapped_labels_are_reported_as_label_errors(clip):
    support = few_shot(difnb.load_data("fashion-mnist").train.only(["Bag", "Sneaker", "Trouser"]), 14)
    labels = list(support.labels)
    labels[0] = support.labels[-1]
    labels[-1] = support.labels[0]
    difnb.classify_folder(Data(support.images, labels, support.classes), out="out", encoder=clip, model=False)
    assert sorted(pd.read_csv("out/suspects.csv").image) == [0, 41]
    assert Path("out/report.html").read_text("utf-8").partition("mislabelled examples")[2].partition("<h2>")[0].count("<img") == 2


def test_low_recall_class_is_described_with_its_most_frequent_error():
    rows = pd.DataFrame({"true_label": list("aaaabbcc"), "label": list("accbbbcc")})
    sentences = Evaluation(list("abc"), [], rows, np.arange(8)).describe_low_recall_classes()
    assert sentences == ["“a”: 1 of 4 correct, and 2 classified as “c”. Add examples that show the difference."]


def test_image_with_two_labels_is_reported_by_path(clip):
    shutil.copy("train/<b>é/@1.jpg", "train/=1+1/duplicate.jpg")
    with pytest.raises(ValueError, match="two labels.*duplicate.jpg"):
        difnb.classify_folder("train", out="out", encoder=clip)


def test_non_utf_8_names_are_escaped(clip):
    name = os.fsdecode(b"caf\xe9")
    shutil.copy("new/=1+1/@0.jpg", f"new/{name}.jpg")
    Path("train/=1+1").rename(f"train/{name}")
    outcome = difnb.classify_folder(Path("train").rename(name), "new", f"{name}-out", encoder=clip)
    assert pd.read_csv(outcome.directory / "predictions.csv").set_index("image").label["caf\\xe9.jpg"] == "caf\\xe9"
    assert b"caf\\xe9-out" in str(outcome).encode()
    assert name in difnb.load(outcome.directory / "classifier", clip).classes_


def test_series_of_paths_is_read_by_position(clip):
    paths = pd.Series([f"new/{name}/@0.jpg" for name in NAMES], index=[1, 0])
    with torch.inference_mode():
        outcome = difnb.classify_folder("train", paths, "out", encoder=clip)
    assert outcome.predictions.image.tolist() == paths.tolist()
    assert outcome.predictions.label.tolist() == NAMES


def test_concurrent_job_cannot_use_the_same_output_directory(clip, monkeypatch):
    def start_second_job(*args, **kwargs):
        monkeypatch.setattr(job, "choose", difnb.choose)
        with ThreadPoolExecutor(1) as executor, pytest.raises(FileExistsError, match="another job"):
            executor.submit(difnb.classify_folder, "new", out="out", encoder=clip).result()
        return difnb.choose(*args, **kwargs)

    monkeypatch.setattr(job, "choose", start_second_job)
    difnb.classify_folder("train", out="out", encoder=clip)
    assert len(difnb.load("out/classifier", clip).support_.labels) == 6


def test_decoding_options_apply_to_both_sets_of_images(clip):
    for path in list(Path().rglob("*.jpg")):
        Image.fromarray(np.array(Image.open(path).convert("L"), np.uint16) * 16).save(path.with_suffix(".png"))
        path.unlink()
    rows = [
        f"train/{name}/@{index}.png,{label}" for name, label in zip(NAMES, ["café", "thé"], strict=True) for index in (1, 2, 3)
    ]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]), "cp1252")
    options = {"encoder": clip, "model": False, "encoding": "cp1252"}
    with pytest.raises(ValueError, match="value_range="):
        difnb.classify_folder("labels.csv", "new", "out", **options)
    outcome = difnb.classify_folder("labels.csv", "new", "out", **options, value_range=(0, 4095))
    assert outcome.predictions.label.tolist() == ["thé", "café"]
