from functools import partial

import pytest
import torch

import shardwise as sw
from tests.support.models import MLP, vector_batch
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical
from tests.train.moq.support import assert_on_grids, computed_with, first, group, masters, run_of, second, widths

small = partial(run_of, make_model=MLP, make_batch=vector_batch)
NOISY = first(
    7,
    3,
    offset=1,
    quantize_groups=3,
    quantize_algo={"rounding": "stochastic"},
    fp16_mixed_quantize={"enabled": True, "quantize_change_ratio": 0.6},
)


def train(run, stage, folder, start, stop, **options):
    engine, seen = run.engine(stage, **options), []
    if start:
        engine.load_checkpoint(folder, start)
    for step in range(start, stop + 1):
        seen.append((engine.quantization_bits(), computed_with(engine)))
        if step == 3 > start:
            engine.save_checkpoint(folder, step, overwrite=True)
        if step < stop:
            run.step(engine, step)
    return seen


def test_the_schedule_survives_another_topology(tmp_path):
    whole = run_ranks(2, train, run_of(NOISY), 3, tmp_path, 0, 5)[0]
    assert_identical(run_ranks(2, train, run_of(NOISY), 3, tmp_path, 3, 5, seed=9)[0], whole[3:])
    split = run_ranks(3, train, run_of(NOISY, tensor_size=3), 1, tmp_path, 3, 5)[0]
    for other in (split, train(run_of(NOISY), 0, tmp_path, 3, 5)):
        assert_identical(other[0], whole[3])
        assert [bits for bits, _ in other] == [bits for bits, _ in whole[3:]]


def resumed(folder, before, after, caplog, **options):
    train(small(before), 1, folder, 0, 3)
    engine = small(after).engine(3)
    caplog.clear()
    engine.load_checkpoint(folder, **options)
    assert_on_grids(engine)
    return engine


def test_a_checkpoint_in_floats_begins_the_schedule(tmp_path, caplog):
    engine = resumed(tmp_path, {}, first(period=5, offset=2), caplog)
    assert widths(engine) == {8}
    assert "has no MoQ schedule. It begins now" in caplog.text
    engine = resumed(tmp_path, {}, first(period=5, offset=4), caplog)
    assert widths(engine) == {None}
    assert "begins after update 4" in caplog.text
    small({}).step(engine, 3)
    assert widths(engine) == {8}


def test_a_changed_config_goes_on_from_the_widths_reached(tmp_path, caplog):
    assert widths(resumed(tmp_path, first(), second(), caplog)) == {5}
    assert not caplog.text
    assert widths(resumed(tmp_path, first(), first(target=6), caplog)) == {6}
    assert "other widths, periods or groups for layers.0.weight" in caplog.text
    engine = resumed(tmp_path, second(group("0")), first(period=9), caplog)
    assert engine.quantization_bits() == {"layers.0.weight": 5, "layers.2.weight": 8}
    assert "newly quantized: layers.2.weight" in caplog.text


def test_a_load_that_leaves_the_schedule_out_says_so(tmp_path, caplog):
    assert widths(resumed(tmp_path, first(), {}, caplog)) == set()
    assert "unrounded weights" in caplog.text
    assert widths(resumed(tmp_path, first(), first(), caplog, load_module_only=True)) == {7}
    assert "was not loaded" in caplog.text


def test_a_custom_function_loads_exact_masters(tmp_path):
    def refuse(src, dst):
        raise ValueError("no")

    engine = small(first(3, 3)).engine(2)
    sw.utils.safe_set_full_fp32_param(engine.module.layers[0].weight, computed_with(engine)["layers.0.weight"])
    engine.save_checkpoint(tmp_path)
    other = small(first(3, 3)).engine(2)  # it computes with the saved values already, and has other masters
    before = masters(other)
    with pytest.raises((ValueError, sw.ShardwiseError)):
        other.load_checkpoint(tmp_path, custom_load_fn=refuse)
    assert_identical(masters(other), before)
    assert_on_grids(other)
    other.load_checkpoint(tmp_path, custom_load_fn=lambda src, dst: dst.load_state_dict(src))
    assert_identical(masters(other), masters(engine))
    assert_on_grids(other)
    assert not torch.equal(before["layers.0.weight"], masters(other)["layers.0.weight"])
