"""Project-wide invariants: the export, the package structure, links, and execution of every chapter."""

import ast
import graphlib
import json
import re
import runpy
import shutil
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path
from urllib.parse import unquote

import matplotlib.pyplot as plt
import pytest
from nbdev.config import nbpath2html

from difnb.utils.parameters import read_declared_types

ROOT = Path(__file__).parents[1]
NOTEBOOK_DIRECTORY = ROOT / "nbs"
NOTEBOOKS = sorted(path for path in NOTEBOOK_DIRECTORY.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
# The other notebooks at the top of nbs/ are jobs that take minutes or hours, and have their own tests.
CHAPTERS = [path for path in NOTEBOOKS if path.parent != NOTEBOOK_DIRECTORY or path.stem == "index"]
MAX_TOP_LEVEL_MODULE_COUNT = 10
MAX_FUNCTION_LINE_COUNT = 45

# These documented notebooks keep their paths. Each maps to the module that it exports, or to None.
DOCUMENTED_EXPORTS = {
    "hierarchy/03_descent": None,
    "hierarchy/05_learned_prompts": "hierarchy.node_prompts",
    "theory/00_theory": "theory.__init__",
    "theory/06_claim": None,
    "tif/04_tif": "tif.conditions",
}
# Parameter overrides that reduce a chapter's run time.
CHAPTER_PARAMETERS = {
    "guide/01_from_scratch": {"n_test": 2},
    "guide/02_tif_overview": {"steps": 10, "n_test": 3},
    "guide/03_hierarchy_overview": {"steps": 8, "validation_count": 1},
    "guide/04_extending": {"steps": 2, "n_test": 2, "seed_count": 1},
    "hierarchy/03_descent": {"ways": 12, "n_test": 2},
    "hierarchy/05_learned_prompts": {"ways": 2, "shots": 4, "n_test": 4},
    "theory/06_claim": {"shots": 4, "n_test": 15, "steps": 40},
    "tif/04_tif": {"ways": 2, "shots": 2, "n_test": 6},
}


def get_notebook_id(path):
    return path.relative_to(NOTEBOOK_DIRECTORY).with_suffix("").as_posix()


def read_cell_sources(path, cell_type):
    return ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == cell_type]


def read_module_sources(root):
    return {path.relative_to(root): path.read_text("utf-8") for path in (root / "difnb").rglob("*.py")}


@pytest.fixture(scope="module")
def syntax_trees():
    """The syntax tree of each module, by dotted name. A package's name ends in `.__init__`."""
    sources = read_module_sources(ROOT)
    return {".".join(path.with_suffix("").parts): ast.parse(sources[path]) for path in sources if path.stem != "_modidx"}


def test_package_matches_notebook_export(tmp_path):
    shutil.copytree(NOTEBOOK_DIRECTORY, tmp_path / "nbs")
    (tmp_path / "difnb").mkdir()
    for name in ("pyproject.toml", "difnb/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    expected = read_module_sources(tmp_path)
    actual = read_module_sources(ROOT)
    stale_paths = sorted(str(path) for path in expected.keys() | actual.keys() if expected.get(path) != actual.get(path))
    assert stale_paths == [], "Run `make export`."


def test_top_level_module_count_is_limited():
    names = sorted(path.name for path in (ROOT / "difnb").glob("*.py"))
    assert len(names) <= MAX_TOP_LEVEL_MODULE_COUNT, names


def list_imported_names(module_name, tree):
    """The absolute name of everything that `tree` imports, including imports inside functions."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent_name = resolve_name("." * node.level + (node.module or ""), module_name.rpartition(".")[0])
            names += [parent_name, *(f"{parent_name}.{alias.name}" for alias in node.names)]
    return names


def test_modules_have_no_import_cycle(syntax_trees):
    graph = {name.removesuffix(".__init__"): list_imported_names(name, tree) for name, tree in syntax_trees.items()}
    assert "difnb.data.images" in graph["difnb.data.dataset"]
    graphlib.TopologicalSorter(graph).prepare()  # Raises CycleError, which lists the modules in the cycle.


def test_function_length_is_limited(syntax_trees):
    long_functions = [
        f"{module_name}.{node.name}: {line_count} lines"
        for module_name, tree in syntax_trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and (line_count := node.end_lineno - node.lineno + 1) > MAX_FUNCTION_LINE_COUNT
    ]
    assert not long_functions, "\n".join(long_functions)


def get_expected_export(notebook_id):
    """The module that mirrors `notebook_id`. api/ holds the top-level modules, and a numeric prefix only orders chapters."""
    if notebook_id.startswith("guide/"):
        return None
    return DOCUMENTED_EXPORTS.get(notebook_id, re.sub(r"/(\d+_)?", ".", notebook_id.removeprefix("api/")))


def read_export_target(path):
    match = re.search(r"^# ?\| default_exp (\S+)", "\n".join(read_cell_sources(path, "code")), re.MULTILINE)
    return match and match[1]


def test_exported_modules_mirror_notebook_paths():
    actual = {get_notebook_id(path): read_export_target(path) for path in NOTEBOOKS if path.parent != NOTEBOOK_DIRECTORY}
    assert actual == {notebook_id: get_expected_export(notebook_id) for notebook_id in actual}


def list_relative_links(path):
    """The file part of each relative Markdown link in the notebook or Markdown file `path`, outside code and formulas."""
    text = "\n".join(read_cell_sources(path, "markdown")) if path.suffix == ".ipynb" else path.read_text("utf-8")
    text = re.sub(r"```.*?```|`[^`\n]*`|\$\$.*?\$\$", "", text, flags=re.DOTALL)
    return [unquote(target) for target in re.findall(r"\]\((?!\w+:)([^)#\s]+)", text)]


def test_relative_links_resolve():
    documents = [*NOTEBOOKS, *ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
    links = [(path, target) for path in documents for target in list_relative_links(path)]
    assert (NOTEBOOK_DIRECTORY / "utils/training.ipynb", "checkpoints.ipynb") in links
    dead_links = [f"{path.relative_to(ROOT)}: {target}" for path, target in links if not (path.parent / target).exists()]
    assert not dead_links, "\n".join(dead_links)


def test_each_notebook_has_its_own_page_on_the_site():
    """nbdev removes the numeric prefix from a page's name."""
    assert len(set(map(nbpath2html, NOTEBOOKS))) == len(NOTEBOOKS)


def build_chapter_script(notebook, parameters):
    """The code cells of `notebook`, with `parameters` assigned after the parameters cell, as papermill does."""
    sources = []
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            sources.append("".join(cell["source"]))
        if "parameters" in cell["metadata"].get("tags", []):
            sources += [f"{name} = {value!r}" for name, value in parameters.items()]
    return "\n".join(sources)


@pytest.mark.parametrize("path", CHAPTERS, ids=get_notebook_id)
def test_chapter_runs_and_its_assertions_hold(path, tmp_path, monkeypatch):
    """Chapters run in this process, because a new kernel spends longer on imports than on most chapters."""
    notebook = json.loads(path.read_bytes())
    declared_names = (read_declared_types(notebook) or {}).keys()
    parameters = {name: value for name, value in {"seed": 1, "out": "out"}.items() if name in declared_names}
    parameters |= CHAPTER_PARAMETERS.get(get_notebook_id(path), {})
    assert parameters.keys() <= declared_names
    (tmp_path / "chapter.py").write_text(build_chapter_script(notebook, parameters), "utf-8")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    try:
        runpy.run_path("chapter.py", run_name="__main__")
    finally:
        plt.close("all")
    if "out" in parameters:
        assert list((tmp_path / "out").glob("[!.]*")) != []


def test_lock_file_contains_only_exact_versions():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    assert any(line.startswith("torch==") for line in lines)
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []


def test_installer_translates_pip_configuration():
    installer = runpy.run_path(str(ROOT / ".ci/install.py"))
    listing = ":env:.find-links='wheels'\nglobal.find-links='overridden'\nglobal.cert='ca.pem'\ninstall.extra-index-url='a\\nb'"
    options, variables = installer["translate_settings"](installer["parse_pip_settings"](listing))
    assert options == ["--extra-index-url=a", "--extra-index-url=b", "--find-links=wheels", "--index-strategy=unsafe-best-match"]
    assert variables == {"SSL_CERT_FILE": "ca.pem"}


def test_no_absolute_path_is_stored():
    files = [*NOTEBOOKS, *(ROOT / "difnb" / "assets").rglob("*config.json")]
    assert [path.name for path in files if re.search(r"(?<![\w./+-])/(home|Users|work|root|tmp)/", path.read_text("utf-8"))] == []
