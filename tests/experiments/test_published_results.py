"""The transcribed numbers, against the papers' text."""

import re

import pytest

from difnb.experiments.published_results import load_published_results
from difnb.experiments.result_rows import select_rows
from difnb.experiments.specs import ARTIFACTS

TABLE_NAMES = [*(f"tif-table-a{number}" for number in range(2, 8)), *(f"hp-table-{number}" for number in range(1, 5))]


@pytest.fixture(scope="module")
def paper_texts(reference_data):
    directory = reference_data.parent / "papers"
    if not directory.is_dir():
        pytest.skip("there is no papers directory next to the reference data")
    return {"tif": (directory / "tif-appendix.txt").read_text("utf-8"), "hp": (directory / "hpdc.txt").read_text("utf-8")}


@pytest.mark.parametrize("name", TABLE_NAMES)
def test_table_equals_consecutive_lines_of_paper(name, paper_texts):
    lines = paper_texts[name.partition("-")[0]].splitlines()
    paper_rows = [list(map(float, re.findall(r"\t(\d+\.\d+)(?=\t|$)", line))) for line in lines]
    table_rows = []
    for _, group in select_rows(load_published_results([name]), name).groupby(["method", "variant", "model"], sort=False):
        values = group[["value", "seconds_per_image"]].stack().dropna().tolist()
        if name in ("hp-table-2", "hp-table-3"):  # these end with an average
            values.append(pytest.approx(sum(values) / len(values), abs=0.011))
        table_rows.append(values)
    assert any(paper_rows[start : start + len(table_rows)] == table_rows for start in range(len(paper_rows)))


@pytest.mark.parametrize("shots", [1, 4, 16])
def test_shared_adapter_value_occurs_in_paper(paper_texts, shots):
    value = load_published_results(["tif-class-agnostic"]).set_index("shots").value[shots]
    assert f"{value}% on {shots}-shot" in paper_texts["tif"]


def test_every_published_row_has_a_method_spec():
    for row in load_published_results(ARTIFACTS).itertuples():
        assert any(spec.method == row.method and spec.variant.endswith(row.variant) for spec in ARTIFACTS[row.table].methods)


def test_main_tif_tables_have_no_published_rows():
    assert load_published_results(["tif-table-1", "tif-table-2"]).empty
