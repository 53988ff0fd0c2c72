"""Tables and figures from result rows, and the merging of runs."""

import json

import numpy as np
import pandas as pd
import pytest

from difnb.experiments.charts import write_figure
from difnb.experiments.image_figures import IMAGE_FIGURES, describe_attention
from difnb.experiments.pipeline import load_results
from difnb.experiments.published_results import load_published_results
from difnb.experiments.table_layout import build_table_blocks, format_table_notes
from difnb.experiments.tables import render_overview, write_table
from difnb.reporting.results import write_results

ROW = {"table": "tif-table-a2", "dataset": "wardrobe-haze", "paper_dataset": "aircraft", "source": "measured", "seed": 2}
ROW |= {"model": "mini-sd", "method": "TiF", "shots": 1, "metric": "accuracy", "value": 40.0, "ci_low": 30, "ci_high": 50}
ROW |= {"n_test": 20, "classes": 12}


def create_rows(*changes):
    return pd.DataFrame([ROW | change for change in changes])


def write_run(directory, *changes):
    directory.mkdir()
    write_results([ROW | change for change in changes], directory)
    return directory / "results.csv"


def test_rows_of_first_release_are_deduplicated_and_labelled():
    clip_row = {"method": "CLIP", "model": "mini-clip", "shots": 0}
    rows = create_rows(clip_row, clip_row | {"variant": "OpenCLIP"}, {}, {"shots": 16, "value": 61.0})
    measured_block, *published_blocks = build_table_blocks(
        pd.concat([rows, load_published_results(["tif-table-a2"])]), "tif-table-a2"
    )
    assert measured_block.title == "Measured: wardrobe-haze (12 classes, n=20)"
    assert list(measured_block.table) == ["method", "model", "0-shot", "1-shot", "16-shot", "average"]
    assert measured_block.table.values.tolist() == [
        ["Zero-shot", "mini-clip", "40.0 (30–50)", "", "", ""],
        ["TiF (difnb's recipe)", "mini-sd", "", "40.0 (30–50)", "61.0 (30–50)", "50.5"],
    ]
    assert [block.title.rpartition(": ")[2] for block in published_blocks] == ["aircraft", "isic"]
    assert not any(block.is_measured for block in published_blocks)


@pytest.mark.parametrize(
    "name, expected", [("hp-table-2", ["50.18", "59.44", "64.91", "72.20"]), ("hp-table-3", ["32.05", "47.21"])]
)
def test_averages_of_published_values_equal_paper(name, expected):
    (block,) = build_table_blocks(load_published_results([name]), name)
    assert block.table.average.tolist() == expected


@pytest.mark.parametrize(
    "call_count, seconds, expected", [(1, 0.25, "1 call, 0.25 s"), (0, 0.25, "0.25 s"), (1200, np.nan, "1,200 calls")]
)
def test_cost_cell_has_the_measured_quantities(call_count, seconds, expected):
    rows = create_rows({"table": "summary", "calls_per_image": call_count, "seconds_per_image": seconds})
    _, cost_block = build_table_blocks(rows, "summary")
    assert cost_block.table.iloc[0, -1] == expected


def test_latex_caption_names_measured_dataset(tmp_path):
    write_table(pd.concat([create_rows({}), load_published_results(["tif-table-a2"])]), "tif-table-a2", tmp_path)
    measured_table, *published_tables = (tmp_path / "tif-table-a2.tex").read_text("utf-8").split(r"\begin{longtable}")[1:]
    assert "Measured: wardrobe-haze (12 classes, n=20)" in measured_table
    assert "aircraft" not in measured_table
    assert [("not measured here" in table) for table in published_tables] == [True, True]


def test_overview_labels_zero_shot_method_without_clip():
    common_columns = {"table": "public-photographs", "dataset": "pets", "paper_dataset": "pets", "model": "siglip"}
    few_shot_rows = [common_columns | {"method": "GDA", "shots": count, "value": 80.0 + count} for count in (1, 4, 16)]
    text = render_overview(create_rows(common_columns | {"method": "CLIP", "shots": 0}, *few_shot_rows), "public-photographs")
    lines = [" ".join(line.split()) for line in text.splitlines()[2:]]
    assert lines == ["| Zero-shot | siglip | 0 | 40.0 |", "| GDA | siglip | 1 / 4 / 16 | 81.0 / 84.0 / 96.0 |"]


def test_shared_adapter_note_is_computed_from_rows():
    common_columns = {"table": "tif-class-agnostic", "dataset": "digits", "paper_dataset": "isic"}
    rows = create_rows(common_columns | {"variant": "one shared adapter", "value": 25.0}, common_columns)
    assert "-15.0 on digits" in format_table_notes(rows, "tif-class-agnostic")


def test_attention_caption_is_computed_from_maps():
    centre_map = np.pad(np.ones((16, 16)), 8)
    assert "does not show that: 2 of 2" in describe_attention([1 - centre_map] * 2)
    assert "Here: 0 of 2" in describe_attention([centre_map] * 2)


def test_density_figure_renders_its_axis_labels_as_math(tmp_path):
    figure = write_figure(
        "tif-figure-a1", create_rows({}), tmp_path, lambda figure: IMAGE_FIGURES["tif-figure-a1"](figure, [], None)
    )
    assert [ax.xaxis.label.get_parse_math() for ax in figure.axes] == [True] * 3


def test_figure_has_curve_per_recipe_and_names_measured_dataset(tmp_path):
    common_columns = {"table": "hp-figure-3", "method": "Hierarchy + prompts"}
    rows = create_rows(
        common_columns | {"variant": "paper's recipe"}, common_columns | {"variant": "difnb's recipe", "value": 70.0}
    )
    (ax,) = write_figure("hp-figure-3", rows, tmp_path).axes
    assert [list(line.get_ydata()) for line in ax.lines] == [[40], [70]]
    assert ax.get_title() == "mini-sd\nwardrobe-haze (12 classes, n=20)"


def test_merge_averages_seeds_and_deduplicates_rows(tmp_path):
    files = [write_run(tmp_path / "a", {}), write_run(tmp_path / "b", {}, {"seed": 3, "value": 50.0})]
    (block,) = build_table_blocks(load_results(files, tmp_path), "tif-table-a2")
    assert block.table["1-shot"].tolist() == ["45.0 ± 7.1"]


@pytest.mark.parametrize("change", [{"classes": 10}, {"n_test": 4}, {"dataset": "aircraft"}, {"note": "a smoke test"}])
def test_merge_rejects_different_conditions(tmp_path, change):
    files = [write_run(tmp_path / "a", {}), write_run(tmp_path / "b", change | {"seed": 3})]
    with pytest.raises(ValueError, match=f"only in the seed, but {next(iter(change))}"):
        load_results(files, tmp_path)


def test_merge_rejects_two_values_for_one_seed(tmp_path):
    with pytest.raises(ValueError, match="the value for one seed"):
        load_results([write_run(tmp_path / "a", {}), write_run(tmp_path / "b", {"value": 45.0})], tmp_path)


def test_merge_accepts_seeds_that_used_all_available_test_images(tmp_path):
    files = [write_run(tmp_path / "a", {}), write_run(tmp_path / "b", {"seed": 3, "n_test": 24})]
    for file in files:
        file.with_name("run.json").write_text(json.dumps({"settings": {"tif-table-a2": {"n_test": "300"}}}))
    (block,) = build_table_blocks(load_results(files, tmp_path), "tif-table-a2")
    assert "n=20–24, 2 seeds" in block.title


def test_merge_reads_published_flag_of_first_release(tmp_path):
    files = [write_run(tmp_path / "a", {}), write_run(tmp_path / "b", {"seed": 3})]
    for file, flag in zip(files, ["no", False], strict=True):
        file.with_name("run.json").write_text(json.dumps({"settings": {"tif-table-a2": {"published": flag}}}))
    assert load_results(files, tmp_path).seed.tolist() == [2, 3]


def test_merge_does_not_overwrite_its_input(tmp_path):
    file = write_run(tmp_path / "a", {})
    with pytest.raises(FileExistsError, match="rows reads"):
        load_results(file, file.parent)
