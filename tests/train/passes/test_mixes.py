"""Any mix of `compile`, `fused_loss`, `recompute` and `offload_activations` gives plain PyTorch's weights."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch

import shardwise as sw
from shardwise.train.offload import swapper
from shardwise.train.passes import host_activations
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal
from tests.support.turns import extra, in_turns
from tests.train.passes.support import MODELS, check, make_run, train_watched

MESHES = [(2, 1, 3), (2, 2, 3), (2, 1, 1), (1, 1, 0), (4, 2, 2)]  # ranks, tensor size, stage


@pytest.mark.parametrize(
    ("name", "ranks", "tensor_size", "stage", "recompute"), list(in_turns(MODELS, MESHES, ["selective", "full"]))
)
def test_fused_and_recomputed(name, ranks, tensor_size, stage, recompute):
    said, _ = check(make_run(name, 3, tensor_size, fused_loss=True, recompute=recompute), ranks, stage, "deferred")
    assert said == []


@pytest.mark.parametrize(
    ("name", "ranks", "tensor_size", "stage", "recompute", "graphs"),
    [
        ("llama", 2, 1, 3, "selective", 1),
        ("lora", 2, 2, 3, "full", 2),  # the first block's input needs no gradient
        extra("llama", 2, 2, 1, "none", 1),
        extra("llama", 4, 2, 3, "selective", 1),
        extra("gemma2", 2, 1, 2, "full", 1),  # its layers differ only in their masks, which are inputs
        extra("granite", 1, 1, 0, "none", 1),
        extra("lora", 2, 1, 3, "none", 2),
    ],
)
def test_compiled_for_20_steps(name, ranks, tensor_size, stage, recompute, graphs):
    run = make_run(name, 20, tensor_size, compile=True, fused_loss=True, recompute=recompute)
    assert check(run, ranks, stage) == ([], graphs)


def test_a_compiled_mixture_of_experts_keeps_its_balance_loss():
    said, _ = check(make_run("mixtral", compile=True, fused_loss=True, recompute="selective"), 2, 3)
    assert len(said) <= 1


@pytest.mark.parametrize("device", [extra("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recompute", ["none", "selective"])
def test_with_inductor(recompute, device):
    run = make_run("llama", compile=True, fused_loss=True, recompute=recompute, offload_activations=device == "cuda")
    assert check(run, 1 if device == "cuda" else 2, 3, backend="inductor", device=device)[0] == []


def with_a_host(run, stage):
    """As on a GPU, but for the streams."""
    fetch, fetched = host_activations.OnHost.fetch, []

    def counted(moved):
        fetched.append((tensor := fetch(moved)).is_floating_point())  # a compiled block also saves the random state
        return tensor

    with ExitStack() as stack:
        stack.enter_context(patch.object(swapper, "is_apart", lambda device: True))
        stack.enter_context(patch.object(host_activations, "SMALLEST", 1))
        stack.enter_context(patch.object(host_activations.OnHost, "fetch", counted))
        return train_watched(run, stage, "aot_eager")[0], sum(fetched)


@pytest.mark.parametrize(("recompute", "compiled"), list(in_turns(["full", "selective", "none"], [False, False, True])))
def test_activations_go_to_the_host_and_come_back(recompute, compiled):
    run = make_run("llama", recompute=recompute, offload_activations=True, compile=compiled)
    passes = 2 * 2 * len(run.batches)  # of a block
    for result, fetches in run_ranks(2, with_a_host, run, 3):
        assert_equal(result, run.reference(2))
        assert fetches == passes if recompute == "full" else fetches > 4 * passes


def test_keys_with_nothing_to_act_on_are_reported_once(caplog):
    keys = {"offload_activations": True, "fused_loss": True}
    sw.initialize(model=models.MLP(), config={"train_batch_size": 1, "shardwise": keys})
    (line,) = caplog.messages
    assert "shardwise.fused_loss (" in line
    assert ("shardwise.offload_activations (" in line) != torch.cuda.is_available()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"recompute": "some"}, "'shardwise.recompute' is 'some'. It should be 'none', 'selective' or 'full'"),
        ({"recompute": True}, "'shardwise.recompute' is"),
        ({"compile": "fast"}, "'shardwise.compile' is 'fast'"),
        ({"fused_los": True}, "Did you mean 'fused_loss'|Did you mean 'shardwise.fused_loss'"),
        ({"optimizer_state": "int4"}, "'shardwise.optimizer_state' is 'int4'"),
        ({"optimizer_state": "int8"}, "the optimizer is SGD"),
    ],
)
def test_a_bad_value_is_refused_before_the_first_step(keys, message):
    config = {"train_batch_size": 1, "optimizer": {"type": "SGD"}, "shardwise": keys}
    with pytest.raises(sw.ConfigError, match=message):
        sw.initialize(model=models.MLP(), config=config)
