"""A job overwrites only its own files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from difnb.utils.outputs import prepare_output_directory, write_output
from difnb.utils.parameters import JOB_VARIABLE


@pytest.mark.parametrize("name", ["results.csv", "Results.CSV", "claim.png"])
def test_existing_user_file_prevents_claim(tmp_path, name):
    (tmp_path / name).write_text("user content")
    with pytest.raises(FileExistsError, match=name):
        prepare_output_directory(tmp_path, "job")
    assert (tmp_path / name).read_text() == "user content"


def test_undeclared_output_does_not_overwrite_user_file(tmp_path):
    (tmp_path / "notes.md").write_text("user content")
    with pytest.raises(FileExistsError, match=r"notes\.md"):
        write_output(prepare_output_directory(tmp_path, "job") / "notes.md", b"generated")
    assert (tmp_path / "notes.md").read_text() == "user content"


def test_same_job_overwrites_its_outputs(tmp_path):
    for content in (b"first", b"second"):
        write_output(prepare_output_directory(tmp_path, "job") / "results.csv", content)
        (tmp_path / "claim.png").write_bytes(content)
    assert (tmp_path / "results.csv").read_bytes() == b"second"


def test_edited_output_is_not_overwritten(tmp_path):
    write_output(prepare_output_directory(tmp_path, "job") / "results.csv", b"generated")
    (tmp_path / "results.csv").write_text("edited")
    with pytest.raises(FileExistsError, match=r"results\.csv"):
        prepare_output_directory(tmp_path, "job")


def test_parameters_are_part_of_job_identity(tmp_path, monkeypatch):
    monkeypatch.setenv(JOB_VARIABLE, "n_test=12")
    write_output(prepare_output_directory(tmp_path, "job") / "results.csv", b"first")
    monkeypatch.setenv(JOB_VARIABLE, "n_test=4")
    with pytest.raises(FileExistsError, match=r"results\.csv"):
        prepare_output_directory(tmp_path, "job")


def test_running_job_reserves_its_directory(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(prepare_output_directory, tmp_path, "first").result()
        with pytest.raises(FileExistsError, match="in use by another job"):
            prepare_output_directory(tmp_path, "second")
    assert prepare_output_directory(tmp_path, "second") == tmp_path


def test_each_job_gets_its_own_default_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = []
    for settings in ("a", "b", "a", "b"):
        directories.append(prepare_output_directory("", "job", settings=settings))
        write_output(directories[-1] / "results.csv", settings.encode())
    assert directories == [Path("runs/job"), Path("runs/job-run2")] * 2
