"""The places that state can be offloaded to, with buffers so small that tiny models are streamed in many pieces."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch

from shardwise.train.offload import host, swap, swapper
from shardwise.train.offload.tensor import Offloaded
from tests.support.training import describe_engine

# The devices of offload_optimizer and offload_param. With "gpu", the ranks' memory is taken to be apart from the
# host's, so that all copies are made that a GPU needs.
PLACES = {
    "none": ("none", "none"),
    "disk": ("nvme", "nvme"),
    "optimizer on disk": ("nvme", "none"),
    "weights on disk": ("none", "nvme"),
    "host": ("cpu", "cpu"),
    "gpu": ("none", "none"),
    "gpu, host": ("cpu", "cpu"),
    "gpu, optimizer on host": ("cpu", "none"),
    "gpu, weights on host": ("none", "cpu"),
    "gpu, disk": ("nvme", "nvme"),
    "gpu, host and disk": ("cpu", "nvme"),
}


def zero_block(stage, place, folder):
    optimizer, weights = PLACES[place]
    return {
        "stage": stage,
        "offload_optimizer": {"device": optimizer, "nvme_path": str(folder)},
        "offload_param": {"device": weights if stage == 3 else "none", "nvme_path": str(folder)},
    }


def engine_in(place, run, stage, folder, model=None, **options):
    zero = zero_block(stage, place, folder) | run.config.get("zero_optimization", {})
    return replace(run, config=run.config | {"zero_optimization": zero}).engine(stage, model, **options)


@contextmanager
def streaming(place, batch_bytes=64 << 10):
    """Buffers come poisoned and transfers late, so that a missing read or wait shows."""
    take, move = host.SwapBuffers.take, swap._move

    def late(*args):
        time.sleep(0.0005)
        move(*args)

    with ExitStack() as stack:
        stack.enter_context(
            patch.multiple(swapper, BATCH_BYTES=batch_bytes, AHEAD_BYTES=2 * batch_bytes, BEHIND_BYTES=2 * batch_bytes)
        )
        stack.enter_context(patch.object(host.SwapBuffers, "take", lambda pool, size: take(pool, size).fill_(255)))
        stack.enter_context(patch.object(swap, "_move", late))
        if place.startswith("gpu"):
            stack.enter_context(patch.object(swapper, "is_apart", lambda device: True))
        yield


def train(run, engine):
    return describe_engine(engine, [run.step(engine, step) for step in range(len(run.batches))])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def offloaded_kinds(engine):
    """Which of the engine's shards are offloaded. Each kind must be so throughout, or not at all."""
    params = list(engine.zero.params.values())
    with engine.zero.state_as_shards():
        states = [(sharded, dict(engine.optimizer.state.get(sharded.param, {}))) for sharded in params]
    kinds = {
        "weights": [sharded.working for sharded in params],
        "masters": [sharded.master for sharded in params if sharded.trained and sharded.needs_separate_master],
        "gradients": [sharded.grad for sharded in params if sharded.trained],
        "state": [
            v for sharded, state in states for v in state.values() if getattr(v, "shape", 0) == sharded.kept_shape
        ],
    }
    found = {kind: {isinstance(each, Offloaded) for each in tensors if each.numel()} for kind, tensors in kinds.items()}
    assert all(len(answers) <= 1 for answers in found.values()), found
    return {kind: answers.pop() for kind, answers in found.items() if answers}


def check_placed(engine, place):
    away = {"nvme", "cpu"} if place.startswith("gpu") or engine.device.type == "cuda" else {"nvme"}
    optimizer, weights = (device in away for device in PLACES[place])
    for kind, offloaded in offloaded_kinds(engine).items():
        assert offloaded == (weights and engine.zero_optimization_stage() == 3 if kind == "weights" else optimizer), (
            kind
        )


def compare_places(run, stage, places, folder, act=train):
    """On a rank. `act(run, engine)` must give the same bits wherever the state is."""
    expected = act(run, engine_in("none", run, stage, folder))
    for place in places:
        with streaming(place):
            engine = engine_in(place, run, stage, folder)
            assert_same(act(run, engine), expected)
            check_placed(engine, place)
    return expected
