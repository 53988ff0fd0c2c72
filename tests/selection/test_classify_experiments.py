"""classify_experiments.ipynb on the bundled models and data."""

from pathlib import Path

import pandas as pd
import papermill
import pytest


@pytest.mark.slow
def test_experiments_run_on_bundled_models(tmp_path):
    parameters = {"only": "photographs, choice, throughput, memory", "encoder": "mini-clip", "ways": 2, "shots": 2, "n_test": 40}
    notebook = Path(__file__).parents[2] / "nbs/classify_experiments.ipynb"
    papermill.execute_notebook(notebook, None, parameters | {"out": "out"}, cwd=tmp_path, progress_bar=False)
    rows = pd.read_csv(tmp_path / "out/results.csv").query("method == 'Ensemble'")
    assert rows.query("table == 'accuracy' and dataset == 'fashion-mnist'").value.min() > 60
    assert rows.query("table == 'memory'").n_test.tolist() == [400, 4000]
