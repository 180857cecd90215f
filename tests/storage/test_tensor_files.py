"""The readers and the writer against the `safetensors` package and `torch.save`."""

import errno
import json
import os
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from shardwise.errors import ModelError, UsageError
from shardwise.layout import Box
from shardwise.storage import SafetensorsReader, SafetensorsWriter, TensorSpec, WeightFiles, tensorfile

CUBE = torch.arange(5 * 6 * 7, dtype=torch.float32).view(5, 6, 7)
TENSORS = {
    "odd": torch.tensor([True, False, True]),
    "cube": CUBE,
    "half": CUBE[1].bfloat16(),
    "scalar": torch.tensor(3),
    "nothing": torch.empty(0, 4),
    "wide": CUBE[2].double(),
}
VIEWS = {
    "cube": CUBE,
    "permuted": CUBE.permute(2, 0, 1),
    "inner": CUBE[1:, ::2, 2:],
    "wide": CUBE[0, 0].expand(3, 2, 7),
}


def specs_of(tensors):
    return {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_file({name: tensor.contiguous().clone() for name, tensor in VIEWS.items()}, folder / "a.safetensors")
    torch.save(VIEWS, folder / "archive.bin")
    torch.save(VIEWS, folder / "legacy.bin", _use_new_zipfile_serialization=False)
    return sorted(folder.iterdir())


@settings(deadline=None, max_examples=150, database=None)
@given(data=st.data())
def test_any_box_is_read_into_any_tensor(files, data):
    name = data.draw(st.sampled_from(list(VIEWS)))
    spans = [sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2))) for size in VIEWS[name].shape]
    box = Box(*zip(*spans, strict=True))
    margin, dtype = data.draw(st.integers(0, 1)), data.draw(st.sampled_from([torch.float32, torch.float64]))
    room = torch.full([size + margin for size in box.shape], -1, dtype=dtype)
    expected = room.clone()
    expected[Box.whole(box.shape).slices] = VIEWS[name][box.slices]
    with pytest.MonkeyPatch.context() as patch, WeightFiles(data.draw(st.sampled_from(files))) as file:
        patch.setattr(tensorfile, "SCRATCH_BYTES", data.draw(st.sampled_from([4, 40, 200, 4000])))
        file.read_into(name, box, room[Box.whole(box.shape).slices])
    assert torch.equal(room, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("index", [0, 1, 2])
def test_only_the_box_is_read_and_the_file_is_not_mapped(files, monkeypatch, index):
    counts, preadv = [], os.preadv
    with WeightFiles(files[index]) as file:
        monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
        file.read_into("cube", Box((1, 0, 0), (3, 6, 7)), torch.empty(2, 6, 7))
        file.read_into("cube", Box((0, 2, 0), (2, 3, 7)), torch.empty(2, 1, 7, dtype=torch.float16))
        assert str(files[index]) not in Path("/proc/self/maps").read_text()
    assert counts == [2 * 6 * 7 * 4, 7 * 4, 7 * 4]


def test_short_reads_go_on_and_a_failed_one_is_named(files, monkeypatch):
    box, preadv = Box((0, 1, 2), (5, 4, 7)), os.preadv

    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with WeightFiles(files[0]) as file:
        monkeypatch.setattr(os, "preadv", lambda descriptor, memory, at: preadv(descriptor, [memory[0][:7]], at))
        file.read_into("cube", box, out := torch.empty(box.shape))
        assert torch.equal(out, CUBE[box.slices])
        monkeypatch.setattr(os, "preadv", fail)
        with pytest.raises(ModelError, match=r"a\.safetensors: Input/output error"):
            file.read_into("cube", box, out)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_that_was_zipped_anew_reads_the_same(tmp_path, compression):
    torch.save(TENSORS, tmp_path / "old.bin")
    with zipfile.ZipFile(tmp_path / "old.bin") as old, zipfile.ZipFile(tmp_path / "new.bin", "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for path in tmp_path.iterdir():
        with WeightFiles(path) as file:
            torch.testing.assert_close({name: file.read(name) for name in TENSORS}, TENSORS, rtol=0, atol=0)


def test_a_box_outside_the_tensor_is_refused(files):
    with SafetensorsReader(files[0]) as file, pytest.raises(UsageError, match="cube"):
        file.read_into("cube", Box((4, 0, 0), (6, 6, 7)), torch.empty(2, 6, 7))


def test_files_go_both_ways_with_the_safetensors_package(tmp_path):
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    with SafetensorsWriter(ours, specs_of(TENSORS), {"format": "pt"}) as file:
        for name in reversed(TENSORS):
            file.write(name, TENSORS[name].double())
    torch.testing.assert_close(load_file(ours), TENSORS, rtol=0, atol=0)
    assert safe_open(ours, "pt").metadata() == {"format": "pt"}
    save_file(TENSORS, theirs, {"a": "b"})
    with SafetensorsReader(theirs) as reader:
        assert reader.specs == specs_of(TENSORS)
        torch.testing.assert_close({name: reader.read(name) for name in TENSORS}, TENSORS, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("writes", "message"),
    [([], "closed before cube"), ([CUBE, CUBE], "already written"), ([CUBE[0]], "announced with the shape")],
)
def test_a_misused_writer_leaves_no_file(tmp_path, writes, message):
    def write():
        with SafetensorsWriter(tmp_path / "a.safetensors", specs_of({"cube": CUBE})) as file:
            for tensor in writes:
                file.write("cube", tensor)

    with pytest.raises(UsageError, match=message):
        write()
    assert not list(tmp_path.iterdir())


def test_short_writes_go_on_and_a_full_disk_is_named(tmp_path, monkeypatch):
    path, pwrite = tmp_path / "a.safetensors", os.pwrite

    def write():
        with SafetensorsWriter(path, specs_of({"cube": CUBE})) as file:
            file.write("cube", CUBE)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", lambda descriptor, memory, offset: pwrite(descriptor, memory[:33], offset))
    write()
    assert torch.equal(load_file(path)["cube"], CUBE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelError, match=r"a\.safetensors: No space left"):
        write()
    assert not path.exists()


@pytest.mark.parametrize("index", [0, 1, 2])
@pytest.mark.parametrize("kept", [0, 5, 60, -1])
def test_a_truncated_file_is_named_on_opening(files, tmp_path, index, kept):
    path = tmp_path / files[index].name
    path.write_bytes(files[index].read_bytes()[:kept])
    with pytest.raises(ModelError, match=f"{path.name} is damaged.*truncated"):
        WeightFiles(path)


def framed(header, payload=8):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(payload)


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Not found</html>", "does not start with a safetensors header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ((2).to_bytes(8, "little") + b"{{", "invalid JSON"),
        (framed([]), "invalid type: sequence"),
        (framed({"a": {"dtype": "F32"}}), "missing field `shape`"),
        (framed({"a": {**ENTRY, "shape": [3]}}), "invalid shape"),
        (framed({"a": {**ENTRY, "shape": [-1, -2]}}), "invalid value: integer `-1`"),
        (framed({"a": {**ENTRY, "dtype": "F3"}}), "unknown variant `F3`"),
        (framed({"a": {**ENTRY, "dtype": "F4", "shape": [16]}}), "unknown dtype F4"),
        (framed({"a": ENTRY, "b": ENTRY}), "invalid offset for tensor"),
        (framed({"a": ENTRY}, payload=9), "not fully covered"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=rf"model\.safetensors .*{message}"):
        WeightFiles(tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_runs_no_code_and_must_be_a_state_dict(tmp_path):
    torch.save({"a": MakesAFolder(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="could run code"):
        WeightFiles(tmp_path)
    assert not (tmp_path / "ran").exists()
    torch.save({"model": {"a": CUBE}, "step": 1}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="state_dict"):
        WeightFiles(tmp_path)
