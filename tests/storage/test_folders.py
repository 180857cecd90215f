import json

import pytest
import torch
from safetensors.torch import save_file

from shardwise.errors import ModelError
from shardwise.storage import WeightFiles, read_json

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
