"""A save in the background copies little at once, and still holds the state of its moment."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch

import shardwise as sw
from shardwise.train.checkpoint import snapshot
from shardwise.train.zero.params import Unit
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_identical, describe_engine
from tests.support.turns import in_turns

BATCHES = models.batches(models.token_batch)


def gathered_edit(run, engine, weight):
    with sw.zero.GatheredParameters(weight, modifier_rank=0):
        weight.data.fill_(1)


WRITES = {
    "a step": lambda run, engine, weight: run.step(engine, 1),
    "a weight": lambda run, engine, weight: (weight.data.fill_(1), engine(**BATCHES[0])),
    "a gathered weight": gathered_edit,
    "a moment": lambda run, engine, weight: engine.optimizer.state[weight]["exp_avg"].fill_(1),
    "a master": lambda run, engine, weight: sw.utils.safe_set_full_fp32_param(weight, torch.ones(weight.shape)),
    "a set moment": lambda run, engine, w: sw.utils.safe_set_full_optimizer_state(w, torch.ones(w.shape), "exp_avg"),
}


@contextmanager
def copying_as_late_as_can_be():
    asked, finish, wait, deferred = threading.Event(), snapshot._finish, Unit.await_snapshot, []

    def late(room, tensors, *rest):
        deferred.extend(tensors)
        asked.wait()
        return finish(room, tensors, *rest)

    def waiting(unit):
        if unit.copied is not None:
            asked.set()
        wait(unit)

    with patch.object(snapshot, "_finish", late), patch.object(Unit, "await_snapshot", waiting):
        yield deferred
        asked.set()


def save_then_write(folder, write, stage, precision):
    run = Run(models.llama, BATCHES, config=precision)
    engine = run.engine(stage)
    run.step(engine, 0)
    expected = describe_engine(engine)
    with copying_as_late_as_can_be() as deferred:
        engine.save_checkpoint(folder, asynchronous=True)
        WRITES[write](run, engine, engine.module.model.layers[0].mlp.up_proj.weight)
    engine.load_checkpoint(folder)
    assert_identical(describe_engine(engine), expected)
    return {name.partition("/")[0] for name in deferred}


@pytest.mark.parametrize(
    ("write", "stage", "half"), list(in_turns(WRITES, [(3, False), (1, True), (3, True), (2, False)]))
)
def test_a_write_right_after_the_save_is_not_in_it(write, stage, half, tmp_path):
    kinds = run_ranks(2, save_then_write, tmp_path, write, stage, {"bf16": {"enabled": half}}, timeout=60)[0]
    assert kinds == ({"weight", "state"} if stage == 3 or half else {"state"})


def save_on_a_full_host(folder):
    engine = Run(models.llama, BATCHES).engine(3)
    memory = SimpleNamespace(available=1 << 40 if engine.global_rank else 0)
    with patch.object(psutil, "virtual_memory", lambda: memory), patch.object(snapshot, "host_zeros", None):
        engine.save_checkpoint(folder, asynchronous=True)
    return (folder / "latest").exists()


def test_a_copy_that_does_not_fit_makes_the_save_block(tmp_path):
    assert run_ranks(2, save_on_a_full_host, tmp_path) == [True, True]
