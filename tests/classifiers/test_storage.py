"""The files of a saved classifier: atomic replacement, corruption, model references and migration."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import difnb
from difnb.classifiers.storage import FORMAT, INDEX_FILE, LOCK_FILE, compute_checksum
from difnb.data.images import convert_to_pil

FORMAT_1_DIRECTORY = Path(__file__).parent / "saved" / "format-1"
FORMAT_1_RESULTS = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
LABELS = [[3, 1], [0.5, 2.0], [True, False], [7, "007"], [("a", 1), ("a", 2)], np.array(["é", "鞋"]), ["../up", "=1+1"]]


@pytest.fixture(scope="module")
def probes(clip, three_class_data):
    """Three classifiers, of which the one at index i has the classes i and i + 1."""
    return [difnb.LinearProbe(clip).fit(three_class_data.images[index : index + 2], [index, index + 1]) for index in range(3)]


@pytest.fixture
def saved_directory(probes, tmp_path):
    probes[0].save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("labels", [*LABELS, [Path("a"), Path("b")]])
def test_label_types_are_preserved(labels, clip, three_class_data, tmp_path):
    probe = difnb.LinearProbe(clip).fit(three_class_data.images[:2], labels)
    probe.save(tmp_path)
    assert repr(difnb.load(tmp_path, clip).predict(three_class_data.images[:2])) == repr(
        probe.predict(three_class_data.images[:2])
    )


def test_interrupted_save_leaves_previous_classifier(probes, clip, saved_directory, tmp_path, monkeypatch):
    snapshot_directory = tmp_path / "snapshot"
    replace = Path.replace

    def snapshot_directory_before_replace(source, target):
        if target.name == INDEX_FILE:
            shutil.copytree(saved_directory, snapshot_directory)  # the files that a process killed here would leave
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", snapshot_directory_before_replace)
        probes[1].save(saved_directory)
    assert len(list(snapshot_directory.glob("weights-*"))) == 2
    assert difnb.load(snapshot_directory, clip).classes_.tolist() == [0, 1]
    probes[1].save(snapshot_directory)
    assert {path.name for path in snapshot_directory.iterdir()} == {path.name for path in saved_directory.iterdir()}


@pytest.mark.parametrize("name", ["notes.txt", INDEX_FILE])
def test_directory_with_unrelated_files_is_rejected_unchanged(probes, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(FileExistsError, match=name):
        probes[0].save(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_overwriting_classifier_preserves_unrelated_files(probes, saved_directory):
    (saved_directory / "weights-user.safetensors").write_text("user data")
    probes[1].save(saved_directory)
    assert (saved_directory / "weights-user.safetensors").read_text() == "user data"


@pytest.mark.parametrize("pattern", [INDEX_FILE, "weights-*"])
@pytest.mark.parametrize("corrupt_bytes", [lambda data: data[:-9], lambda data: data.replace(b"0", b"1"), lambda data: b""])
def test_error_names_corrupt_file(saved_directory, pattern, corrupt_bytes):
    (path,) = saved_directory.glob(pattern)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(ValueError, match=path.name):
        difnb.load(saved_directory)


@pytest.mark.parametrize("pattern", [INDEX_FILE, "weights-*"])
def test_error_names_missing_file(saved_directory, pattern):
    (path,) = saved_directory.glob(pattern)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        difnb.load(saved_directory)


def test_moved_model_can_be_passed_to_load(create_edited_model, three_class_data, tmp_path):
    model_directory = create_edited_model()
    difnb.ZeroShot(difnb.load_model(model_directory), three_class_data.classes).save(tmp_path / "saved")
    moved_directory = model_directory.rename(tmp_path / "moved")
    with pytest.raises(OSError, match="edited. If its path has changed, pass the model"):
        difnb.load(tmp_path / "saved")
    assert difnb.load(tmp_path / "saved", difnb.load_model(moved_directory)).model.name == "moved"


def test_model_with_different_weights_is_rejected(model, create_edited_model, three_class_data, tmp_path):
    model_directory = create_edited_model()
    difnb.ZeroShot(difnb.load_model(model_directory), three_class_data.classes).save(tmp_path / "saved")
    weights_path = "unet/diffusion_pytorch_model.safetensors"
    perturbed_weights = {name: tensor + 1e-3 for name, tensor in load_file(model.path / weights_path).items()}
    save_file(perturbed_weights, model_directory / weights_path)
    for models in ([], [difnb.load_model(model_directory)]):
        with pytest.raises(ValueError, match="weights of .*edited"):
            difnb.load(tmp_path / "saved", *models)


@pytest.mark.parametrize(("version", "message"), [(FORMAT + 1, f"format {FORMAT + 1}.*Upgrade"), ("2", "positive integer")])
def test_unsupported_format_version_is_rejected(tmp_path, version, message):
    (tmp_path / INDEX_FILE).write_text(json.dumps({"difnb_format": version}))
    with pytest.raises(ValueError, match=message):
        difnb.load(tmp_path)


def test_load_retries_after_concurrent_saves(probes, clip, saved_directory, monkeypatch):
    pending_probes = probes[1:]
    read_bytes = Path.read_bytes

    def save_probe_after_read(path):
        content = read_bytes(path)
        if path.name == INDEX_FILE and pending_probes:
            pending_probes.pop(0).save(saved_directory)
        return content

    monkeypatch.setattr(Path, "read_bytes", save_probe_after_read)
    assert difnb.load(saved_directory, clip).classes_.tolist() == [2, 3]


def test_load_does_not_write_to_directory(clip, saved_directory):
    (saved_directory / LOCK_FILE).unlink(missing_ok=True)
    saved_directory.chmod(0o555)
    modified_at = saved_directory.stat().st_mtime_ns
    assert difnb.load(saved_directory, clip).classes_.tolist() == [0, 1]
    assert saved_directory.stat().st_mtime_ns == modified_at


@pytest.mark.parametrize("name", FORMAT_1_RESULTS)
def test_format_1_fixture_gives_recorded_probabilities(name, garments):
    """The fixtures are never rewritten. A change that breaks this test needs a migration."""
    classifier = difnb.load(FORMAT_1_DIRECTORY / name, device="cpu")
    assert classifier.classes_.tolist() == FORMAT_1_RESULTS[name]["classes"]
    np.testing.assert_allclose(classifier.predict_proba(garments[0][-3:]), FORMAT_1_RESULTS[name]["probabilities"], atol=2e-3)


def read_format_1_node(name):
    return json.loads((FORMAT_1_DIRECTORY / name / INDEX_FILE).read_text())["classifier"]


def write_format_1(directory, node, fixture_name):
    """Write the description `node` with the weights of a fixture, and return `directory`."""
    (weights_path,) = (FORMAT_1_DIRECTORY / fixture_name).glob("weights-*")
    shutil.copy(weights_path, directory)
    body = {"classifier": node, "weights": weights_path.name}
    (directory / INDEX_FILE).write_text(json.dumps({"difnb_format": 1, "checksum": compute_checksum(body), **body}))
    return directory


def test_format_1_cascade_with_unsorted_classes_preserves_labels(model, clip, three_class_data, tmp_path):
    cascade_node = read_format_1_node("Cascade")
    judge_node = read_format_1_node("ZeroShot")
    judge_node["state"].update(classes=["sandal", "coat"], evaluator={"type": "Exhaustive", "state": {"steps": 8, "loss": "l2"}})
    cascade_node["state"].update(judge=judge_node, judge_=judge_node, classes_={"labels": ["sandal", "coat"]})
    cascade_node["state"]["probe_"]["state"]["classes_"] = {"labels": ["coat", "sandal"]}
    cascade = difnb.load(write_format_1(tmp_path, cascade_node, "Cascade"), model, clip)
    data = three_class_data.only(["Coat", "Sandal"])
    assert cascade.predict(data.images).tolist() == [label.lower() for label in data.labels]


def test_format_1_zero_shot_clip_crops_with_default_encoder(clip, three_class_data, tmp_path):
    node = {
        "type": "ZeroShotCLIP",
        "state": {"encoder": None, "classes": three_class_data.classes, "template": "a photo of a {}."},
    }
    loaded_classifier = difnb.load(write_format_1(tmp_path, node, "ZeroShot"), clip)
    image = np.array(convert_to_pil(three_class_data.images[0]).resize((32, 32)))
    wide_image = np.pad(image, [(0, 0), (32, 32), (0, 0)])
    expected_scores = difnb.ZeroShotCLIP(clip, three_class_data.classes).classify([image]).scores
    np.testing.assert_allclose(loaded_classifier.classify([wide_image]).scores, expected_scores, atol=1e-4)


def test_format_1_training_settings_changed_after_fit_are_restored(model, garments, tmp_path):
    node = read_format_1_node("Cascade")["state"]["judge_"]
    node["state"].update(rank=8, draws=2, scale=0.5)
    tif = difnb.load(write_format_1(tmp_path, node, "Cascade"), model)
    assert tif.rank == 1
    assert tif.draws == 4
    assert tif.scale == 0.5  # an inference setting
    assert tif.partial_fit(garments[0][-3:], ["hat"] * 3).classes_.tolist() == ["../up", "=1+1", "hat"]


def test_format_1_cascade_templates_changed_after_fit_are_restored(model, clip, tmp_path):
    node = read_format_1_node("Cascade")
    node["state"]["judge"]["state"].update(rank=8, weights="uniform")
    cascade = difnb.load(write_format_1(tmp_path, node, "Cascade"), model, clip)
    assert cascade.judge.get_params() == cascade.judge_.get_params()


def test_format_1_encoder_changed_after_fit_is_not_opened(clip, tmp_path):
    node = read_format_1_node("TipAdapter")
    node["state"]["encoder"]["model"].update(source=str(tmp_path / "absent"), fingerprint="0")
    classifier = difnb.load(write_format_1(tmp_path, node, "TipAdapter"), clip)
    assert classifier.encoder == classifier.encoder_
