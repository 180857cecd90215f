"""Every kind of folder gives back what plain PyTorch trained."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardwise as sw
from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.deepspeed import is_deepspeed_checkpoint, open_deepspeed, write_universal
from shardwise.checkpoint.deepspeed.flat import boxes_of_stretch
from shardwise.layout import Box, Cut, Part, Piece
from tests.checkpoint.deepspeed.synthetic import (
    MODEL_FILE,
    TAG,
    Net,
    SubparamShape,
    Trained,
    contents,
    counting_reads,
    editing,
    instance,
    save,
)
from tests.support.layouts import layout_of
from tests.support.training import assert_identical

KINDS = {
    "stage 1": lambda run, folder: run.zero2(folder, 2, stage=1),
    "stage 1 with fp32 accumulation": lambda run, folder: run.zero2(folder, 3, keep_padding=True),
    "stage 2 on one rank": lambda run, folder: run.zero2(folder, 1),
    "stage 2 on ranks that hold only padding": lambda run, folder: run.zero2(folder, 12),
    "round robin": lambda run, folder: run.zero2(folder, 3, order=lambda names: names[::2] + names[1::2]),
    "aligned": lambda run, folder: run.zero2(folder, 3, align=8),
    "elastic": lambda run, folder: run.zero2(folder, 3, elastic=True),
    "stage 3": lambda run, folder: run.zero3(folder, 3),
    "stage 3 in sub-groups": lambda run, folder: run.zero3(folder, 11, sub_group=2),
    "stage 0": lambda run, folder: run.stage0(folder),
    "universal from stage 2": lambda run, folder: run.universal(folder, 2),
    "universal from stage 3": lambda run, folder: run.universal(folder, 3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_holds_the_run(kind, dtype, tmp_path):
    trained = Trained(dtype=dtype)
    checkpoint = open_deepspeed(KINDS[kind](trained, tmp_path))
    run, expected = checkpoint.run, trained.expected()
    if kind == "universal from stage 2":
        expected |= {name: expected[name].float() for name in ("frozen.weight", "frozen.bias")}
    assert_identical(contents(checkpoint), expected)
    assert [key.name for key in checkpoint.tensors if key.kind == "weight"] == list(trained.params)
    assert (run.ties, sorted(run.frozen)) == ({"head.weight": "embed.weight"}, ["frozen.bias", "frozen.weight"])
    assert (run.global_steps, run.skipped_steps, run.global_samples, run.client_state) == (4, 1, 24, {})
    assert run.precision == ("bf16" if dtype == torch.bfloat16 else "fp32")
    assert run.scalars == {name: {"step": 3} for group in trained.groups for name in group}
    assert [set(group.members) for group in run.groups] == list(map(set, trained.groups))
    rates = [(group.options.get("lr"), group.options.get("weight_decay")) for group in run.groups]
    assert rates == ([(None, None)] * 2 if kind == "elastic" else [(0.01, 0.01), (0.02, 0.0)])
    checkpoint.verify()


@pytest.mark.parametrize("kind", ["aligned", "stage 3 in sub-groups", "universal from stage 3"])
def test_any_box_reads_into_any_tensor(kind, tmp_path):
    trained = Trained()
    checkpoint, key = open_deepspeed(KINDS[kind](trained, tmp_path)), Key("state", "mix.weight", "exp_avg")
    whole = trained.value("mix.weight", "exp_avg")
    for spans in itertools.product([(0, 5), (1, 2), (2, 5)], [(0, 7), (3, 4), (1, 6)], [(0, 3), (1, 3)]):
        box = Box(*zip(*spans, strict=True))
        out = torch.full(box.shape[::-1], math.nan, dtype=torch.float64).permute(2, 1, 0)
        checkpoint.read_into(key, [Piece(box, Box.whole(box.shape))], out)
        assert_identical(out, whole[box.slices].double())


@settings(deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_tile_a_stretch_once(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    counts = torch.zeros(shape, dtype=torch.int64)
    for box in boxes_of_stretch(tuple(shape), start, stop):
        counts[box.slices] += 1
    assert counts.flatten().tolist() == [int(start <= index < stop) for index in range(math.prod(shape))]


@pytest.mark.parametrize("kind", ["stage 1", "stage 3", "universal from stage 2"])
def test_a_rank_reads_only_its_own_values(kind, tmp_path):
    checkpoint = open_deepspeed(KINDS[kind](Trained(), tmp_path))
    layout = layout_of((7, 13), data_size=2, tensor_size=2, cut=Cut(1, (Part(13),)))
    shard = torch.empty(layout.shard_shape(3))
    with counting_reads() as counts:
        checkpoint.read_into(Key("weight", "back.weight"), layout.pieces(3), shard)
    assert sum(counts) == shard.nbytes


@pytest.mark.parametrize("kind", ["stage 1", "stage 3", "stage 0", "universal from stage 2"])
def test_other_optimizers_keep_their_state(kind, tmp_path):
    trained = Trained(make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    found = contents(open_deepspeed(KINDS[kind](trained, tmp_path)))
    assert "momentum_buffer of mix.weight" in found
    assert_identical(found, trained.expected())


@pytest.mark.parametrize("kind", ["stage 1", "stage 3", "stage 0", "universal from stage 3"])
def test_the_loss_scale_comes_along(kind, tmp_path):
    scaler = {"cur_scale": 512.0, "cur_iter": 40, "last_overflow_iter": 32, "cur_hysteresis": 1}
    run = open_deepspeed(KINDS[kind](Trained(dtype=torch.float16, scaler=scaler), tmp_path)).run
    assert (run.precision, run.loss_scale) == ("fp16", {"scale": 512.0, "patience": 1, "clean_steps": 7})


def test_stage_0_with_flat_masters(tmp_path):
    trained = Trained(dtype=torch.float16)
    assert_identical(contents(open_deepspeed(trained.stage0(tmp_path, flat=True))), trained.expected())


def _twin_biases():
    model = Net()
    model.mix, model.frozen = nn.Conv1d(7, 13, 3, padding=1), nn.Linear(13, 13).requires_grad_(False)
    return model


def test_stage_0_does_not_guess_between_equal_shapes(tmp_path):
    trained = Trained(_twin_biases)
    checkpoint = open_deepspeed(trained.stage0(tmp_path / "fp32"))
    engine = sw.initialize(model=_twin_biases(), config={"train_batch_size": 1, "optimizer": {"type": "AdamW"}})[0]
    with pytest.raises(sw.CheckpointError, match=r"which weight each .* load_optimizer_states=False"):
        engine.load_checkpoint(tmp_path / "fp32")
    engine.load_checkpoint(tmp_path / "fp32", load_optimizer_states=False)
    assert_identical(contents(checkpoint), {key: v for key, v in trained.expected().items() if " of " not in key})
    trained = Trained(_twin_biases, dtype=torch.bfloat16)  # here the masters' values tell
    assert_identical(contents(open_deepspeed(trained.stage0(tmp_path / "bf16"))), trained.expected())


def test_each_rank_of_stage_3_has_its_own_buffers_and_client_state(tmp_path):
    Trained(entries={"position": 0}).zero3(tmp_path, 2)
    with editing(tmp_path / TAG / f"zero_pp_rank_1_{MODEL_FILE}") as states:
        states["module"]["seen"], states["position"] = torch.tensor(-1), 1
    run = open_deepspeed(tmp_path).run
    assert (run.client_state, run.ranks[0].buffers) == ({"position": 0}, {})
    assert (run.ranks[1].client_state, run.ranks[1].buffers) == ({"position": 1}, {"seen": -1})


@pytest.mark.parametrize("count", [8, [2, 2]])
def test_a_dense_models_num_experts_is_the_clients(tmp_path, count):
    Trained(entries={"num_experts": count}).zero3(tmp_path / "run", 2)
    checkpoint = open_deepspeed(tmp_path / "run")
    write_universal(checkpoint, tmp_path / "universal", TAG)
    states = [each.run.client_state for each in (checkpoint, open_deepspeed(tmp_path / "universal"))]
    assert [*states, checkpoint.run.ranks[1].client_state] == [{"num_experts": count}] * 3


def test_extra_state_is_no_weight(tmp_path):
    trained = Trained()
    trained.zero2(tmp_path, 2)
    with editing(tmp_path / TAG / MODEL_FILE) as states:
        states["module"] |= {"_extra_state": {"calls": 3}, "back._extra_state": torch.tensor(5)}
    checkpoint = open_deepspeed(tmp_path)
    assert checkpoint.run.extra_state == {"": {"calls": 3}, "back": 5}
    assert contents(checkpoint).keys() == trained.expected().keys()


def test_the_format_from_before_zip_archives(tmp_path):
    trained = Trained()
    for path in sorted((trained.zero3(tmp_path, 2) / TAG).iterdir()):
        with editing(path) as content:
            pass
        save(content, path, _use_new_zipfile_serialization=False)
    assert_identical(contents(open_deepspeed(tmp_path)), trained.expected())


def test_universal_keys_from_tensor_parallelism(tmp_path):
    trained = Trained()
    root = trained.universal(tmp_path) / TAG
    with editing(root / MODEL_FILE) as states:  # one rank's slices, with a padded vocabulary
        slices = {"embed.weight": (8, 7), "mix.weight": (3, 7, 3), "back.weight": (7, 7)}
        states["param_shapes"][0] |= {name: torch.Size(shape) for name, shape in slices.items()}
        states["mp_world_size"] = 2
    fused = instance(SubparamShape, patterns=["mix"], shape=((3, 1, 1), -1), partition_dim=0)
    for kind in ("fp32", "exp_avg", "exp_avg_sq"):
        for name, view, keys in [
            ("embed.weight", (11, 7), {"vocab_tensor": True}),
            ("mix.weight", (5, 21), {"sub_param_shape": fused}),
            ("back.weight", (7, 13), {"cat_dim": 1, "param_n_sub_params": 13}),
        ]:
            save({"param": trained.value(name, kind).view(view), **keys}, root / "zero" / name / f"{kind}.pt")
    checkpoint = open_deepspeed(tmp_path)
    for name, padding in (("embed.weight", 5), ("mix.weight", 0), ("back.weight", 0)):
        for key in (Key("weight", name), Key("state", name, "exp_avg")):
            value = trained.value(name, key.state or "fp32")
            padded = torch.cat([value, value.new_zeros(padding, *value.shape[1:])])
            assert_identical(checkpoint.read(key, tuple(padded.shape)), padded)
    assert not checkpoint.tensors[Key("weight", "back.weight")].fits((13, 7))


def test_any_folder_on_the_way_leads_to_it(tmp_path):
    for step in (9, 10):
        Trained(entries={"global_steps": step}).zero2(tmp_path / f"checkpoint-{step}", 1)
    (tmp_path / "checkpoint-11" / TAG).mkdir(parents=True)  # cut short
    ways = [(tmp_path, None, 10), (tmp_path, "checkpoint-9", 9), (tmp_path / "checkpoint-9", None, 9)]
    ways += [(tmp_path / "checkpoint-9", TAG, 9), (tmp_path / "checkpoint-9" / TAG, None, 9)]
    for folder, tag, step in ways:
        assert is_deepspeed_checkpoint(folder, tag)
        assert open_deepspeed(folder, tag).run.global_steps == step
    assert not is_deepspeed_checkpoint(tmp_path / "checkpoint-11")
    assert not is_deepspeed_checkpoint(tmp_path / "absent")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_latest_as_an_editor_saves_it(encoding, tmp_path):
    Trained().zero2(tmp_path, 1)
    (tmp_path / "latest").write_bytes(f" {TAG}/\r\n\r\n".encode(encoding))
    assert open_deepspeed(tmp_path).path == tmp_path / TAG
