"""The chapters meet the reading path's requirements, and the index and the site list every notebook."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
SITE = runpy.run_path(str(ROOT / "site" / "build.py"))
CHAPTERS = SITE["read_reading_path"]()
INDEX = Path("nbs", "index.ipynb")
NOTEBOOKS = SITE["find_files"]("nbs/**/*.ipynb")
MIN_WORDS_PER_EXPORTED_LINE = 6
MAX_EXPORTED_CELL_LINES = 40

parametrize_chapters = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: f"{path.parent.name}/{path.stem}")


def read_cells(notebook, cell_type):
    return [cell for cell in json.loads((ROOT / notebook).read_bytes())["cells"] if cell["cell_type"] == cell_type]


def read_markdown(notebook):
    return "\n".join("".join(cell["source"]) for cell in read_cells(notebook, "markdown"))


def read_exported_cells(notebook):
    """The lines of each exported cell, without its directive."""
    sources = ["".join(cell["source"]) for cell in read_cells(notebook, "code")]
    return [source.splitlines()[1:] for source in sources if re.match(r"# ?\| ?export", source)]


def count_prose_words(markdown):
    """The number of words outside formulas, code and link targets."""
    prose = re.sub(r"\$\$.*?\$\$|\$.*?\$|```.*?```|`.*?`|\]\(\S*?\)", " ", markdown, flags=re.DOTALL)
    return sum(any(character.isalpha() for character in token) for token in prose.split())


def list_linked_files(notebook):
    """The resolved targets of the relative links in `notebook`."""
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)\s]*\)", read_markdown(notebook))
    return {(ROOT / notebook.parent / target).resolve() for target in targets}


def test_word_count_excludes_formulas_code_and_link_targets():
    assert count_prose_words("## One $a b$ two `c d` | [three](e.ipynb)\n$$f\ng$$ four") == 4


def test_reading_path_has_twelve_to_fourteen_distinct_chapters():
    assert len(set(CHAPTERS)) == len(CHAPTERS)
    assert 12 <= len(CHAPTERS) <= 14


@parametrize_chapters
def test_chapter_has_six_prose_words_per_exported_line(chapter):
    exported_line_count = sum(bool(line.strip()) for cell in read_exported_cells(chapter) for line in cell)
    assert count_prose_words(read_markdown(chapter)) >= MIN_WORDS_PER_EXPORTED_LINE * exported_line_count


@parametrize_chapters
def test_exported_cells_do_not_exceed_line_limit(chapter):
    assert max(map(len, read_exported_cells(chapter)), default=0) <= MAX_EXPORTED_CELL_LINES


@parametrize_chapters
def test_chapter_stores_figure_or_table(chapter):
    outputs = [output.get("data", {}) for cell in read_cells(chapter, "code") for output in cell["outputs"]]
    assert any("image/png" in output or "<table" in "".join(output.get("text/html", "")) for output in outputs)


def test_index_links_every_notebook():
    linked_files = list_linked_files(INDEX)
    assert [path for path in NOTEBOOKS if path != INDEX and (ROOT / path).resolve() not in linked_files] == []


def test_site_sidebar_lists_every_notebook_once():
    sidebar = yaml.safe_dump(SITE["build_quarto_config"]()["website"]["sidebar"])
    assert sorted(map(Path, re.findall(r"nbs/\S+\.ipynb", sidebar))) == NOTEBOOKS


@pytest.mark.slow
def test_last_chapter_runs_from_installed_wheel(tmp_path):
    package_directory = tmp_path / "site-packages"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", package_directory, ROOT], check=True)
    sources = ["import difnb", "print(difnb.__file__)"]
    for cell in read_cells(package_directory / "difnb" / "project" / CHAPTERS[-1], "code"):
        sources.append("".join(cell["source"]))
        if "parameters" in cell["metadata"].get("tags", []):
            sources.append("n_test = 4\nseed_count = 1\nsteps = 5")
    (tmp_path / "chapter.py").write_text("\n".join(sources), "utf-8")
    environment = os.environ | {"PYTHONPATH": str(package_directory), "MPLBACKEND": "agg"}
    output = subprocess.check_output([sys.executable, "chapter.py"], cwd=tmp_path, env=environment, text=True)
    assert Path(output.splitlines()[0]).is_relative_to(package_directory)
