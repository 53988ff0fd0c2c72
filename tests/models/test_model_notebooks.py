"""The notebooks that measure models, at a tiny size."""

import pandas as pd
import papermill
import pytest

from difnb.experiments import call_timing
from difnb.paths import PROJECT


def run_notebook(name, directory, **parameters):
    parameters["out"] = str(directory / "out")
    papermill.execute_notebook(PROJECT / "nbs" / f"{name}.ipynb", directory / "executed.ipynb", parameters, cwd=directory)
    return pd.read_csv(directory / "out" / "results.csv")


@pytest.mark.slow
def test_call_benchmark_measures_fitting_and_float8(tmp_path):
    configs = {
        "unet": {
            "sample_size": 8,
            "block_out_channels": [32] * 4,
            "layers_per_block": 1,
            "cross_attention_dim": 16,
            "norm_num_groups": 8,
        },
        "vae": {"block_out_channels": [32]},
        "text_encoder": {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1},
    }
    source = call_timing.save_random_pipeline(tmp_path / "random", configs)
    settings = {"only": "adapters, fitting, float8", "classes": 2, "steps": 2, "repeats": 1}
    rows = run_notebook("call_benchmark", tmp_path, model=str(source), **settings).set_index(["table", "variant"])
    assert rows.speed_up["fitting", "peft loop"] == 1
    assert rows.gap_error["prompts", "float8"] > 0
    expected_overhead = 100 * (rows.ms_per_call["adapters", "default"] / rows.ms_per_call["prompts", "default"] - 1)
    assert rows.adapter_overhead["adapters", "default"] == pytest.approx(expected_overhead, abs=0.01)


@pytest.mark.slow
def test_families_experiment_trains_both_models_above_chance(tmp_path):
    rows = run_notebook(
        "families_experiment", tmp_path, root="", n_train=1000, dit_steps=100, flow_steps=100, n_test=50, steps=10
    )
    assert set(rows.model) == {"small dit", "small flow"}
    assert rows.value.min() > 30
