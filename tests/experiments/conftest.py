import gc
import json
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from difnb.theory import WEIGHTINGS
from difnb.utils.registry import TYPES

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "nbs"


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    """Runs a notebook in this process, because a new kernel spends most of its time on imports. Returns its results.csv."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    gc.freeze()  # the runner collects garbage after each model, which would scan all objects of the test session

    def execute_notebook(name, **parameters):
        if name not in ("data_benchmark", "tree_benchmark"):  # these write no file
            parameters.setdefault("out", "out")
        sources = []
        for cell in json.loads((NOTEBOOK_DIRECTORY / f"{name}.ipynb").read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                sources.append("".join(cell["source"]))
            if "parameters" in cell["metadata"].get("tags", []):
                sources += [f"del {key}; {key} = {value!r}" for key, value in parameters.items()]  # an unknown key raises
        Path("notebook.py").write_text("\n".join(sources), "utf-8")
        runpy.run_path("notebook.py", run_name="__main__")
        results_path = Path(parameters.get("out", ""), "results.csv")
        return pd.read_csv(results_path) if results_path.exists() else None

    yield execute_notebook
    gc.unfreeze()
    plt.close("all")


@pytest.fixture
def isolated_registries(monkeypatch):
    """Discards the types and weightings that a test registers."""
    for registry in (TYPES, WEIGHTINGS):
        monkeypatch.setattr(registry, "_registered", {})
