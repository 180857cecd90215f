import json

import datasets
import pytest

from shardwise.data.census import Census
from shardwise.data.corpus import Corpus
from shardwise.errors import DataError
from tests.support.hub import hub  # noqa: F401


def texts(*sources, held_out=False, notes=None):
    corpus = Corpus.find(sources, held_out=held_out, say=(notes if notes is not None else []).append)
    return ["".join(document.fragments).strip() for document in corpus.documents(Census())]


def fill(folder, *names):
    """Each file holds its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if name.endswith(".jsonl") else name)
    return folder


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_several_sources_are_read_in_order(tmp_path):
    fill(tmp_path, "b.jsonl", "a [1].txt", "more/2.txt", "more/1.jsonl", "more/deep/3.txt")
    assert texts("b.jsonl", "a [1].txt", "more/*.*") == ["b.jsonl", "a [1].txt", "more/1.jsonl", "more/2.txt"]
    assert texts("more/**") == texts("more") == ["more/1.jsonl", "more/2.txt", "more/deep/3.txt"]


def test_a_glob_reads_the_folders_that_it_matches_too(tmp_path):
    fill(tmp_path, "g/README.md", "g/a.txt", "g/x/b.jsonl")
    assert texts("g/*") == ["g/a.txt", "g/x/b.jsonl"]


def test_the_outermost_name_tells_a_files_split(tmp_path):
    fill(tmp_path / "d", "train/a.txt", "train/unit_test_writing.txt", "held-out.jsonl")
    assert (texts("d"), texts("d", held_out=True)) == (
        ["train/a.txt", "train/unit_test_writing.txt"],
        ["held-out.jsonl"],
    )


def test_a_folder_leaves_out_what_is_no_data_and_says_so(tmp_path):
    fill(tmp_path / "d", "a.txt", "test_plan.txt", "README.md", ".hidden.txt", ".git/x.txt", "picture.png")
    assert texts("d", notes=(notes := [])) == ["a.txt", "test_plan.txt"]
    assert notes == ["Of d, 1 files of unknown formats are left out, such as picture.png."]


def test_a_folder_with_splits_never_trains_on_its_test_files(tmp_path):
    fill(tmp_path / "d", "train-0.jsonl", "extra.jsonl", "test.jsonl", "dev/0.jsonl")
    assert texts("d", notes=(notes := [])) == ["extra.jsonl", "train-0.jsonl"]
    assert "train is read" in notes[0]
    assert (texts("d", held_out=True), texts("d:test")) == (["dev/0.jsonl"], ["test.jsonl"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("d/*.csv", "no file matches"),
        ("d/absent", "No such file"),
        ("x/y.jsonl", "No such file"),
        ("d:test", "no split"),
    ],
)
def test_a_source_that_is_not_there(tmp_path, name, message):
    fill(tmp_path / "d", "train.txt")
    with pytest.raises(DataError, match=message):
        texts(name)


CARD = """---
configs:
- config_name: small
  default: true
  data_files: [{split: train, path: "small/a*.jsonl"}, {split: test, path: small/b.jsonl}]
- config_name: large
  data_files: [{split: train_sft, path: large/c.jsonl}, {split: test_sft, path: large/d.jsonl}]
---
"""


def test_a_data_set_on_the_hub_by_its_subsets_and_splits(tmp_path, hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    files = fill(
        tmp_path / "files", "small/a1.jsonl", "small/a2.jsonl", "small/b.jsonl", "large/c.jsonl", "large/d.jsonl"
    )
    (files / "README.md").write_text(CARD)
    hub.publish("org/chats", files)
    assert texts("org/chats") == ["small/a1.jsonl", "small/a2.jsonl"]
    assert "small/b.jsonl" not in hub.downloads
    assert texts("org/chats", held_out=True) == texts("org/chats@main:test") == ["small/b.jsonl"]
    assert texts("org/chats:large:test_sft") == ["large/d.jsonl"]
    with pytest.raises(DataError, match="no split 'train', only train_sft, test_sft"):
        texts("org/chats:large:train")
    with pytest.raises(DataError, match="org/absent is no file or folder here"):
        texts("org/absent")
