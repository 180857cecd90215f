"""What only a GPU job meets, held by counting operators and with stubs."""

import sys
import threading
import time
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm import get_mesh, world
from shardwise.comm.transports import connecting
from shardwise.comm.transports.base import Gather, Reduce
from shardwise.comm.transports.process_group import Bucketed
from shardwise.compat.api import collectives
from shardwise.config import load_config
from tests.support.operators import Counting
from tests.support.ranks import run_ranks


def operations_of_a_block(weights, accumulate):
    """Its two all-gathers and its reduce-scatter."""
    transport = Bucketed(dist.group.WORLD, SimpleNamespace(watching=nullcontext), torch.device("cpu"))
    wholes, shards = torch.ones(weights, 64).bfloat16().unbind(), torch.ones(weights, 32).bfloat16().unbind()
    sums = torch.zeros(weights, 32).unbind()
    with Counting() as counting:
        for _ in range(2):
            transport.all_gather([Gather(*pair, 32) for pair in zip(shards, wholes, strict=True)]).wait()
        items = [Reduce(*pair, 32, 64, torch.bfloat16, accumulate) for pair in zip(wholes, sums, strict=True)]
        transport.reduce_scatter(items, 0.5).wait()
    assert torch.stack(sums).eq(1).all()
    return counting.operations.total()


@pytest.mark.parametrize(("weights", "accumulate"), [(9, False), (40, True)])
def test_a_block_moves_in_a_few_operations_however_many_weights_it_has(weights, accumulate):
    assert max(run_ranks(2, operations_of_a_block, weights, accumulate)) <= 10 + 1  # gloo copies its sum out


def test_gradients_are_summed_in_fp32_unless_the_config_says_otherwise():
    config = {"train_batch_size": 1, "bf16": {"enabled": True}}
    chosen = (load_config(config | extra, 1) for extra in ({}, {"communication_data_type": "bf16"}))
    assert [each.communicate_in_fp32 for each in chosen] == [True, False]


@pytest.mark.parametrize(("name", "value"), [("SLURM_GPU_BIND", "single:1"), ("SLURM_NTASKS_PER_GPU", "1")])
def test_a_rank_that_slurm_shows_one_gpu_takes_it(name, value, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    cuda = {"is_available": lambda: True, "device_count": lambda: 1, "current_device": lambda: 0, "set_device": Mock()}
    with patch.multiple(torch.cuda, **cuda), patch.object(dist, "is_initialized", lambda: False):
        with pytest.raises(sw.ConfigError, match="Local rank 1 has no GPU"):
            world.choose_device()
        monkeypatch.setenv(name, value)
        assert world.choose_device() == torch.device("cuda", 0)


@pytest.mark.parametrize(("has_ended", "timeout"), [(True, 60), (False, 0.05)])
def test_a_first_collective_that_never_returns_is_given_up(has_ended, timeout):
    peers = SimpleNamespace(rank=0, size=2, timeout=timeout, has_ended=lambda rank: has_ended)
    peers.lost, never = lambda timed_out, detail: sw.RankError(f"timed out: {timed_out}"), threading.Event()
    with patch.object(connecting, "_LOOK_SECONDS", 0.01), pytest.raises(sw.RankError, match=f"{not has_ended}"):
        connecting._finish_in_time(never.wait, peers)
    never.set()


@pytest.mark.parametrize("outcome", ["quick", "stuck", "after an exception"])
def test_a_gpu_job_destroys_its_groups_and_never_waits_for_that_without_end(outcome, monkeypatch):
    calls, released = [], threading.Event()
    monkeypatch.setattr(world, "_leave", lambda: calls.append(1) or outcome == "quick" or released.wait())
    monkeypatch.setattr(world, "_LEAVING_SECONDS", 0.2 if outcome == "stuck" else 60)
    monkeypatch.delattr(sys, "last_value", raising=False)
    if outcome == "after an exception":
        monkeypatch.setattr(sys, "last_value", RuntimeError(), raising=False)
    world._leaving_in_time()()
    while outcome == "stuck" and not calls:
        time.sleep(0.01)
    released.set()
    assert calls == [1] * (outcome != "after an exception")


def collective_in_a_hook_on_another_thread():
    weight, labels = torch.ones(1, requires_grad=True), Counter()
    weight.register_hook(collectives.all_reduce)
    with patch.object(type(get_mesh()), "barrier", lambda mesh, label: labels.update([label])):
        (thread := threading.Thread(target=weight.sum().backward)).start()
        thread.join()
    return labels


def test_a_scripts_collective_in_a_backward_hook_is_matched_with_ours():
    assert run_ranks(2, collective_in_a_hook_on_another_thread) == [{"torch.distributed.all_reduce": 1}] * 2
    assert hasattr(collectives, "reduce_scatter_single") == hasattr(dist, "reduce_scatter_single")
