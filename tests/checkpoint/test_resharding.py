"""What ranks of one mesh wrote fills the shards of any other, at the cost of about those bytes."""

import os
import random
from dataclasses import replace

import pytest
import torch

from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.native import planning, rankfile
from shardwise.checkpoint.native.rewrite import write_checkpoint
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.layout import Cut, Layout, Part
from shardwise.storage import SafetensorsReader
from tests.checkpoint.simulated import PADDING, load_shard, save_simulated, shard_of
from tests.support.layouts import layout_of
from tests.support.training import assert_identical

KEY = Key("weight", "w")


def random_cut(rng, dim, kind):
    if kind == "vocabulary":
        return Cut(dim, (Part(rng.randint(1, 23)),), pad_to=rng.randint(1, 8))
    if kind == "qkv":
        head, groups = rng.randint(1, 3), rng.randint(1, 3)
        keys = Part(head * groups, head, groups, shared=True)
        return Cut(dim, (Part(head * groups * rng.randint(1, 3), head, groups), keys, keys))
    return Cut(dim, tuple(Part(rng.randint(1, 9)) for _ in range(rng.randint(1, 3))))


def random_layouts(rng, meshes):
    """One tensor on each mesh. Its cut is mostly the same, but for the padding; sometimes it is gone or moves."""
    shape, cut = [rng.randint(0 if rng.random() < 0.1 else 1, 7) for _ in range(rng.randint(0, 3))], None
    if shape and rng.random() < 0.85:
        cut = random_cut(rng, rng.randrange(len(shape)), rng.choice(["vocabulary", "qkv", "fused"]))
        shape[cut.dim] = cut.size
    for data_size, tensor_size in meshes:
        own = replace(cut, pad_to=rng.randint(1, 8)) if cut and cut.pad_to else cut
        if shape and rng.random() < 0.2:
            own = rng.choice([None, Cut(len(shape) - 1, (Part(shape[-1]),))])
        yield layout_of(tuple(shape), data_size, rng.random() < 0.8, tensor_size, own)


@pytest.mark.parametrize("seed", range(25))
def test_any_mesh_loads_on_any_other(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(rankfile, "SCRATCH_BYTES", rng.choice([8, 100, 1 << 20]))
    meshes = [(rng.randint(1, 4), rng.randint(1, 4)) for _ in range(2)]
    tensors, before, after = {}, {}, {}
    for index in range(12):
        key = Key("state", f"w{index}", "exp_avg")
        before[key], after[key] = random_layouts(rng, meshes)
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int8, torch.float64])
        tensors[key] = (torch.randn(before[key].shape) * 30).to(dtype)
    folder = save_simulated(tmp_path, tensors, before, chunk_bytes=rng.choice([5, 16, 64, 4096]))

    written = 0
    for path in folder.glob("*.safetensors"):
        with SafetensorsReader(path) as file:
            written += sum(spec.nbytes for name, spec in file.specs.items() if name != "checksums")
    assert written == sum(tensor.nbytes for tensor in tensors.values())  # no replica and no padding
    with open_checkpoint(tmp_path) as checkpoint:
        checkpoint.verify()
        assert {key: entry.layout for key, entry in checkpoint.manifest.tensors.items()} == before
        for key, layout in after.items():
            dtype = rng.choice([tensors[key].dtype, torch.float64])
            for rank in range(layout.mesh.ranks):
                expected = shard_of(tensors[key], layout, rank).to(dtype)
                assert_identical(load_shard(checkpoint, key, layout, rank, dtype), expected)


def test_grouped_heads_go_from_two_ranks_to_more_ranks_than_kv_heads(tmp_path):
    q, k, v = torch.arange(16.0).view(16, 1).split([8, 4, 4])  # heads of 2 rows: 4 for queries, 2 for keys
    cut = Cut(0, (Part(8, 2, 2), Part(4, 2, 2, shared=True), Part(4, 2, 2, shared=True)))
    save_simulated(tmp_path, {KEY: torch.cat([q, k, v])}, {KEY: layout_of((16, 1), 3, True, 2, cut)})
    with open_checkpoint(tmp_path) as checkpoint:
        shards = [load_shard(checkpoint, KEY, layout_of((16, 1), 1, True, 4, cut), rank) for rank in range(4)]
    assert [shard.flatten().tolist() for shard in shards] == [
        [0, 1, 8, 9, 12, 13],
        [2, 3, 8, 9, 12, 13],
        [4, 5, 10, 11, 14, 15],
        [6, 7, 10, 11, 14, 15],
    ]


def test_a_vocabulary_gets_other_padding(tmp_path):
    before, after = (layout_of((5,), 1, True, size, Cut(0, (Part(5),), pad_to)) for size, pad_to in [(2, 4), (3, 1)])
    save_simulated(tmp_path, {KEY: torch.arange(5)}, {KEY: before})
    with open_checkpoint(tmp_path) as checkpoint:
        shards = [load_shard(checkpoint, KEY, after, rank).tolist() for rank in range(after.mesh.ranks)]
    assert shards == [[0, 1], [2, 3], [4, PADDING]]


def test_flat_tensors_and_unpadded_vocabularies_of_other_formats_stay_loadable(tmp_path):
    flat, scalar, words = Key("weight", "flat"), Key("weight", "scalar"), Key("weight", "words")
    tensors = {flat: torch.arange(30.0), scalar: torch.ones(1), words: torch.ones(3, 2)}
    save_simulated(tmp_path / "in", tensors, {key: layout_of(tuple(each.shape), 2) for key, each in tensors.items()})
    with open_checkpoint(tmp_path / "in") as source:
        source.tensors = {
            key: each._replace(flat=key != words, vocabulary=key == words) for key, each in source.tensors.items()
        }
        write_checkpoint(source, tmp_path / "out", "copy")
    with open_checkpoint(tmp_path / "out") as checkpoint:
        layout = layout_of((5, 6), 2, True, 2, Cut(1, (Part(6),)))
        assert load_shard(checkpoint, flat, layout, 3).tolist() == [[21, 22, 23], [27, 28, 29]]
        assert checkpoint.read(scalar, ()).tolist() == 1
        assert checkpoint.read(words, (4, 2)).tolist() == [[1, 1], [1, 1], [1, 1], [0, 0]]
        assert checkpoint.read(words, (2, 2)).tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("cut", [None, Cut(0, (Part(6),)), Cut(1, (Part(120),))], ids=["none", "rows", "experts"])
def test_a_rank_reads_about_the_bytes_that_it_needs(cut, tmp_path, monkeypatch):
    whole = torch.randn(6, 120, 256)
    save_simulated(tmp_path, {KEY: whole}, {KEY: layout_of(whole.shape, 2)}, chunk_bytes=1000)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    with open_checkpoint(tmp_path) as checkpoint:
        shard = load_shard(checkpoint, KEY, layout_of(whole.shape, 3, True, 2, cut), 3)
    assert shard.nbytes < sum(counts) < 1.1 * shard.nbytes


def test_planning_looks_only_at_the_saved_ranks_that_overlap(monkeypatch):
    looked_at, pieces = [], Layout.pieces
    monkeypatch.setattr(Layout, "pieces", lambda self, rank: looked_at.append(rank) or pieces(self, rank))
    planning.locate.cache_clear()
    saved, now = (layout_of((28672, 8192), size) for size in (1024, 768))
    (piece,) = now.pieces(500)
    rows = [(read.rank, read.wanted.start[0], read.wanted.stop[0]) for read in planning.locate(saved, piece.logical)]
    assert rows == [(678, 19000, 19012), (679, 19012, 19038)]
    assert set(looked_at) == {500, 678, 679}


def test_more_files_than_may_be_open_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.checkpoint.native.reader._OPEN_FILES", 2)
    save_simulated(tmp_path, {KEY: torch.arange(9)}, {KEY: layout_of((9,), 5)})
    with open_checkpoint(tmp_path) as checkpoint:
        assert [checkpoint.read(KEY).tolist() for _ in range(2)] == [list(range(9))] * 2
        assert len(checkpoint._files) == 2
