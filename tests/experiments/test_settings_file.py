"""Invalid and equivalent forms of settings.ini."""

import pytest

from difnb.experiments.profiles import select_artifacts
from difnb.experiments.settings_file import read_profiles
from difnb.paths import PROJECT

SETTINGS_TEXT = (PROJECT / "settings.ini").read_text("utf-8")


def read_edited_settings(directory, old, new):
    assert old in SETTINGS_TEXT
    (directory / "settings.ini").write_text(SETTINGS_TEXT.replace(old, new, 1), "utf-8")
    return read_profiles(directory / "settings.ini")


@pytest.mark.parametrize(
    "old, new, expected",
    [
        ("datasets = aircraft", "datasets = aircarft", "aircarft"),
        ("datasets = aircraft", "datasets = aircraft, duke", "'duke'"),
        ("datasets = aircraft", "datasets =", "datasets has ''"),
        ("datasets = aircraft", "dataset = aircraft", "a key must be one of exhibits, .* got 'dataset'"),
        ("zero-shot, tif-table-1", "zero-shot, tif-table1", "tif-table1"),
        ("zero-shot, tif-table-1", "zero-shot tif-table-1", "zero-shot tif-table-1"),
        ("[quick: zero-shot]", "[Quick: zero-shot]", "Quick"),
        ("[quick: zero-shot]", "[quick: zeroshot]", "zeroshot"),
        ("[quick: zero-shot]", "[quick zero-shot]", "quick zero-shot"),
        ("[quick: zero-shot]", "[quick-zero-shot]", "quick-zero-shot"),
        ("[full: hp-*]", "[full: hq-*]", "hq-"),
        ("duke 10", "duck 10", "duck"),
        ("ways = 4", "ways = 4, 6", "one number"),
        ("n_test = 1000", "n_test = 1,000", "n_test must be an integer >= 1, got '1,000'"),
        ("ways = 4", "ways = 1", "ways must be an integer >= 2"),
        ("shots = 4", "shots = 4, many", "shots must be an integer >= 1, got 'many'"),
        ("published = yes", "published = yse", "published must be yes or no, got 'yse'"),
        ("recipes = difnb", "recipes = ours", "ours"),
        ("\nclip = mini-clip", "\n  clip = mini-clip", "one line"),
    ],
)
def test_typo_in_file_is_rejected(tmp_path, old, new, expected):
    with pytest.raises(ValueError, match=rf"(?s)settings\.ini.*{expected}"):
        read_edited_settings(tmp_path, old, new)


@pytest.mark.parametrize(
    "old, new",
    [
        ("datasets = aircraft", "datasets = aircraft  # only this one"),
        ("model = mini-sd", "Model: mini-sd ; bundled"),
        ("[DEFAULT]", "\ufeff[DEFAULT]"),
        ("version = 0.1.0", "n_test = 7"),  # every profile overrides it
    ],
)
def test_equivalent_forms_give_equal_profiles(tmp_path, old, new):
    assert read_edited_settings(tmp_path, old, new) == read_profiles(PROJECT / "settings.ini")


def test_typo_in_parameter_is_rejected():
    with pytest.raises(ValueError, match="aircarft"):
        select_artifacts("tables", "quick", ways="aircarft 3")
