"""Source hashes of difnb's modules and of code defined in a notebook."""

import shutil

import pytest

import difnb
from difnb.utils import source_hash
from difnb.utils.checkpoints import CheckpointStore
from difnb.utils.source_hash import hash_imported_modules, hash_source

CELL = '''
import dataclasses, functools, numpy as np, torch
from sklearn.base import BaseEstimator
THRESHOLD = 0.5
WEIGHTS = np.array([1, 2])
calls = []

@functools.cache
def get_offset():
    return 3

class Base(BaseEstimator):
    @property
    def margin(self):
        return 4

@dataclasses.dataclass
class Method(Base):
    size: int = 5
    SCALE = 6
    call_count = 0

    @torch.no_grad()
    def run(self, power=7):
        """Original docstring."""
        calls.append(power)
        Method.call_count += 1
        return np.sin(sum(8 * weight for weight in WEIGHTS)) + THRESHOLD + get_offset()
'''


def define_class(source):
    """Execute `source` as a notebook cell, which has no file."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Method"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.5", "0.6"), ("[1, 2]", "[1, 9]"), ("np.sin", "np.cos"), *((digit, "9") for digit in "34678"), ("= 5", "= 9")],
)
def test_changed_constant_changes_hash(old, new):
    assert hash_source(define_class(CELL.replace(old, new))) != hash_source(define_class(CELL))


def test_docstring_and_line_numbers_do_not_change_hash():
    assert hash_source(define_class("\n\n" + CELL.replace("Original", "Edited"))) == hash_source(define_class(CELL))


def test_call_counters_do_not_change_hash():
    cls = define_class(CELL)
    expected = hash_source(cls)
    cls().run()
    assert hash_source(cls) == expected


def test_checkpoint_key_includes_user_class(tmp_path):
    original = CheckpointStore.from_key(tmp_path, define_class(CELL))
    edited = CheckpointStore.from_key(tmp_path, define_class(CELL.replace("0.5", "0.6")))
    assert original.directory != edited.directory


def test_imports_are_followed_through_sub_packages(tmp_path, monkeypatch):
    sources = {
        "first/entry.py": "from ..second import VALUE\ndef load():\n    from . import lazy",
        "first/lazy.py": "from .entry import load",
        "second/__init__.py": "from .leaf import VALUE",
        "second/leaf.py": "VALUE = 1",
        "second/unused.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.setattr(source_hash, "PACKAGE_DIRECTORY", tmp_path)
    expected = ["difnb.first.entry", "difnb.first.lazy", "difnb.second", "difnb.second.leaf"]
    assert list(hash_imported_modules("difnb.first.entry")) == expected


def test_package_hash_includes_sub_packages(tmp_path, monkeypatch):
    shutil.copytree(source_hash.PACKAGE_DIRECTORY / "utils", tmp_path / "utils")
    monkeypatch.setattr(difnb, "__path__", [str(tmp_path)])
    original_hash = hash_source(difnb)
    (tmp_path / "utils" / "io.py").write_text("VALUE = 1")
    assert hash_source(difnb) != original_hash
