"""The experiment and benchmark notebooks, at a minimal size."""

import gzip

import numpy as np
import pandas as pd
import pytest

import difnb
from difnb.data import synthetic
from difnb.experiments.error_records import ErrorRecord
from difnb.experiments.smoke_models import build_smoke_model
from difnb.paths import ASSETS


@pytest.mark.parametrize(
    "sections", ["prompts-10", pytest.param("prompts-100, tree-100, learned-100, tif-10, memory", marks=pytest.mark.slow)]
)
def test_benchmark_default_takes_fewer_forward_passes_than_published_schedule(run_notebook, tmp_path, sections):
    rows = run_notebook("benchmark", only=sections, ways=2, n_test=1, n_peer=1, n_slow=0, n_distill=20, drops="", folds=0)
    calls = rows.pivot_table("calls_per_image", "table", "evaluator").dropna(subset="Staged")
    assert set(calls.Staged) == {2 * 500}
    assert (calls.default < 500).all()
    assert {pd.read_csv(path).calls.item() for path in tmp_path.glob("results/reference-*.csv")} == {2 * 500}


def test_call_benchmark_measures_selected_sections(run_notebook):
    rows = run_notebook("call_benchmark", only="prompts, layout, adapters", classes=2, steps=2)
    assert set(rows.table) == {"prompts", "adapters"}
    assert set(rows.model) == {"mini-sd"}


@pytest.mark.slow
def test_tif_experiments_pair_each_variant_with_first_row(run_notebook):
    rows = run_notebook("tif_experiments", size=0.05)
    for table in ("shift", "fitting"):
        table_rows = rows[rows.table == table]
        np.testing.assert_allclose(table_rows.loss[1:], table_rows.value.iloc[0] - table_rows.value[1:], atol=1e-3)
    assert rows.query("table == 'weights' and variant == 'exact'").value.mean() > 100 / 3


@pytest.mark.slow
def test_hierarchy_experiments_report_paired_loss_and_time_ratio(run_notebook):
    written, learned, default, all_classes = run_notebook("hierarchy_experiments", ways=2, shots=1, n_test=2).itertuples()
    assert learned.loss == written.value - learned.value
    assert all_classes.time_ratio == pytest.approx(all_classes.fit_seconds / default.fit_seconds, rel=1e-3)


def test_trained_model_loads(run_notebook, tmp_path):
    images, class_indices = synthetic.load_fashion_mnist("train")
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + class_indices.tobytes()))
    run_notebook("train", root=".", clip_steps=2, vae_steps=2, unet_steps=2)
    assert difnb.load_model(tmp_path / "out" / "mini-sd").image_size == 32


def test_data_benchmark_reports_size_ratio(run_notebook, capsys):
    run_notebook("data_benchmark", small=100, large=1000, repeats=1)
    assert "10× the images" in capsys.readouterr().out


def test_framing_has_no_effect_on_square_images(run_notebook):
    rows = run_notebook("framing_experiment", dataset="fashion-mnist", ways=3, shots=4, clip="mini-clip", dino="")
    assert rows.query("framing == 'pad'").loss.tolist() == [0, 0]
    assert rows.query("method == 'Zero-shot'").value.min() > 60


def test_imbalance_experiment_reports_mean_of_both_recalls(run_notebook):
    rows = run_notebook("imbalance_experiment", only="LinearProbe", seeds=1, n_test=10)
    np.testing.assert_allclose(rows.value, (rows.rare_recall + rows.common_recall) / 2)
    np.testing.assert_allclose(rows.accuracy_change[1::2], rows.value.diff()[1::2])


@pytest.mark.filterwarnings("ignore:Incomplete copy")
def test_weighting_experiment_rows_match_recorded_errors(run_notebook, tmp_path):
    digits = difnb.load_data("digits").only(["zero", "one"])
    directory = tmp_path / "data" / "cifar100"
    directory.mkdir(parents=True)
    for split_name in ("train", "test"):
        split = digits[split_name].subset(slice(20))
        labels = list(map(digits.classes.index, split.labels))
        np.savez(directory / f"{split_name}.npz", images=split.images, labels=labels, class_names=["bus", "tank"])
    model = str(build_smoke_model(ASSETS / "mini-sd", tmp_path / "smoke-sd"))
    rows = run_notebook("weighting_experiment", root="data", recipe="difnb", model=model, n_test=4, shots=1, tuning_shots=1)
    record = ErrorRecord.load(next((tmp_path / "out").glob("errors-*.npz")))
    assert record.errors.shape == (4 + 2, 2, 40)
    is_correct = record.classes[record.errors.mean(2).argmin(1)] == record.labels
    value = rows.query("split == 'test' and weights == 'uniform'").value.item()
    assert value == pytest.approx(100 * is_correct[record.splits == "test"].mean(), abs=0.01)
