"""The shell commands in the README and the docs. Each runs at a reduced size, or is marked as needing a download or a GPU."""

import ast
import json
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

import difnb
from difnb.cli import main
from difnb.data.images import convert_to_pil
from difnb.splits import few_shot

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "difnb/assets/README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_PATTERN = re.compile(
    r"(?:^ *|`)(?:OMP_NUM_THREADS=1 )?(papermill nbs/\w[^`\n#]*|[\w/]+\.ipynb -p [^`\n#]*"
    r"|difnb \w+ [^`\n#]*--output[^`\n#]*|make [a-z-]+)"
)
MARKER_PATTERN = re.compile(r"\bDATA\b|needs? (a GPU|a download)")  # docs/running.md defines DATA as downloaded data sets
PLACEHOLDERS = {
    "DIR": "train",
    "TRAIN": "train",
    "IMAGES": "train",
    "LABELLED": "test",
    "MODEL": "mini-sd",
    "SECTION": "prompts-10",
}
REDUCED_PARAMETERS = {
    "benchmark": {"ways": 2, "n_test": 1, "n_slow": 0},
    "call_benchmark": {"only": "prompts", "classes": 2, "steps": 2},
    "classify": {"encoder": "mini-clip", "model": "none"},
    "data_benchmark": {"small": 100, "large": 1000, "repeats": 1},
    "hierarchy_experiments": {"ways": 2, "shots": 1, "n_test": 2},
    "imbalance_experiment": {"only": "LinearProbe", "seeds": 1, "n_test": 4},
    "tables": {"n_test": 2, "ways": 2, "shots": 1, "dino": "mini-clip", "cache": "cache"},
    "tree_benchmark": {"small": 50, "large": 100, "repeats": 1},
}


def find_commands():
    """Whether each distinct command is marked on every line that has it."""
    is_marked = {}
    for line in (line for page in PAGES for line in page.read_text("utf-8").splitlines()):
        for match in COMMAND_PATTERN.findall(line):
            command = re.sub(r"^(?=\S+\.ipynb)", "papermill nbs/", match.strip())
            is_marked[command] = is_marked.get(command, True) and bool(MARKER_PATTERN.search(line))
    return is_marked


COMMANDS = find_commands()
NOTEBOOK_COMMANDS = [command for command in COMMANDS if command.startswith("papermill")]


def split_command(command):
    return [PLACEHOLDERS.get(word, word) for word in shlex.split(command)]


def parse_notebook_command(command):
    """The notebook's name, and its parameters, each converted to the type of its default."""
    _, path, *arguments = split_command(command)
    cells = json.loads((ROOT / path).read_bytes())["cells"]
    (source,) = ["".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    defaults = {node.targets[0].id: ast.literal_eval(node.value) for node in ast.parse(source).body}
    assert set(arguments[::3]) <= {"-p"}
    pairs = zip(arguments[1::3], arguments[2::3], strict=True)
    return Path(path).stem, {name: text if isinstance(defaults[name], str) else ast.literal_eval(text) for name, text in pairs}


@pytest.fixture
def image_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = difnb.load_data("fashion-mnist").only(["Bag", "Coat"])
    for split in ("train", "test"):
        sample = few_shot(data[split], 4)
        for index, (image, label) in enumerate(zip(sample.images, sample.labels, strict=True)):
            Path(split, label).mkdir(parents=True, exist_ok=True)
            convert_to_pil(image).save(Path(split, label, f"{index}.png"))


def test_commands_of_each_kind_are_found():
    assert {"make test", "papermill nbs/tables.ipynb -p seed 2", "difnb fit TRAIN --output dogs"} <= COMMANDS.keys()


@pytest.mark.parametrize("command", NOTEBOOK_COMMANDS)
def test_notebook_command_is_valid_and_is_run_or_marked(command):
    name, _ = parse_notebook_command(command)
    assert COMMANDS[command] or name in REDUCED_PARAMETERS


@pytest.mark.slow
@pytest.mark.usefixtures("image_directories")
@pytest.mark.parametrize("command", [command for command in NOTEBOOK_COMMANDS if not COMMANDS[command]])
def test_notebook_command_runs(command, run_notebook, capsys):
    name, parameters = parse_notebook_command(command)
    if parameters.get("profile") == "full":
        parameters.setdefault("only", "zero-shot")
    run_notebook(name, **parameters | REDUCED_PARAMETERS[name])
    prints_ratios = re.search(r"×|\bratio\b", capsys.readouterr().out)  # two benchmarks write no file
    assert any(Path("out").glob("*.csv")) or prints_ratios


@pytest.mark.usefixtures("image_directories")
def test_difnb_commands_run():
    commands = [split_command(command)[1:] for command in COMMANDS if command.startswith("difnb")]
    for arguments in sorted(commands, key=lambda arguments: (arguments[0] != "fit", "--classes" in arguments)):
        if arguments[0] == "fit":
            arguments += ["--encoder", "mini-clip", "--model", "none"]
        if "--classes" in arguments:  # keeps the classifier that the later commands read
            arguments += ["--classes", "Bag,Coat", "--output", "names"]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert len(pd.read_csv("labels.csv")) == 8
    assert any(Path("dogs-test").iterdir())


@pytest.mark.parametrize("command", [command for command in COMMANDS if command.startswith("make")])
def test_make_target_exists(command):
    assert subprocess.run([*shlex.split(command), "--dry-run"], cwd=ROOT, capture_output=True).returncode == 0
