"""Training with offload gives the bits that training without it gives."""

import os
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn, optim

import shardwise as sw
from shardwise.kernels import native
from shardwise.train.optim.optimizers import Lion
from tests.support import models
from tests.support.adapters import adapted
from tests.support.models import batches
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, SGD, Run, assert_equal, call_model, describe_engine, rows_of
from tests.train.offload.support import PLACES, assert_same, compare_places, engine_in, streaming, train

BF16 = {"bf16": {"enabled": True}}
BOTH = ["disk", "gpu, host"]
EVERYWHERE = [place for place in PLACES if place != "none"]
exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


class Odd(nn.Module):
    """A weight of several batches, a scalar, a frozen layer, one that is never used and one that only sometimes is."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 151), nn.Tanh(), nn.Linear(151, 131), nn.Tanh(), nn.Linear(131, 3))
        self.layers[0].requires_grad_(False)
        self.never, self.sometimes, self.gain = nn.Linear(2, 2), nn.Linear(3, 3), nn.Parameter(torch.tensor(1.5))
        self.to(dtype)

    def forward(self, x, y, detour=False):
        prediction = self.layers(x.to(self.gain.dtype)) * self.gain
        return nn.functional.mse_loss((self.sometimes(prediction) if detour else prediction).float(), y)


def with_detours(model, batch, step, rank):
    return model(**batch, detour=step == 1 and rank == 0)


def odd_run(**changes):
    return Run(Odd, batches(models.vector_batch), **{"compute_loss": with_detours, "clipping": 0.1, **changes})


@pytest.mark.parametrize(
    ("stage", "config"),
    [(0, BF16), (1, {}), (2, BF16), (3, {}), *map(exhaustive, range(4), [{}, BF16, {}, BF16])],
)
def test_every_stage_with_accumulation_and_clipping(stage, config, tmp_path):
    run_ranks(2, compare_places, odd_run(accumulation=2, config=config), stage, BOTH, tmp_path)


@pytest.mark.parametrize("world", [1, exhaustive(3)])
@pytest.mark.parametrize("config", [exhaustive({}), BF16], ids=["fp32", "bf16"])
def test_every_place(world, config, tmp_path):
    run_ranks(world, compare_places, odd_run(config=config), 3, EVERYWHERE, tmp_path)


@pytest.mark.parametrize("stage", [3, exhaustive(0), exhaustive(2)])
@pytest.mark.parametrize("transport", ["deferred", exhaustive("gloo"), exhaustive("packed")])
def test_transports_that_work_in_the_background(stage, transport, tmp_path):
    run = odd_run(accumulation=2, compute_loss=call_model)
    run_ranks(2, compare_places, run, stage, BOTH, tmp_path, transport=transport)


def manual_accumulation(run, engine):
    norms = []
    for batch in run.batches:
        for index in range(4):
            engine.backward(engine(**rows_of(batch, 2 * index + engine.data_rank, 8)) / 4)
        engine.step()
        norms.append(engine.get_global_grad_norm())
    return describe_engine(engine, norms)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("manual", [False, True])
def test_accumulation_loses_no_micro_batch(stage, manual, tmp_path):
    run = Run(models.MLP, batches(models.vector_batch, rows=16), accumulation=1 if manual else 4, clipping=0.1)
    act = manual_accumulation if manual else train
    for result in run_ranks(2, compare_places, run, stage, ["disk"], tmp_path, act):
        assert_equal(result, run.reference())


class Normalized(optim.Optimizer):
    """Cannot be stepped in parts: it counts its steps once for all, and scales by the norm of all gradients."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0})

    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        params = [param for param in group["params"] if param.grad is not None]
        norm = sum(param.grad.square().sum() for param in params).sqrt()
        for param in params:
            state = self.state[param]
            if not state:
                state.update(mean=torch.zeros_like(param), last=param.grad.clone())
            state["mean"].lerp_(param.grad + state["last"], 1 / group["count"])
            state["last"] = param.grad.clone()
            param.data.sub_(state["mean"] / norm, alpha=group["lr"])


def hooked_adam(params):
    def halve(optimizer, *_):
        for param in optimizer.param_groups[0]["params"]:
            if param.grad is not None:
                param.grad.mul_(0.5)

    optimizer = ADAMW(params)
    optimizer.register_step_pre_hook(halve)
    return optimizer


def two_groups(params):
    params = list(params)
    return ADAMW([{"params": params[::2], "lr": 0.1}, {"params": params[1::2], "weight_decay": 0.0}])


OPTIMIZERS = {
    "sgd": SGD,
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5),
    "own": Normalized,
    "groups": two_groups,
}
MORE_OPTIMIZERS = {
    "lion": Lion,
    "adafactor": optim.Adafactor,
    "hooked": hooked_adam,
    **{cls.__name__: cls for cls in (optim.ASGD, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adadelta, optim.Rprop)},
    "l2": partial(optim.Adam, weight_decay=0.1),
    "plain sgd": partial(optim.SGD, lr=0.1),
    "rmsprop": partial(optim.RMSprop, centered=True, momentum=0.5, foreach=True),
    "amsgrad": partial(optim.AdamW, amsgrad=True, fused=True),
}


@pytest.mark.parametrize("name", [*OPTIMIZERS, *map(exhaustive, MORE_OPTIMIZERS)])
@pytest.mark.parametrize(("stage", "config"), [(3, {}), exhaustive(1, BF16), exhaustive(3, BF16), exhaustive(0, {})])
def test_optimizers(name, stage, config, tmp_path):
    run = odd_run(make_optimizer=(OPTIMIZERS | MORE_OPTIMIZERS)[name], config=config)
    run_ranks(1 if name in ("own", "adafactor") else 2, compare_places, run, stage, BOTH, tmp_path)


def overflowing(model, batch, step, rank):
    return model(**batch) * (torch.inf if step == 1 and rank == 1 else 1)


def train_and_count_skips(run, engine):
    return train(run, engine) | {"skipped": engine.skipped_steps}


def test_fp16_skips_a_step(tmp_path):
    run = odd_run(compute_loss=overflowing, config={"fp16": {"enabled": True, "initial_scale_power": 8}})
    for result in run_ranks(2, compare_places, run, 3, BOTH, tmp_path, train_and_count_skips):
        assert result["skipped"] == 1


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 3, dtype=torch.complex64)

    def forward(self, x, y):
        return (self.layer(x.to(torch.complex64)) - y).abs().mean()


def thawing(model, batch, step, rank):
    model.layers[0].requires_grad_(step > 0)
    return model(**batch)


def checkpointed_llama():
    model = models.large_vocabulary()
    model.gradient_checkpointing_enable()
    return model


def tokens_run(make_model, **changes):
    return Run(make_model, batches(models.token_batch, steps=2), clipping=0.1, **changes)


MOQ = {"quantize_training": {"enabled": True, "quantize_bits": {"start_bits": 6, "target_bits": 4}}}
MOQ["quantize_training"]["quantize_schedule"] = {"quantize_period": 1, "schedule_offset": 0}
RUNS = {
    "thawed": (2, odd_run(compute_loss=thawing, config=BF16)),
    "tied and recomputed": (2, tokens_run(checkpointed_llama)),
    "lora": (2, tokens_run(adapted, config=BF16)),
    "moq": (2, tokens_run(models.llama, config=MOQ)),
    "hybrid": (2, odd_run(accumulation=2, config={"zero_optimization": {"mics_shard_size": 1}})),
}
MORE_RUNS = {
    "tensor-parallel": (2, tokens_run(models.llama, tensor_size=2)),
    "complex": (2, Run(Complex, batches(models.vector_batch))),
    "float64": (2, replace(odd_run(), make_model=partial(Odd, torch.float64))),
    "tensor-parallel and sharded": (4, tokens_run(models.gpt2, tensor_size=2, config=BF16)),
    "hybrid and sharded": (4, odd_run(config={"zero_optimization": {"mics_shard_size": 2}})),
    "moq in bf16": (2, tokens_run(models.llama, config=MOQ | BF16)),
    "autocast": (2, tokens_run(models.llama, config={"torch_autocast": {"enabled": True}})),
    "experts": (3, tokens_run(models.mixtral)),
}


@pytest.mark.parametrize("stage", [3, exhaustive(0), exhaustive(2)])
@pytest.mark.parametrize("name", [*RUNS, *map(exhaustive, MORE_RUNS)])
def test_other_features(name, stage, tmp_path):
    world, run = (RUNS | MORE_RUNS)[name]
    run_ranks(world, compare_places, run, stage, BOTH, tmp_path)


def without_native_code(folder):
    run = odd_run(config=BF16)
    native_result = train(run, run.engine(2))
    native.library.cache_clear()
    try:
        with patch.dict(os.environ, SHARDWISE_KERNELS="torch"):
            result = compare_places(run, 2, BOTH, folder)
    finally:
        native.library.cache_clear()
    assert_equal(result, native_result)


def test_needs_no_compiler(tmp_path):
    run_ranks(1, without_native_code, tmp_path)


def initial_weights(place, folder):
    with sw.OnDevice(dtype=torch.float32):
        model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    with streaming(place):
        return describe_engine(engine_in(place, odd_run(), 3, folder, model, seed=5))["weights"]


def test_initial_values_depend_on_neither_ranks_nor_offload(tmp_path):
    (expected,) = run_ranks(1, initial_weights, "none", tmp_path)
    first, second = expected["0.weight"], expected["1.weight"]
    assert not torch.equal(*first.chunk(2))
    assert not torch.equal(first, second)
    for world in (1, 2):
        assert_same(run_ranks(world, initial_weights, "disk", tmp_path)[-1], expected)


def compare_on_gpu(run, stage, folder):
    """Adam runs on the host, which rounds differently from the device."""
    expected = train(run, run.engine(stage))
    for place in ("host", "disk", "weights on disk"):
        with streaming(place):
            assert_equal(train(run, engine_in(place, run, stage, folder)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("make_optimizer", [ADAMW, SGD])
def test_on_a_gpu(stage, make_optimizer, tmp_path):
    run = odd_run(accumulation=2, make_optimizer=make_optimizer)
    run_ranks(min(2, torch.cuda.device_count()), compare_on_gpu, run, stage, tmp_path, device="cuda")
