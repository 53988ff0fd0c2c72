"""`difnb fit`, `difnb predict` and `difnb evaluate`."""

import shutil

import pandas as pd
import pytest
from click.testing import CliRunner
from filelock import FileLock

import difnb
from difnb.cli import main, parse_classes
from difnb.data.images import convert_to_pil
from difnb.paths import ASSETS
from difnb.selection import predictions


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, three_class_data):
    directory = tmp_path_factory.mktemp("dataset")
    for index, (image, label) in enumerate(zip(three_class_data.images, three_class_data.labels, strict=True)):
        (directory / label).mkdir(exist_ok=True)
        convert_to_pil(image).save(directory / label / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, dataset_directory):
    output = tmp_path_factory.mktemp("fit")
    result = run_command("fit", dataset_directory, "--output", output, "--encoder", "mini-clip", "--model", "none")
    assert result.exit_code == 0, result.output
    return output / "classifier"


@pytest.fixture
def images(dataset_directory, tmp_path):
    return shutil.copytree(dataset_directory, tmp_path / "images")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "labels.csv"


def test_predict_equals_the_python_api(classifier, images, output):
    assert run_command("predict", classifier, images, "--output", output).exit_code == 0
    rows = pd.read_csv(output)
    loaded_classifier = difnb.load(classifier)
    result = loaded_classifier.classify([images / name for name in rows.image])
    assert rows.label.tolist() == result.labels.tolist()
    assert rows.probability.tolist() == pytest.approx(loaded_classifier.predict_proba(result).max(1), abs=1e-5)
    assert rows.is_unknown.tolist() == result.is_unknown.tolist()


def test_fit_with_only_classes_equals_zero_shot_clip(images, output, tmp_path):
    run_command("fit", "--classes", "Bag, Coat,Sandal", "--output", tmp_path / "names", "--encoder", "mini-clip")
    run_command("predict", tmp_path / "names/classifier", images, "--output", output)
    expected = difnb.ZeroShotCLIP(None, ["Bag", "Coat", "Sandal"]).predict(images)
    assert pd.read_csv(output).label.tolist() == expected.tolist()


def test_quoted_class_name_may_contain_a_comma():
    assert parse_classes('cat, "Paris, Texas",') == ["cat", "Paris, Texas"]


def test_fit_without_train_or_classes_is_a_usage_error(tmp_path):
    assert run_command("fit", "--output", tmp_path).exit_code == 2


def test_unreadable_file_produces_an_error_row_and_is_retried(classifier, images, output):
    (images / "0.png").write_text("not an image")
    assert run_command("predict", classifier, images, "--output", output).exit_code == 3
    rows = pd.read_csv(output).set_index("image")
    assert "not an image" in rows.error["0.png"]
    assert rows.label.count() == 12
    shutil.copy(next((images / "Bag").iterdir()), images / "0.png")
    assert run_command("predict", classifier, images, "--output", output).exit_code == 0
    assert pd.read_csv(output).set_index("image").label["0.png"] == "Bag"


@pytest.mark.parametrize("truncated_bytes", [0, 1, 20])
def test_interrupted_run_resumes(classifier, images, output, tmp_path, monkeypatch, truncated_bytes):
    monkeypatch.setattr(predictions, "BATCH_SIZE", 5)
    predictions.predict_to_csv(classifier, images, tmp_path / "expected.csv")
    iterate_predictions = predictions.iterate_predictions

    def interrupt_second_batch(*arguments):
        yield next(iterate_predictions(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(predictions, "iterate_predictions", interrupt_second_batch)
        assert run_command("predict", classifier, images, "--output", output).exit_code == 1
    output.write_bytes(output.read_bytes()[: -truncated_bytes or None])
    assert predictions.predict_to_csv(classifier, images, output).resumed == (4 if truncated_bytes else 5)
    pd.testing.assert_frame_equal(pd.read_csv(output), pd.read_csv(tmp_path / "expected.csv"))


def test_modified_image_is_reclassified(classifier, images, output):
    predictions.predict_to_csv(classifier, images, output)
    modified_path = next((images / "Coat").iterdir())
    shutil.copyfile(next((images / "Bag").iterdir()), modified_path)
    assert predictions.predict_to_csv(classifier, images, output).resumed == 11
    assert pd.read_csv(output).set_index("image").label[f"Coat/{modified_path.name}"] == "Bag"


def test_predict_does_not_overwrite_another_file(classifier, images, output):
    output.write_text("original")
    assert run_command("predict", classifier, images, "--output", output).exit_code == 1
    assert output.read_text() == "original"


def test_predict_does_not_resume_another_job(classifier, images, output):
    predictions.predict_to_csv(classifier, images, output)
    with pytest.raises(FileExistsError, match="not the output of this classifier"):
        predictions.predict_to_csv(classifier, images / "Bag", output)


def test_predict_rejects_a_locked_output_file(classifier, images, output):
    with FileLock(output.with_name(".labels.csv.difnb-job.lock")), pytest.raises(FileExistsError, match="in use"):
        predictions.predict_to_csv(classifier, images, output)


def test_predict_escapes_formulas_and_supports_other_classifiers(photo_directory, clip, output):
    data = difnb.load_data(photo_directory / "train")
    difnb.GDA(clip).fit(data.images, data.labels).save(photo_directory / "gda")
    for _ in range(2):
        counts = predictions.predict_to_csv(photo_directory / "gda", photo_directory / "new", output)
    rows = pd.read_csv(output)
    assert counts.resumed == 2
    assert rows.label.tolist() == ["<b>é", "'=1+1"]
    assert rows.is_unknown.isna().all()


def test_predict_fails_if_a_member_is_missing(images, output, tmp_path):
    encoder = shutil.copytree(ASSETS / "mini-clip", tmp_path / "encoder")
    difnb.Ensemble(encoder, classes=["Bag", "Coat"]).fit([], []).save(tmp_path / "saved")
    (encoder / "model.safetensors").unlink()
    result = run_command("predict", tmp_path / "saved", images, "--output", output)
    assert result.exit_code == 1
    assert "needs the model" in result.output
    assert not output.exists()


def test_evaluate_reports_the_accuracy_on_known_classes(classifier, images, tmp_path):
    (images / "Sandal").rename(images / "Other")
    next((images / "Bag").iterdir()).rename(images / "Coat/mislabelled.png")
    result = run_command("evaluate", classifier, images, "--output", tmp_path / "evaluation")
    assert pd.read_csv(tmp_path / "evaluation/results.csv").value[0] == pytest.approx(100 * (3 / 3 + 4 / 5) / 2)
    assert "8 of those are support images" in result.output
    assert "excludes 4 images" in result.output


def test_evaluate_rejects_data_without_a_known_class(classifier, photo_directory):
    result = run_command("evaluate", classifier, photo_directory / "train", "--output", photo_directory / "evaluation")
    assert result.exit_code == 1
    assert "None of the labels" in result.output
