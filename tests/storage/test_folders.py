import fnmatch
import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from shardwise.errors import ModelError
from shardwise.storage import WeightFiles, read_json, resolve_folder

INDEX = "model.safetensors.index.json"


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_json_reads_the_same_in_any_encoding_and_with_crlf(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n  "é": 1\r\n}\r\n\r\n'.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{\n"a": 1,\n"b"}', "line 3"), (b"", "line 1"), (b"[]", "JSON object"), (b"\x80\x81\x82", "not JSON text")],
)
def test_bad_json_is_named(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(ModelError, match=rf"a\.json.*{message}"):
        read_json(tmp_path / "a.json")


def test_shards_may_be_links_as_in_the_hubs_cache(tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    save_file({"a": torch.ones(2)}, tmp_path / "blob")
    (folder / "one.safetensors").symlink_to("../blob")
    write_index(folder, {"a": "one.safetensors"})
    with WeightFiles(folder) as files:
        assert files.read("a").tolist() == [1, 1]


@pytest.mark.parametrize(
    "file", ["../outside.safetensors", "{root}/outside.safetensors", "..\\outside.safetensors", ""]
)
def test_an_index_cannot_leave_its_folder(tmp_path, file):
    (folder := tmp_path / "model").mkdir()
    save_file({"a": torch.ones(2)}, tmp_path / "outside.safetensors")
    write_index(folder, {"a": file.format(root=tmp_path)})
    with pytest.raises(ModelError, match="not in its folder"):
        WeightFiles(folder)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "two.safetensors"}, r"Cannot open .*two\.safetensors"),
        ({"b": "one.safetensors"}, r"places b in one\.safetensors"),
        (["a"], "weight_map"),
    ],
)
def test_a_wrong_index_is_named(tmp_path, weight_map, message):
    save_file({"a": torch.ones(2)}, tmp_path / "one.safetensors")
    write_index(tmp_path, weight_map)
    with pytest.raises(ModelError, match=message):
        WeightFiles(tmp_path)


def test_local_paths_never_reach_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("asked the hub"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert resolve_folder(tmp_path) == resolve_folder(str(tmp_path)) == tmp_path
    for absent in tmp_path / "absent", "./absent", "a/b/c", "":
        with pytest.raises(ModelError, match="no model folder"):
            resolve_folder(absent)
    with pytest.raises(ModelError, match="is a file"):
        resolve_folder("file")


SMALL = {"config.json", "tokenizer.json"}


@pytest.mark.parametrize(
    ("offered", "weights", "taken"),
    [
        ({"model.safetensors", "pytorch_model.bin"}, True, {"model.safetensors"}),
        ({"model.safetensors", "pytorch_model.bin"}, False, set()),
        ({"pytorch_model.bin"}, True, {"pytorch_model.bin"}),
        ({INDEX, "one.safetensors", "consolidated.safetensors", "pytorch_model.bin"}, True, {INDEX, "one.safetensors"}),
    ],
)
def test_one_weight_format_is_downloaded(tmp_path, monkeypatch, offered, weights, taken):
    downloaded = set()

    def download(name, allow_patterns, ignore_patterns, **_):
        for file in offered | SMALL | {"onnx/config.json", "tf_model.h5"}:
            allowed, ignored = (
                any(fnmatch.fnmatch(file, p) for p in ps or ()) for ps in (allow_patterns, ignore_patterns)
            )
            if allowed and not ignored:
                downloaded.add(file)
                (tmp_path / file).write_text(json.dumps({"weight_map": {"a": "one.safetensors"}}))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert resolve_folder("owner/name", weights) == tmp_path
    assert downloaded == SMALL | taken


def test_the_hubs_failures_become_one_message(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route\nand a long story")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    with pytest.raises(ModelError, match=r"'owner/name' is not a folder.*\(no route\)\. Check"):
        resolve_folder("owner/name")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(tmp_path))
    with pytest.raises(ModelError, match=r"no safetensors or pytorch_model\.bin weights for owner/name"):
        resolve_folder("owner/name")
