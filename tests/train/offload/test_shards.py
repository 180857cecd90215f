"""All that reads or writes shards works on offloaded ones: whole tensors, exports, checkpoints and curvature."""

import copy
import enum
import io
import threading
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint.native import saving
from shardwise.errors import ConfigError
from shardwise.train.offload.tensor import Offloaded
from tests.support import models
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, SGD, describe_engine
from tests.train.offload.support import (
    assert_same,
    check_placed,
    compare_places,
    engine_in,
    offloaded_kinds,
    streaming,
    train,
)
from tests.train.offload.test_results import BF16, BOTH, exhaustive, odd_run, tokens_run


def read_and_write_everything(run, engine):
    utils, seen = sw.utils, {}
    weight, bias, frozen = engine.layers[2].weight, engine.layers[2].bias, engine.layers[0].weight
    run.step(engine, 0)
    utils.safe_set_full_fp32_param(weight, utils.safe_get_full_fp32_param(weight) * 0.9)
    utils.safe_set_full_fp32_param(frozen, utils.safe_get_full_fp32_param(frozen) * 0.9)
    utils.safe_set_full_optimizer_state(weight, torch.full(weight.shape, 0.01), "exp_avg")
    with sw.zero.GatheredParameters([weight], modifier_rank=1):
        weight.data[engine.global_rank :: 7] = 0.25
    bias.data[5::3].mul_(2)  # which only the update, or a read, can find
    engine.backward(engine(**run.batches[1]))
    seen["gradient"] = utils.safe_get_full_grad(weight)
    utils.safe_set_full_grad(weight, 3 * seen["gradient"])
    engine.step()
    seen["norm"] = engine.get_global_grad_norm()
    bias.data[1::3].mul_(2)
    with torch.inference_mode():
        seen["loss"] = engine(**run.batches[2]).item()
        seen["bias"] = utils.safe_get_full_fp32_param(bias).clone()
    run.step(engine, 2)
    file = io.BytesIO()
    torch.save(copy.deepcopy(engine.optimizer.state_dict())["state"], file)
    seen["own state"] = torch.load(io.BytesIO(file.getvalue()))
    seen["copied state"] = copy.deepcopy(engine.optimizer.state[weight])
    return seen | describe_engine(engine)


@pytest.mark.parametrize(("stage", "make_optimizer"), [(0, ADAMW), (3, ADAMW), (2, torch.optim.NAdam)])
def test_reading_and_writing_whole_tensors(stage, make_optimizer, tmp_path):
    run = odd_run(config=BF16, make_optimizer=make_optimizer)
    run_ranks(2, compare_places, run, stage, BOTH, tmp_path, read_and_write_everything)


def load_train_measure_export(folder):
    run, results = tokens_run(models.llama), []
    for place in ("none", "disk"):
        with sw.OnDevice(dtype=torch.float32):
            model = models.llama()
        with streaming(place):
            engine = engine_in(place, run, 3, folder, model, weights=folder / "base")
            train(run, engine)
            curvature = sw.curvature(engine, lambda model: model(**run.batches[0]).loss, max_iter=2)
            engine.export(folder / place)
            check_placed(engine, place)
        tops = [block.top_eigenvalue for block in curvature.values()]
        results.append([tops, load_file(folder / place / "model.safetensors")])
    assert_same(*results)


def test_loading_weights_curvature_and_export(tmp_path):
    seeded(models.llama).save_pretrained(tmp_path / "base")
    run_ranks(2, load_train_measure_export, tmp_path)


def save_after_one_step(run, stage, place, folder):
    with streaming(place):
        engine = engine_in(place, run, stage, folder / "scratch")
        run.step(engine, 0)
        engine.save_checkpoint(folder / "run")


def resume(run, stage, place, folder, steps_before):
    with streaming(place):
        engine = engine_in(place, run, stage, folder / "scratch")
        for step in range(steps_before):
            run.step(engine, step)
        engine.load_checkpoint(folder / "run")
        check_placed(engine, place)
        return describe_engine(engine, [run.step(engine, 1)])


@pytest.mark.parametrize("make_optimizer", [ADAMW, exhaustive(SGD)])
@pytest.mark.parametrize(("stage", "saved_from"), [(3, "disk"), (0, "gpu, host")])
def test_checkpoints_cross_offload_settings_and_meshes(stage, saved_from, make_optimizer, tmp_path):
    run, plain = odd_run(config=BF16, make_optimizer=make_optimizer), tmp_path / "plain"
    run_ranks(2, save_after_one_step, run, stage, "none", plain)
    run_ranks(2, save_after_one_step, run, stage, saved_from, tmp_path)
    (expected,) = run_ranks(1, resume, run, 3, "none", plain, 0)
    for place, folder, steps_before in ("none", tmp_path, 0), ("disk", plain, 0), ("gpu, disk", tmp_path, 2):
        assert_same(run_ranks(1, resume, run, 3, place, folder, steps_before)[0], expected)


def save_slowly_while_training(stage, place, folder):
    run, write, go = odd_run(config=BF16), saving.write_tensors, threading.Event()

    def write_late(folder, rank, save_id, tensors):
        go.wait(30)
        threading.Event().wait(0.2)  # the update would be over by now, if it did not wait
        return write(folder, rank, save_id, tensors)

    with streaming(place), patch.object(saving, "write_tensors", write_late):
        engine = engine_in(place, run, stage, folder / "scratch")
        run.step(engine, 0)
        expected = describe_engine(engine)
        engine.save_checkpoint(folder / "run", asynchronous=True)
        engine.backward(engine(**run.batches[1]))  # this need not wait
        go.set()
        engine.step()
        engine.load_checkpoint(folder / "run")
        rooms = engine.checkpointer._snapshot._now, engine.checkpointer._snapshot._later
        copied = sum(tensor.numel() for room in rooms for tensor in room._copies if tensor.is_floating_point())
        assert copied < 2000  # the frozen layer, at stage 2
        assert_same(describe_engine(engine), expected)


@pytest.mark.parametrize(("stage", "place"), [(3, "disk"), (2, "gpu, host")])
def test_a_save_in_the_background_copies_nothing_and_sees_no_later_update(stage, place, tmp_path):
    run_ranks(2, save_slowly_while_training, stage, place, tmp_path)


def park_between_steps(stage, config, folder):
    run = odd_run(config=config, accumulation=2)
    expected = train(run, run.engine(stage))
    with streaming("gpu"):
        engine = engine_in("gpu", run, stage, folder)
        norms = [run.step(engine, 0)]
        engine.offload_states(include=[enum.Enum("Kind", {"a": "optim_states"}).a])
        assert [kind for kind, away in offloaded_kinds(engine).items() if away] == ["state"]
        engine.offload_states()
        assert all(away or (kind == "weights" and stage < 3) for kind, away in offloaded_kinds(engine).items())
        norms.append(run.step(engine, 1))  # with no reload, which is slow but right
        engine.reload_states()
        assert not any(offloaded_kinds(engine).values())
        assert_same(describe_engine(engine, [*norms, run.step(engine, 2)]), expected)


@pytest.mark.parametrize(("stage", "config"), [(3, {}), (2, BF16), exhaustive(3, BF16), exhaustive(0, {})])
def test_offload_states_and_reload_states(stage, config, tmp_path):
    run_ranks(2, park_between_steps, stage, config, tmp_path)


def stay_on_the_host(folder):
    run = odd_run()
    engine = engine_in("host", run, 3, folder / "unused")
    run.step(engine, 0)
    engine.offload_states()
    assert not isinstance(engine.zero.params[id(engine.gain)].grad, Offloaded)
    assert "swapper" not in vars(engine.zero.offloader)
    assert not (folder / "unused").exists()
    with pytest.raises(ConfigError, match="optim_states"):
        engine.offload_states(include=["optim_state"])
    with pytest.raises(ConfigError, match="offload_optimizer"):
        engine.offload_states(device="nvme")


def test_cpu_ranks_have_nothing_to_move_to_the_host(tmp_path):
    run_ranks(1, stay_on_the_host, tmp_path)
