"""The profiles that need a GPU, on narrow random networks with the real tokenizers."""

import os
from functools import cache
from pathlib import Path

import pytest
import torch

import difnb
from difnb.classifiers.support_set import encode_support_set
from difnb.data.images import compute_pixel_key
from difnb.data.manifests import read_manifest
from difnb.experiments.pipeline import measure_results
from difnb.experiments.profiles import list_experiments, select_artifacts
from difnb.experiments.runner import Runner
from difnb.experiments.smoke_models import build_smoke_model
from difnb.experiments.smoke_tests import RANDOM_MODEL_NOTE
from difnb.models.base import EncodedImage
from difnb.paths import ASSETS
from difnb.splits import few_shot

pytestmark = pytest.mark.filterwarnings("ignore:Incomplete copy")


def write_pets_subset(directory, class_names, write_image):
    (directory / "annotations").mkdir(parents=True)
    for split_index, split_name in enumerate(["trainval", "test"]):
        lines = []
        for class_id, name in enumerate(class_names, 1):
            stem = f"{name.replace(' ', '_')}_{class_id + 2 * split_index}"
            write_image(directory / f"images/{stem}.jpg")
            lines.append(f"{stem} {class_id} 1 1\n")
        (directory / f"annotations/{split_name}.txt").write_text("".join(lines))


def test_smoke_test_keeps_class_names_and_truncates_evaluator(tmp_path, write_image):
    manifest = read_manifest("pets")
    write_pets_subset(tmp_path / "pets", manifest.classes[:2], write_image)
    model = build_smoke_model(ASSETS / "mini-sd", tmp_path / "smoke-sd")
    experiment = list_experiments(select_artifacts("tables", "paper", "hp-table-1", model=model, datasets="pets"), 1)[0]
    runner = Runner(tmp_path, cache=tmp_path / "cache")
    classifier = runner.build_classifier(experiment)
    assert list(classifier.classes) == manifest.classes[:2]
    assert classifier.template == manifest.templates["class"]
    assert classifier.evaluator == difnb.Staged([5, 1], [1, 2], loss="l1")
    assert runner.describe_experiment(experiment)["note"] == RANDOM_MODEL_NOTE


def test_smoke_model_does_not_overwrite_directory(tmp_path):
    with pytest.raises(FileExistsError):
        build_smoke_model(ASSETS / "mini-sd", tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("DIFNB_DATA_ROOT"), reason="DIFNB_DATA_ROOT is unset")
@pytest.mark.parametrize("profile, datasets", [("verify", ["pets"]), ("paper", ["pets", "cub", "cars"])])
def test_profile_runs_on_every_class_of_real_data(reference_data, tmp_path, profile, datasets):
    configs = reference_data / "model-configs"
    clip = build_smoke_model(configs / "clip-vit-base-patch16", tmp_path / "smoke-clip")
    model = build_smoke_model(configs / "stable-diffusion-v1-5", tmp_path / "smoke-sd")
    overrides = {"model": model, "clip": clip, "dino": clip, "n_test": 2, "shots": 1, "ways": 1000}
    runner = Runner(Path(os.environ["DIFNB_DATA_ROOT"]), cache=tmp_path / "cache")
    experiments = []
    for kind in ["tables", "figures"] if profile == "paper" else ["tables"]:
        experiments += list_experiments(select_artifacts(kind, profile, **overrides), 1)
    experiments = runner.select_available_experiments(
        [experiment for experiment in experiments if experiment.paper_dataset in datasets]
    )
    rows = measure_results(experiments, runner, tmp_path).query("source == 'measured'")
    print(rows[["table", "dataset", "method", "variant", "classes", "calls_per_image", "fit_seconds"]].to_string())
    expected_keys = {
        (experiment.table, experiment.paper_dataset, experiment.method_spec.method, experiment.method_spec.variant)
        for experiment in experiments
    }
    assert set(zip(rows.table, rows.dataset, rows.method, rows.variant, strict=True)) == expected_keys
    assert rows.note.str.contains(RANDOM_MODEL_NOTE).all()
    assert set(zip(rows.dataset, rows.classes, strict=True)) == {(name, len(read_manifest(name).classes)) for name in datasets}


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("DIFNB_DATA_ROOT"), reason="DIFNB_DATA_ROOT is unset")
@pytest.mark.parametrize("dataset", ["pets", "cub", "cars"])
def test_support_sets_of_50_seeds_pass_fit_validation(clip, dataset):
    train = difnb.load_data(dataset, root=Path(os.environ["DIFNB_DATA_ROOT"], dataset)).train
    model = clip.with_framing("crop")
    latent = torch.zeros(model.latent_shape)

    @cache
    def encode_file(path):
        return EncodedImage(latent, compute_pixel_key(model.prepare_image(path)))

    for seed in range(50):
        support = few_shot(train, 16, seed)  # every smaller support set of this seed is a subset
        support_set = encode_support_set(model, list(map(encode_file, support.images)), support.labels, train.classes)
        assert support_set.class_indices.bincount().tolist() == [16] * len(train.classes)
