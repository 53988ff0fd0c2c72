"""The papermill launcher: output paths, parameter validation and parameter types."""

import subprocess
import sys
from pathlib import Path

import click
import nbformat
import papermill
import pexpect
import pytest
from papermill.cli import papermill as papermill_command

from difnb import launch
from difnb.utils.parameters import convert_parameter

PAPERMILL = Path(sys.executable).with_name("papermill")
TABLES_NOTEBOOK = Path(__file__).parents[2] / "nbs" / "tables.ipynb"


def run_in_terminal(arguments, working_directory):
    """The output and exit status of papermill in a pseudo-terminal."""
    output, exit_status = pexpect.run(f"{PAPERMILL} {arguments}", cwd=working_directory, withexitstatus=True, timeout=100)
    return output.decode(), exit_status


def write_notebook(directory, tags, parameters="seed = 1", code="print('seed is', seed)"):
    cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": tags}), nbformat.v4.new_code_cell(code)]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), directory / "job.ipynb")
    return directory / "job.ipynb"


def test_output_path_defaults_to_runs_directory_in_terminal(tmp_path):
    notebook = write_notebook(tmp_path, ["parameters", "difnb"])
    original_content = notebook.read_bytes()
    output, exit_status = run_in_terminal("job.ipynb -p seed 2", tmp_path)
    assert exit_status == 0
    assert "seed is 2" in output
    assert notebook.read_bytes() == original_content
    (executed_notebook,) = tmp_path.glob("runs/job-*.ipynb")
    assert nbformat.read(executed_notebook, 4).cells[-1].outputs[0].text == "seed is 2\n"


def test_piped_stdin_does_not_overwrite_notebook(tmp_path):
    notebook = write_notebook(tmp_path, ["parameters", "difnb"])
    original_content = notebook.read_bytes()
    command = [sys.executable, "-m", "papermill", "-p", "seed", "2", notebook]
    process = subprocess.run(command, input=original_content, cwd=tmp_path, capture_output=True)
    assert process.stdout == b"seed is 2\n"
    assert notebook.read_bytes() == original_content


def test_untagged_notebook_gets_stock_papermill(tmp_path):
    notebook = write_notebook(tmp_path, ["parameters"])
    assert "Missing argument 'OUTPUT_PATH'" in run_in_terminal("job.ipynb", tmp_path)[0]
    assert papermill.execute_notebook(notebook, None, {"sede": 2}).cells[-1].outputs[0].text == "seed is 1\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-p sede 2", "Unknown parameter sede. The valid ones are: seed, profile, out"),
        ("-p profile fast", "profile must be one of quick, full"),
        pytest.param("-p seed two", "seed must be an integer >= 0, got 'two'", marks=pytest.mark.slow),
    ],
)
def test_invalid_parameter_aborts_tables_notebook(tmp_path, arguments, message):
    output, exit_status = run_in_terminal(f"{TABLES_NOTEBOOK} {arguments}", tmp_path)
    assert exit_status != 0
    assert message in output
    assert list(tmp_path.rglob("results.csv")) == []


def test_python_api_rejects_unknown_parameter():
    with pytest.raises(click.UsageError, match="Unknown parameter sede"):
        papermill.execute_notebook(TABLES_NOTEBOOK, None, {"sede": 2})


@pytest.mark.parametrize(("value_count", "expected"), [(1, launch.ONE_VALUE_OPTIONS), (2, launch.TWO_VALUE_OPTIONS)])
def test_option_value_counts_match_papermill(value_count, expected):
    options = [option for option in papermill_command.params if isinstance(option, click.Option) and not option.is_flag]
    assert {name for option in options if option.nargs == value_count for name in option.opts} == expected


@pytest.mark.parametrize("output_path", [[], ["copy.ipynb"]])
def test_parameters_are_converted_to_declared_types(tmp_path, output_path):
    defaults = "images = ''\nout = ''\nroot = ''\nmodel = ''\nseed = 1\ncluster = 0\ndry_run = True\nways = 1\nrate = 0.5"
    code = "open('received', 'w').write(repr([images, out, root, model, seed, cluster, dry_run, ways, rate]))"
    notebook = write_notebook(tmp_path, ["parameters", "difnb"], defaults, code)
    options = (
        "-p images 01 -p out 2027_01_08 -pmodel None -p seed 1,2,3 -p cluster head:6379 -p dry_run false -r ways 07 -p rate 2"
    )
    subprocess.run([PAPERMILL, notebook, *output_path, *options.split(), "-y", "root: 1.10"], cwd=tmp_path, check=True)
    assert (tmp_path / "received").read_text() == repr(["01", "2027_01_08", "1.10", "None", "1,2,3", "head:6379", False, 7, 2.0])


@pytest.mark.parametrize(
    ("name", "value", "declared_type"),
    [("ways", "2.5", int), ("ways", "many", int), ("ways", True, int), ("dry_run", "flase", bool), ("size", "nan", int)],
)
def test_unconvertible_value_is_rejected(name, value, declared_type):
    with pytest.raises(ValueError, match=f"{name} must be .*, got '{value}'"):
        convert_parameter(name, value, declared_type)
