"""Builds nbdev's site into `_site`, from the notebooks with their stored outputs, the manual and the results.

nbdev reads one directory, so the sources are first copied into one, with the relative paths that they have in the checkout.
"""

import inspect
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
import yaml

import difnb

ROOT = Path(__file__).resolve().parents[1]
PAGES = ["README.md", "CHANGELOG.md", "docs/*.*", "results/*/*.md", "results/*/*.png", "difnb/assets/README.md", "nbs/**/*.ipynb"]
DOWNLOADS = ["LICENSE", "CITATION.cff", "results/**/*.csv", "results/*/*.json", "data_manifests/**/*.*", "difnb/assets/*.LICENSE"]
DOWNLOADS += ["tests/models/outside_family.py"]
STYLESHEETS = ["site/*.css"]
NBDEV_CONFIG = """[project]
name = "difnb"
[tool.nbdev]
lib_path = "difnb"
nbs_path = "pages"
doc_path = "_site"
recursive = true
custom_sidebar = true
"""


def find_files(pattern: str) -> list[Path]:
    """The files that match `pattern`, relative to the repository root, without Jupyter's checkpoints."""
    return sorted(path.relative_to(ROOT) for path in ROOT.glob(pattern) if ".ipynb_checkpoints" not in path.parts)


def read_reading_path() -> list[Path]:
    """The chapters in the numbered list of nbs/index.ipynb, in order and relative to the repository root."""
    cells = nbformat.read(ROOT / "nbs" / "index.ipynb", 4).cells
    markdown = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return [Path("nbs", target) for target in re.findall(r"^\d+\. \[[^\]]+\]\((\S+\.ipynb)\)", markdown, re.MULTILINE)]


def build_quarto_config() -> dict[str, Any]:
    """site/quarto.yml, with each notebook in one section of the sidebar."""
    chapters = read_reading_path()
    notebooks_by_package: dict[str, list[str]] = {}
    for path in find_files("nbs/*/*.ipynb"):
        if path not in chapters:
            notebooks_by_package.setdefault(path.parent.name, []).append(path.as_posix())
    contents_by_section = {
        "Reading path": [path.as_posix() for path in chapters],
        "Jobs": [path.as_posix() for path in find_files("nbs/*.ipynb") if path.stem != "index"],
        "Reference": [{"section": package, "contents": paths} for package, paths in notebooks_by_package.items()],
    }
    config = yaml.safe_load((ROOT / "site" / "quarto.yml").read_text("utf-8"))
    for entry in config["website"]["sidebar"]["contents"]:
        if isinstance(entry, dict) and entry.get("section") in contents_by_section:
            entry["contents"] = contents_by_section[entry["section"]]
    return config


def prepare_notebook(path: Path) -> None:
    """Edit the notebook at `path` so that nbdev shows its exported cells and executes none."""
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"\A# \| export\n", "", cell.source)
    # nbdev takes the title and the summary from the first cell, and discards the remaining text.
    title, summary, *body = notebook.cells[0].source.split("\n\n", 2)
    notebook.cells[:1] = [nbformat.v4.new_markdown_cell(text) for text in [f"{title}\n\n{summary}", *body]]
    notebook.cells.insert(0, nbformat.v4.new_raw_cell("---\nskip_showdoc: true\n---"))
    nbformat.write(notebook, path)


def prepare_markdown(path: Path) -> None:
    """Move the first heading of the Markdown file at `path` into its front matter."""
    heading, _, body = path.read_text("utf-8").partition("\n")
    path.write_text(f'---\ntitle: "{heading.removeprefix("# ")}"\n---\n{body}', "utf-8")


def list_public_methods(cls: type) -> list[str]:
    """The names of the public methods that `cls` defines, excluding those that scikit-learn generates."""
    return [
        name
        for name, member in vars(cls).items()
        if not name.startswith("_") and inspect.isfunction(member) and member.__module__.startswith("difnb")
    ]


def write_api_page(path: Path) -> None:
    """Write a notebook that documents each public function and class, with the methods that the class defines."""
    sources = ["#| hide\nimport difnb\nfrom nbdev.showdoc import show_doc"]
    for name in difnb.__all__:
        value = getattr(difnb, name)
        if callable(value):
            sources.append(f"show_doc(difnb.{name}, title_level=2)")
        if inspect.isclass(value):
            sources += [f"show_doc(difnb.{name}.{method}, title_level=3)" for method in list_public_methods(value)]
    title = "# API\n\n> The public names. Inherited methods are listed under Classifier and DiffusionClassifier."
    cells = [nbformat.v4.new_markdown_cell(title), *map(nbformat.v4.new_code_cell, sources)]
    kernelspec = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}), path)


def copy_sources(pages_directory: Path) -> None:
    """Copy the site's source files to `pages_directory`, and prepare the notebooks and Markdown files."""
    for pattern in PAGES + DOWNLOADS + STYLESHEETS:
        for source in find_files(pattern):
            destination = pages_directory / ("index.md" if source == Path("README.md") else source)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / source, destination)
            if destination.suffix == ".ipynb":
                prepare_notebook(destination)
            elif destination.suffix == ".md":
                prepare_markdown(destination)


def main() -> None:
    if not shutil.which("quarto"):
        sys.exit("quarto was not found on the PATH. Install it from https://quarto.org or from conda-forge.")
    with tempfile.TemporaryDirectory() as build_directory:
        pages_directory = Path(build_directory, "pages")
        copy_sources(pages_directory)
        write_api_page(pages_directory / "api.ipynb")
        (pages_directory / "_quarto.yml").write_text(yaml.safe_dump(build_quarto_config(), sort_keys=False), "utf-8")
        Path(build_directory, "pyproject.toml").write_text(NBDEV_CONFIG)
        Path(build_directory, "difnb").mkdir()
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        subprocess.run([Path(sys.executable).with_name("nbdev-docs")], cwd=build_directory, check=True, env=environment)
        shutil.rmtree(ROOT / "_site", ignore_errors=True)
        shutil.move(Path(build_directory, "_site"), ROOT / "_site")


if __name__ == "__main__":
    main()
