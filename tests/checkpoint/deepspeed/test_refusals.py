"""What cannot be read is refused by name, and nothing in a file runs or reaches outside its folder."""

import collections
import os
import re
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from shardwise.checkpoint.deepspeed import open_deepspeed
from shardwise.errors import CheckpointError
from tests.checkpoint.deepspeed.synthetic import MODEL_FILE, TAG, Trained, contents, editing, flip_a_bit_of, save
from tests.support.training import assert_identical

WRITERS = {
    "stage 2": lambda folder: Trained().zero2(folder, 3),
    "stage 3": lambda folder: Trained().zero3(folder, 3),
    "universal": lambda folder: Trained().universal(folder),
}


def refused(text):
    return pytest.raises(CheckpointError, match=re.escape(str(text)))


@pytest.mark.parametrize("harm", ["missing", "halved", "empty", "short of one byte", "another pickle"])
@pytest.mark.parametrize("kind", WRITERS)
def test_each_harmed_file_is_named(kind, harm, tmp_path):
    paths = [
        path for path in sorted(WRITERS[kind](tmp_path).rglob("*.pt")) if path.parent.name in (TAG, "zero", "scale")
    ]
    assert len(paths) >= 4
    for path in paths:
        content = path.read_bytes()
        path.unlink()
        if harm == "another pickle":
            save(["something", "else"], path)
        elif harm != "missing":
            path.write_bytes(content[: {"halved": len(content) // 2, "empty": 0, "short of one byte": -1}[harm]])
        with refused(path.name):
            open_deepspeed(tmp_path)
        path.write_bytes(content)


def test_a_missing_folder_of_a_weight_is_named(tmp_path):
    shutil.rmtree(Trained().universal(tmp_path) / TAG / "zero" / "back.bias")
    with refused("lacks the folder of back.bias"):
        open_deepspeed(tmp_path)


def test_a_flipped_bit_is_found_by_one_of_the_ranks(tmp_path):
    trained = Trained()
    path = trained.optimizer_file(trained.zero2(tmp_path, 2), 0)
    flip_a_bit_of(trained.value("embed.weight", "exp_avg_sq")[3], path)
    checkpoint, found = open_deepspeed(tmp_path), 0
    with refused(f"{path} is damaged"):
        checkpoint.verify()
    for rank in range(3):
        try:
            checkpoint.check_share(rank, 3)
        except CheckpointError:
            found += 1
    assert found == 1


@pytest.mark.parametrize("kind", ["zero2", "zero3"])
def test_files_of_two_saves_are_not_mixed(kind, tmp_path):
    trained = Trained()
    write = getattr(trained, kind)
    ours, wider = write(tmp_path / "ours", 2), write(tmp_path / "wider", 3)
    trained.step(3)
    for other, cause in ((write(tmp_path / "later", 2), "step"), (wider, "rank count")):
        shutil.copy(trained.optimizer_file(other, 1), trained.optimizer_file(ours, 1))
        with refused(f"rank_1_mp_rank_00_optim_states.pt differs from rank 0's file in its {cause}"):
            open_deepspeed(ours)


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("kind", ["stage 2", "stage 3"])
def test_shapes_that_do_not_fill_the_buffers(kind, rows, tmp_path):
    with editing(min((WRITERS[kind](tmp_path) / TAG).glob("*model_states.pt"))) as states:
        states["param_shapes"][0]["embed.weight"] = torch.Size((rows, 7))
    with refused("one and the same save"):
        open_deepspeed(tmp_path)


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("expert_3_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe offload"),
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("bf16_zero_pp_rank_0_mp_rank_10_optim_states.pt", "tensor parallelism"),
    ],
)
def test_unread_kinds_of_run(name, feature, tmp_path):
    (Trained().zero2(tmp_path, 2) / TAG / name).touch()
    with pytest.raises(CheckpointError, match=f"{feature}.*{name}"):
        open_deepspeed(tmp_path)


def test_one_tensor_rank_of_several_is_no_model(tmp_path):
    with refused("tensor parallelism"):
        open_deepspeed(Trained(entries={"mp_world_size": 2}).zero2(tmp_path, 2))


def test_what_the_converter_scrambled(tmp_path):
    config = {"zero_optimization": {"stage": 2, "round_robin_gradients": True}}
    with refused("round_robin_gradients"):
        open_deepspeed(Trained(entries={"ds_config": config}).universal(tmp_path))


@pytest.mark.parametrize("text", ["../other/" + TAG, "{other}/" + TAG, "", "a\0b", "one\ntwo"])
def test_latest_names_only_a_folder_beside_it(text, tmp_path):
    other, ours = Trained().zero2(tmp_path / "other", 1), Trained().zero2(tmp_path / "ours", 1)
    (ours / "latest").write_text(text.format(other=other))
    with refused(f"{ours / 'latest'} holds"):
        open_deepspeed(ours)


def test_a_stale_latest_lists_the_tags(tmp_path):
    (Trained().zero2(tmp_path, 1) / "latest").write_text("global_step9")
    with refused(f"Give one of these tags: {TAG}"):
        open_deepspeed(tmp_path)


def test_a_weight_cannot_be_named_out_of_the_folder(tmp_path):
    Trained().universal(tmp_path)
    shutil.copytree(tmp_path / TAG / "zero" / "back.bias", tmp_path / "outside")
    with editing(tmp_path / TAG / MODEL_FILE) as states:
        states["param_shapes"][1]["../../outside"] = torch.Size((7,))
    with refused("lacks the folder of ../../outside"):
        open_deepspeed(tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


class Settings(dict):
    pass


class History(list):
    pass


def test_foreign_objects_neither_run_nor_stop_the_load(tmp_path, caplog):
    circle = []
    circle.append(circle)
    kept = {
        "numbers": [1, 2.5, None, True, (b"\xff", b"", {3})],
        "args": Namespace(out=Path("a/b"), best=np.float32(0.5)),
        "counts": collections.defaultdict(list, a=[1]),
        "milestones": collections.Counter([5, 5]),
    }
    arrays = {
        "tensor": torch.arange(6).view(2, 3).T,
        "array": np.asfortranarray(np.arange(6, dtype="u4").reshape(2, 3)),
    }
    foreign = {"call": MakesAFolder(tmp_path / "made"), "settings": Settings(a=1), "history": History([1, 2])}
    others = {"recent": collections.deque([1, 2], 2), "circle": circle, "function": os.getcwd, "class": Settings}
    trained = Trained(entries=kept | arrays | foreign | others)
    checkpoint = open_deepspeed(trained.zero2(tmp_path, 2))
    state = checkpoint.run.client_state
    assert not (tmp_path / "made").exists()
    assert_identical(contents(checkpoint), trained.expected())
    assert {key: state[key] for key in kept} == kept
    assert_identical({key: state[key] for key in arrays}, arrays)
    assert state["call"] == {"class": "posix.mkdir", "arguments": [str(tmp_path / "made")], "state": None}
    assert (state["settings"]["state"], state["history"]["state"]) == ({"a": 1}, [1, 2])
    assert [state[key] for key in others] == [[1, 2], [None], "posix.getcwd", f"{__name__}.Settings"]
    assert "posix.mkdir" in caplog.text
