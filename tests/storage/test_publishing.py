"""A file or a folder appears whole or not at all."""

import os

import pytest

from shardwise.errors import ConfigError
from shardwise.storage.publishing import publish, publishing, staged


def write(path, text, fails=False):
    with publishing(path) as draft:
        draft.write_text(text)
        if fails:
            raise KeyboardInterrupt


def test_a_failure_leaves_the_earlier_file_and_nothing_else(tmp_path):
    write(tmp_path / "a.bin", "first")
    for path in tmp_path / "a.bin", tmp_path / "new/a.bin":
        with pytest.raises(KeyboardInterrupt):
            write(path, "second", fails=True)
    assert (os.listdir(tmp_path), (tmp_path / "a.bin").read_text()) == (["a.bin"], "first")


def test_two_files_of_one_folder_may_be_written_at_once_but_not_one_twice(tmp_path):
    with publishing(tmp_path / "a.bin") as draft:
        draft.write_text("a")
        write(tmp_path / "b.bin", "b")
        with pytest.raises(ConfigError, match="Another command"):
            write(tmp_path / "a.bin", "other")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.bin": "a", "b.bin": "b"}


def test_what_a_killed_writer_left_is_not_published(tmp_path):
    for name in ".shardwise-in-progress/deep/half.bin", ".export-in-progress/half.bin", "stale.bin", "notes.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with staged(tmp_path) as staging:
        (staging / "a.bin").touch()
        publish(staging, tmp_path, ["stale.bin"])
    assert sorted(os.listdir(tmp_path)) == ["a.bin", "notes.txt"]
