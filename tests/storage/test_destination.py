"""Who may replace the model in a folder, and what a kill at any point leaves."""

import itertools
import json
import os
import shutil

import pytest

from shardwise.errors import ConfigError
from shardwise.storage.destination import RECORD, Destination
from shardwise.storage.publishing import staged

SHARDED = ("config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
SHARDED += ("model.safetensors.index.json",)
SINGLE = ("config.json", "model.safetensors", "templates/tools.jinja")


def write(folder, text, names=SINGLE, stale=(), **options):
    with Destination(folder, **options).replacing(stale) as staging:
        for name in names:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def test_an_owner_replaces_its_own_model_and_keeps_the_users_files(tmp_path):
    write(tmp_path, "first", SHARDED, owner="a")
    for name in "notes.txt", "config.json":
        (tmp_path / name).write_text("the user's")
    write(tmp_path, "second", owner="a")
    assert contents(tmp_path) == dict.fromkeys(SINGLE, "second") | {"notes.txt": "the user's"}


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("a", None), (None, "a"), (None, None)])
def test_another_model_is_replaced_only_on_request(tmp_path, first, second):
    write(tmp_path, "first", owner=first)
    (tmp_path / "tokenizer.json").write_text("first")
    before = contents(tmp_path)
    with pytest.raises(ConfigError, match=r"this run did not write.*overwrite=True"):
        write(tmp_path, "second", SHARDED, owner=second)
    assert contents(tmp_path) == before
    write(tmp_path, "second", SHARDED, ["tokenizer.json", "templates/*"], owner=second, overwrite=True)
    assert contents(tmp_path) == dict.fromkeys(SHARDED, "second")


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors", "quantized_config.json"])
def test_a_model_that_was_put_there_since_is_not_the_owners(tmp_path, name):
    write(tmp_path, "first", owner="a")
    (tmp_path / name).write_text("other")
    with pytest.raises(ConfigError, match=name):
        write(tmp_path, "second", owner="a")


def test_a_file_of_the_users_is_not_replaced_by_another(tmp_path):
    (tmp_path / "config.json").write_text("the user's")
    with pytest.raises(ConfigError, match=r"config\.json exists"):
        write(tmp_path, "first", owner="a")
    assert os.listdir(tmp_path) == ["config.json"]
    write(tmp_path, "the user's", owner="a")


@pytest.mark.parametrize("owner", ["a", None])
@pytest.mark.parametrize("names", [SINGLE, SHARDED])
def test_after_a_kill_at_any_point_the_same_call_finishes(tmp_path, monkeypatch, owner, names):
    folder, copies, count = tmp_path / "out", [], itertools.count()
    if owner:
        write(folder, "first", SHARDED, owner=owner)

    def copying(call):
        def before(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(next(count))))
            return call(*args, **kwargs)

        return before

    with monkeypatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(os, name, copying(getattr(os, name)))
        write(folder, "second", names, owner=owner)
    assert len(copies) > len(names)
    for copy in copies:
        if (copy / "model.safetensors.index.json").exists():
            assert len({(copy / name).read_text() for name in SHARDED}) == 1
        write(copy, "second", names, owner=owner)
        assert contents(copy) == dict.fromkeys(names, "second")


def test_a_record_cannot_name_a_file_outside_the_folder(tmp_path):
    write(folder := tmp_path / "out", "first", owner="a")
    (tmp_path / "outside").write_text("mine")
    (folder / "link").symlink_to(tmp_path)
    record = json.loads((folder / RECORD).read_text())
    record["files"] |= {name: [] for name in ("../outside", str(tmp_path / "outside"), "link/outside", "a\0b")}
    (folder / RECORD).write_text(json.dumps(record))
    write(folder, "second", owner="b", overwrite=True)
    assert (tmp_path / "outside").read_text() == "mine"


def test_one_writer_at_a_time(tmp_path):
    with staged(tmp_path), pytest.raises(ConfigError, match="Another command"):
        write(tmp_path, "second")
