"""Damage is found and named before any state changes, and automatic resume passes over it."""

import json
import re

import pytest
import torch

from shardwise import CheckpointError
from shardwise.checkpoint.contents import DamageError, Key, RunState
from shardwise.checkpoint.native.manifest import seal
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.layout import Box, Piece
from tests.checkpoint.simulated import save_simulated
from tests.checkpoint.support import MLP, damage_tensor, flip_bit, logged, rank_file, state_of, trained
from tests.support.layouts import layout_of
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical

KEY = Key("weight", "w")


@pytest.fixture
def small(tmp_path):
    run = RunState(client_state={"note": b"abc"})
    return save_simulated(tmp_path, {KEY: torch.arange(20.0)}, {KEY: layout_of((20,), 2)}, run, chunk_bytes=16)


def read_all(folder):
    with open_checkpoint(folder) as checkpoint:
        return checkpoint.read(KEY)


def verify(folder):
    with open_checkpoint(folder) as checkpoint:
        checkpoint.verify()


@pytest.mark.parametrize("pattern", ["rank-00000.*", "manifest.json"])
@pytest.mark.parametrize("use", [read_all, verify])
def test_a_flip_in_any_byte_is_found(small, pattern, use):
    (path,) = small.glob(pattern)
    use(small)
    for offset in range(path.stat().st_size):
        flip_bit(path, offset)
        with pytest.raises(DamageError, match=re.escape(f"{path} is damaged")):
            use(small)
        flip_bit(path, offset)


def test_a_partial_read_checks_the_chunks_that_it_touches_and_no_others(small):
    flip_bit(rank_file(small, 0), -4 - 4 * 4)  # in element 5, of the chunk that holds 4 to 7
    with open_checkpoint(small) as checkpoint:

        def element(index):
            out = torch.empty(1)
            checkpoint.read_into(KEY, [Piece(Box((index,), (index + 1,)), Box.whole((1,)))], out)
            return out.item()

        assert [element(3), element(8)] == [3, 8]
        for _ in range(2):
            with pytest.raises(DamageError, match="in weight/w@0, does not match its checksum"):
                element(7)


def reseal(folder, **changes):
    content = json.loads((folder / "manifest.json").read_bytes())
    del content["checksum"]
    (folder / "manifest.json").write_bytes(seal(content | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"files": [{"name": "../other", "size": 1, "digest": ""}] * 2}, "'../other' is not the name of rank 0's file"),
        ({"save_id": "../../../../etc/x"}, "save_id"),
        ({"data_size": 3}, "one file for each rank"),
        ({"chunk_bytes": 0}, "chunk_bytes"),
        ({"chunk_bytes": 8}, "one checksum for each chunk"),
        ({"tensors": [{"kind": "weight", "name": "w", "shape": [20], "dtype": "load", "sharded": True}]}, "no dtype"),
        ({"tensors": [{"kind": "weight", "name": "w", "shape": [22], "dtype": "float32", "sharded": True}]}, "lacks"),
        ({"run": {"client_state": {"$": "eval"}}}, "unknown type 'eval'"),
    ],
)
@pytest.mark.parametrize("use", [read_all, verify])
def test_a_manifest_with_a_right_checksum_is_not_trusted_blindly(small, changes, message, use):
    reseal(small, **changes)
    with pytest.raises(DamageError, match=re.escape(message)):
        use(small)


def test_a_newer_version_is_refused_and_not_passed_over(tmp_path):
    engine = trained()
    engine.save_checkpoint(tmp_path, "old")
    engine.save_checkpoint(tmp_path, "new")
    reseal(tmp_path / "new", version=3)
    with pytest.raises(CheckpointError, match=r"format version 3, and this shardwise reads up to 2\. Upgrade"):
        engine.load_checkpoint(tmp_path)


@pytest.mark.parametrize("content", [b"tag\r\n", b"\xef\xbb\xbftag", "tag\r\n".encode("utf-16"), b" tag/\n"])
def test_latest_may_be_written_by_hand(small, content):
    save_simulated(small.parent, {KEY: torch.zeros(1)}, {KEY: layout_of((1,))}, tag="newer")
    (small.parent / "latest").write_bytes(content)
    with logged() as warnings, open_checkpoint(small.parent) as checkpoint:
        assert (checkpoint.path, warnings) == (small, [])


def save_two(folder):
    engine = trained(3, steps=1)
    engine.save_checkpoint(folder)
    first = state_of(engine)
    MLP.step(engine, 1)
    engine.save_checkpoint(folder)
    return first


def refuse_then_fall_back(folder, message, steps):
    engine = trained(2, steps)
    before, random_state = state_of(engine), torch.get_rng_state()
    with pytest.raises(CheckpointError, match=message):
        engine.load_checkpoint(folder, "global_step2")
    assert_identical([state_of(engine), torch.get_rng_state()], [before, random_state])
    with logged() as warnings:
        path, _ = engine.load_checkpoint(folder)
    assert path == str(folder / "global_step1")
    if engine.global_rank == 0:
        assert re.search(f"Resumed from .*global_step1, the newest sound checkpoint.*{message}", warnings[0])
    return state_of(engine)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-1])


HARMS = {
    "weight": (lambda tag: damage_tensor(rank_file(tag, 1), "weight/"), "rank-00001.* in weight/layers.2.bias"),
    "moment": (lambda tag: damage_tensor(rank_file(tag, 1), "state/"), "rank-00001.* in state/exp_avg_sq/"),
    "random state": (lambda tag: damage_tensor(rank_file(tag, 1), "rank/"), "rank-00001.* in rank/1/"),
    "truncated": (lambda tag: truncate(rank_file(tag, 1)), "rank-00001.* is truncated"),
    "missing": (lambda tag: rank_file(tag, 1).unlink(), "rank-00001.* is missing"),
    "manifest": (lambda tag: truncate(tag / "manifest.json"), "manifest.json is damaged"),
    "no manifest": (lambda tag: (tag / "manifest.json").unlink(), "global_step2 has no manifest.json"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_that_one_rank_sees_changes_no_rank(harm, tmp_path):
    first, _ = run_ranks(2, save_two, tmp_path)
    do_harm, message = HARMS[harm]
    do_harm(tmp_path / "global_step2")
    for steps in (0, 3):  # without and with moments to overwrite
        assert_identical(run_ranks(3, refuse_then_fall_back, tmp_path, message, steps), [first] * 3)


def test_a_failed_load_keeps_the_gradients_of_an_accumulation(tmp_path):
    trained().save_checkpoint(tmp_path, "tag")
    damage_tensor(rank_file(tmp_path / "tag", 0), "state/")
    engine = MLP.engine(2)
    engine.backward(engine(**MLP.batches[0]))
    with pytest.raises(CheckpointError, match="checksum"):
        engine.load_checkpoint(tmp_path)
    engine.step()
    assert_identical(state_of(engine), state_of(trained(steps=1)))


@pytest.mark.parametrize("latest", [None, b"", b"../elsewhere", b"deleted"])
def test_a_lost_latest_is_no_fresh_start(latest, tmp_path):
    save_two(tmp_path)
    (tmp_path / "latest").unlink()
    if latest is not None:
        (tmp_path / "latest").write_bytes(latest)
    with logged() as warnings:
        assert trained().load_checkpoint(tmp_path)[0] == str(tmp_path / "global_step2")
    assert "the newest sound checkpoint" in warnings[0]

    truncate(tmp_path / "global_step2" / "manifest.json")
    truncate(rank_file(tmp_path / "global_step1", 0))
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is sound"):
        trained().load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["", "missing"])
def test_a_folder_with_no_checkpoint_loads_nothing(name, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")  # the user's own
    with logged() as warnings:
        assert trained().load_checkpoint(tmp_path / name) == (None, None)
    assert warnings[0].startswith("Nothing was loaded")
    with pytest.raises(CheckpointError, match="There is no checkpoint at"):
        trained().load_checkpoint(tmp_path / name, "tag")
