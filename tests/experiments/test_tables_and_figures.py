"""tables.ipynb and figures.ipynb, at a minimal size."""

import json
import pickle
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat

import difnb
from difnb.data.manifests import read_manifest
from difnb.experiments.error_records import ErrorRecord
from difnb.experiments.image_figures import IMAGE_FIGURES
from difnb.experiments.profiles import list_experiments, select_artifacts
from difnb.experiments.specs import ARTIFACTS, is_figure
from difnb.experiments.tables import render_overview, write_table
from difnb.reporting.results import COLUMNS
from difnb.scoring.sampling import generate_images

pytestmark = pytest.mark.filterwarnings("ignore:Incomplete copy")

PROJECT_DIRECTORY = Path(__file__).parents[2]
BUNDLED_MODELS = {"model": "mini-sd", "clip": "mini-clip", "dino": "mini-clip"}
BIRD_DIRECTORIES = ["001.Black_footed_Albatross", "002.Laysan_Albatross"]
# (image id, class index) by split: two images of each of two classes
SAMPLES = {"train": [(1, 0), (2, 0), (3, 1), (4, 1)], "test": [(5, 0), (6, 0), (7, 1), (8, 1)]}
ALL_SAMPLES = SAMPLES["train"] + SAMPLES["test"]


def get_image_stem(dataset, split, image_id, class_index):
    person_stem = f"{class_index + 1:04}_c1_{image_id}"
    stems = {
        "aircraft": f"images/{image_id}",
        "isic": f"ISIC_2019_Training_Input/{image_id}",
        "cars": f"cars_{split}/{image_id}",
        "pets": f"images/x_{image_id}",
        "cub": f"images/{BIRD_DIRECTORIES[class_index]}/{image_id}",
        "duke": f"query/{person_stem}" if split == "test" else f"bounding_box_test/{person_stem}",
        "veri": f"image_query/{person_stem}" if split == "test" else f"image_test/{person_stem}",
    }
    return stems[dataset.removesuffix("-paintings")]


def build_annotation_files():
    """Return the lines of each text annotation file, by its path under the data root."""
    variants = read_manifest("aircraft").classes
    files = {
        "isic/ISIC_2019_Training_GroundTruth.csv": [
            "image,MEL,NV",
            *(f"{image_id},{1 - class_index},{class_index}" for image_id, class_index in ALL_SAMPLES),
        ],
        "cub/classes.txt": [f"{class_id} {name}" for class_id, name in enumerate(BIRD_DIRECTORIES, 1)],
        "cub/images.txt": [f"{image_id} {BIRD_DIRECTORIES[class_index]}/{image_id}.jpg" for image_id, class_index in ALL_SAMPLES],
        "cub/image_class_labels.txt": [f"{image_id} {class_index + 1}" for image_id, class_index in ALL_SAMPLES],
        "cub/train_test_split.txt": [f"{sample[0]} {int(sample in SAMPLES['train'])}" for sample in ALL_SAMPLES],
    }
    for name, split in [("train", "train"), ("val", "train"), ("test", "test")]:
        files[f"aircraft/images_variant_{name}.txt"] = [
            f"{image_id} {variants[class_index]}" for image_id, class_index in SAMPLES[split]
        ]
    for name, split in [("trainval", "train"), ("test", "test")]:
        files[f"pets/annotations/{name}.txt"] = [
            f"x_{image_id} {class_index + 1} 1 1" for image_id, class_index in SAMPLES[split]
        ]
    return files


def write_cars_annotations(directory):
    (directory / "devkit").mkdir()
    savemat(directory / "devkit/cars_meta.mat", {"class_names": np.array(read_manifest("cars").classes[:2], object)})
    for name, split in [("devkit/cars_train_annos.mat", "train"), ("cars_test_annos_withlabels.mat", "test")]:
        records = [(class_index + 1, f"{image_id}.jpg") for image_id, class_index in SAMPLES[split]]
        savemat(directory / name, {"annotations": np.array(records, [("class", "O"), ("fname", "O")])})


def write_cifar_files(root):
    generator = np.random.default_rng(0)
    (root / "cifar10").mkdir()
    (root / "cifar10/batches.meta").write_bytes(pickle.dumps({b"label_names": [b"cat", b"truck"]}))
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        batch = {b"data": generator.integers(0, 256, (2, 3072), np.uint8), b"labels": [0, 1]}
        (root / "cifar10" / name).write_bytes(pickle.dumps(batch))
    (root / "cifar10-c").mkdir()
    np.save(root / "cifar10-c/labels.npy", np.array([3, 9] * 5, np.uint8))
    for corruption in read_manifest("cifar10-c").layouts[0]["names"]:
        np.save(root / f"cifar10-c/{corruption}.npy", generator.integers(0, 256, (10, 32, 32, 3), np.uint8))


@pytest.fixture
def data_root(tmp_path, write_image):
    """A two-class copy of each of the papers' datasets, in its official layout."""
    root = tmp_path / "data"
    for dataset in ("aircraft", "isic", "duke", "veri", "cars", "cub", "cub-paintings", "pets"):
        for split, samples in SAMPLES.items():
            for sample in samples:
                write_image(root / dataset / f"{get_image_stem(dataset, split, *sample)}.jpg")
    for name, lines in build_annotation_files().items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("\n".join(lines) + "\n")
    write_cars_annotations(root / "cars")
    write_cifar_files(root)
    return str(root)


@pytest.fixture
def short_schedules(monkeypatch):
    """Gives each stage of the published evaluators one additional time-step."""

    def build_short_schedule(keep, samples, **options):
        return difnb.Staged(keep, list(range(1, len(samples) + 1)), **options)

    monkeypatch.setattr(difnb.published, "Staged", build_short_schedule)


def parse_markdown_rows(text):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line.startswith("|")]
    return [row for row in rows if not re.fullmatch(r":?-+:?", row[0])]


def test_tables_are_reproducible_and_aggregate_seeds(run_notebook, tmp_path):
    size = {"only": "zero-shot", "n_test": 3, "ways": 3}
    single_run = run_notebook("tables", seed=2, cache="first-cache", out="first", **size)
    combined_run = run_notebook("tables", seed="3,2", cache="second-cache", **size)
    assert list(single_run)[: len(COLUMNS)] == COLUMNS
    repeated_run = combined_run.query("seed == 2").reset_index(drop=True)
    columns = single_run.columns.drop("seconds_per_image")
    pd.testing.assert_frame_equal(single_run[columns], repeated_run[columns], check_dtype=False)
    assert json.loads((tmp_path / "out/run.json").read_text())["seeds"] == [2, 3]
    values = combined_run.query("method == 'CLIP'").value
    for extension, sign in [("csv", "±"), ("md", "±"), ("tex", r"$\pm$")]:
        assert f"{values.mean():.1f} {sign} {values.std():.1f}" in (tmp_path / f"out/zero-shot.{extension}").read_text("utf-8")


@pytest.fixture
def custom_directory(tmp_path):
    digits = difnb.load_data("digits").train
    for label in ("three", "eight"):
        (tmp_path / "scans" / label).mkdir(parents=True)
        for index in digits.get_indices_by_class()[label][:4]:
            Image.fromarray(np.asarray(digits.images[index])).save(tmp_path / f"scans/{label}/{index}.png")
    return str(tmp_path / "scans")


def test_custom_table_equals_compare_classifiers(run_notebook, custom_directory, clip, tmp_path):
    (tmp_path / "settings.ini").write_text("[quick]\nmodel = mini-sd\nclip = mini-clip\nways = 9\nshots = 16\nrecipes = paper")
    rows = run_notebook("tables", dataset=custom_directory, shots="1,2", seed=2).set_index("method")
    expected = difnb.compare_classifiers({"Linear probe": difnb.LinearProbe(clip)}, custom_directory, [1, 2], 2, cache=False)
    columns = ["dataset", "model", "shots", "n_test", "value"]
    assert rows.loc["Linear probe", columns].values.tolist() == expected.rows[columns].values.tolist()
    text = (tmp_path / "out/custom.md").read_text("utf-8")
    assert "Measured: scans (2 classes, n=4)" in text
    assert "proxy" not in text


def test_custom_table_skips_prompts_for_unconditional_model(run_notebook, custom_directory, ddpm, tmp_path, capsys):
    run_notebook("tables", dataset=custom_directory, model=str(ddpm.path), shots=1, dry_run=True)
    assert "Skipping Diffusion Classifier" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "out/plan.csv").method[:2].tolist() == ["TiF", "Diffusion probe"]


@pytest.mark.usefixtures("short_schedules")
def test_paper_profile_runs_on_bundled_models(run_notebook, data_root, tmp_path):
    tables = "tif-table-1, tif-table-a4, hp-table-1, hp-table-3"
    rows = run_notebook("tables", profile="paper", root=data_root, only=tables, shots=1, n_test=1, **BUNDLED_MODELS)
    published_rows = parse_markdown_rows((tmp_path / "out/hp-table-1.md").read_text("utf-8"))
    assert ["Hierarchy", "SD 1.5", "0", "30.03"] in [row[:4] for row in published_rows]
    rows = rows.query("source == 'measured'")
    assert set(rows.dataset) == {"aircraft", "isic", "duke", "veri", "cars", "cub", "cub-paintings", "pets"}
    assert set(rows.method) == {spec.method for name in tables.split(", ") for spec in ARTIFACTS[name].methods}
    assert rows.note.str.contains("smoke test").all()
    assert set(rows.query("dataset == 'isic'").metric) == {"macro-f1"}
    assert set(rows.query("table == 'tif-table-a4'").seed) == {2}


@pytest.mark.usefixtures("short_schedules")
def test_verify_profile_reports_agreement_and_published_values(run_notebook, data_root, capsys):
    rows = run_notebook("tables", profile="verify", root=data_root, model="mini-sd", n_test=1, shots=1)
    schedule_accuracy, default_accuracy, agreement = rows.query("source == 'measured' and method == 'Diffusion Classifier'").value
    assert agreement == 100 * (schedule_accuracy == default_accuracy)  # with two classes, equal correctness means equal labels
    assert "agree with the published schedule" in capsys.readouterr().out
    assert rows.query("source == 'published'").value.tolist() == [87.30, 86.11, 86.37]


@pytest.mark.usefixtures("short_schedules")
def test_figures_are_rendered_from_measured_rows(run_notebook, data_root, tmp_path, monkeypatch):
    monkeypatch.setattr("difnb.classifiers.diffusion.generate_images", partial(generate_images, steps=2))
    step_figure = ARTIFACTS["hp-figure-5"]
    monkeypatch.setitem(ARTIFACTS, "hp-figure-5", replace(step_figure, methods=step_figure.methods[:2]))
    names = [name for name in filter(is_figure, ARTIFACTS) if name not in ("hp-figure-4", "hp-figure-7")]
    rows = run_notebook("figures", profile="paper", root=data_root, only=",".join(names), shots=1, n_test=2, **BUNDLED_MODELS)
    step_rows = rows.query("table == 'hp-figure-5'")
    np.testing.assert_allclose(step_rows.calls_per_image, 2 * step_rows.steps)
    assert rows.query("table == 'tif-figure-a3'").t.unique().tolist() == list(difnb.Exhaustive(20).get_timesteps(1000))
    for name in names:
        assert np.asarray(Image.open(tmp_path / f"out/{name}.png").convert("L")).std() > 10
        assert (tmp_path / f"out/{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_whole_paper_profile_runs_on_bundled_models(run_notebook, data_root, tmp_path):
    parameters = {"profile": "paper", "root": data_root, "n_test": 1} | BUNDLED_MODELS
    rows = pd.concat([run_notebook(kind, out=f"out-{kind}", **parameters) for kind in ("tables", "figures")])
    written_names = {path.stem for extension in ("tex", "pdf") for path in tmp_path.glob(f"out-*/*.{extension}")}
    assert written_names == {name for name in ARTIFACTS if name.startswith(("tif", "hp"))}
    assert set(rows.corruption.dropna()) == set(read_manifest("cifar10-c").layouts[0]["names"])


def test_dry_run_reports_every_invalid_path_and_trains_nothing(run_notebook, data_root, tmp_path):
    Path(data_root, "isic/ISIC_2019_Training_GroundTruth.csv").unlink()
    Path(data_root, "aircraft/images/8.jpg").write_text("")
    parameters = BUNDLED_MODELS | {"clip": "./absent", "only": "tif-table-1, tif-table-2", "shots": 1, "cache": "cache"}
    with pytest.raises(ValueError, match=r"(?s)\./absent.*8\.jpg.*ISIC_2019_Training_GroundTruth"):
        run_notebook("tables", profile="paper", root=data_root, dry_run=True, **parameters)
    has_estimate = pd.read_csv(tmp_path / "out/plan.csv").query("method == 'TiF'").set_index("dataset").seconds.notna()
    assert has_estimate.to_dict() == {"aircraft": False, "isic": False, "duke": True, "veri": True}
    assert not (tmp_path / "cache").exists()


@pytest.fixture(scope="module")
def stored_rows():
    return pd.concat(map(pd.read_csv, PROJECT_DIRECTORY.glob("results/*/results.csv"))).query("source == 'measured'")


@pytest.mark.parametrize("kind, only, seeds", [("tables", "", "1"), ("tables", "summary", "2, 3"), ("figures", "", "1")])
def test_stored_results_cover_full_profile(stored_rows, kind, only, seeds):
    expected_keys = set()
    for experiment in list_experiments(select_artifacts(kind, "full", only), seeds):
        task, spec = experiment.task, experiment.method_spec
        if experiment.table not in IMAGE_FIGURES:
            expected_keys.add((experiment.table, task.dataset, spec.method, spec.variant, task.shots, experiment.seed))
    stored_keys = stored_rows[["table", "dataset", "method", "variant", "shots", "seed"]].fillna("")
    assert expected_keys - set(stored_keys.itertuples(index=False, name=None)) == set()


@pytest.mark.parametrize("path", sorted(PROJECT_DIRECTORY.glob("results/*/*.md")), ids=lambda path: path.stem)
def test_stored_table_equals_stored_results(path, tmp_path):
    write_table(pd.read_csv(path.with_name("results.csv")), path.stem, tmp_path)
    assert (tmp_path / path.name).read_text("utf-8") == path.read_text("utf-8")


def test_stored_results_have_minimum_test_size(stored_rows):
    minimum_sizes = np.select([stored_rows.table.map(is_figure), stored_rows.table == "public-tif"], [100, 200], 300)
    assert (stored_rows.n_test >= minimum_sizes).all()


def test_stored_record_gives_the_stored_tif_accuracy(stored_rows):
    (path,) = PROJECT_DIRECTORY.glob("results/errors/errors-*.npz")
    record = ErrorRecord.load(path)
    assert record.errors.shape == (200 + 100, 10, 40)
    is_correct = (record.predict_labels("exact") == record.labels)[record.splits == "test"]
    assert 100 * is_correct.mean() == pytest.approx(stored_rows.query("table == 'public-tif' and method == 'TiF'").value.item())


@pytest.mark.parametrize("directory, name", [("public", "public-photographs"), ("public", "public-tif"), ("summary", "summary")])
def test_readme_table_equals_stored_results(directory, name):
    results = pd.read_csv(PROJECT_DIRECTORY / "results" / directory / "results.csv")
    readme_rows = parse_markdown_rows((PROJECT_DIRECTORY / "README.md").read_text("utf-8"))
    assert [row for row in parse_markdown_rows(render_overview(results, name)) if row not in readme_rows] == []
