"""16-bit training against a plain loop that keeps fp32 master weights by hand."""

import copy

import pytest
import torch

import shardwise as sw
from tests.support import models
from tests.support.models import MLP, seeded
from tests.support.ranks import run_ranks
from tests.support.training import SGD, Run, assert_equal, assert_identical, describe, rows_of

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
VECTORS = models.batches(models.vector_batch)
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6}}
BF16 = {"bf16": {"enabled": True}}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}


def with_masters_by_hand(run, dtype, loss_scale):
    master = seeded(run.make_model)
    optimizer, norms = run.make_optimizer(master.parameters()), []
    for batch in run.batches:
        for index in range(4):
            working = copy.deepcopy(master).to(dtype)
            loss = working(**rows_of(batch, index, 4)) * loss_scale
            for param, grad in zip(master.parameters(), torch.autograd.grad(loss, working.parameters()), strict=True):
                param.grad = grad.float() / (4 * loss_scale) + (0 if param.grad is None else param.grad)
        norms.append(torch.nn.utils.clip_grad_norm_(master.parameters(), run.clipping).item())
        optimizer.step()
        optimizer.zero_grad()
    return describe(master, optimizer, norms, torch.Tensor.detach, lambda p, key: optimizer.state[p][key])


@every_stage
@pytest.mark.parametrize("options", [{}, {"make_optimizer": SGD}], ids=["AdamW", "SGD"])
@pytest.mark.parametrize(("config", "dtype", "loss_scale"), [(BF16, torch.bfloat16, 1), (FP16, torch.float16, 32)])
def test_master_weights_follow_a_plain_mixed_precision_loop(stage, options, config, dtype, loss_scale):
    run = Run(MLP, VECTORS, accumulation=2, clipping=0.3, config=config | FP32_SUMS, **options)
    assert_equal(run_ranks(2, run.train, stage), [with_masters_by_hand(run, dtype, loss_scale)] * 2)


def autocast_loss(model, batch, step, rank):
    with torch.autocast("cpu", torch.bfloat16):
        return model(**batch)


@every_stage
def test_autocast(stage):
    Run(MLP, VECTORS, compute_loss=autocast_loss, in_turn=True).check(2, stage, "deferred")


def test_autocast_from_the_config():
    run = Run(MLP, VECTORS, config={"torch_autocast": {"enabled": True, "dtype": "bfloat16"}})
    expected = Run(MLP, VECTORS, compute_loss=autocast_loss, in_turn=True).reference(2)
    assert_equal(run_ranks(2, run.train, 3), [expected] * 2)


def scales_and_skips():
    run = Run(MLP, VECTORS, config={"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}})
    engine = run.engine(3)
    while not engine.was_step_applied():
        norm = run.step(engine, 0)
    engine(**VECTORS[0]).backward()
    with pytest.raises(sw.UsageError, match="must be scaled"):
        engine.step()
    return norm, engine.optimizer.loss_scale, engine.skipped_steps


def test_the_loss_scale_falls_until_the_gradients_fit():
    for norm, scale, skipped in run_ranks(2, scales_and_skips):
        assert skipped > 0
        assert scale == 2 ** (20 - skipped)
        assert norm == pytest.approx(Run(MLP, VECTORS).reference()["norms"][0].item(), rel=5e-3)


def cast_models(stage):
    llama = Run(models.llama, models.batches(models.token_batch), config=BF16)
    engine = llama.engine(stage)
    assert {param.dtype for param in engine.parameters()} == {torch.bfloat16}
    assert_identical(engine.module.model.rotary_emb.inv_freq, models.llama().model.rotary_emb.inv_freq)
    images = [{**batch, "images": batch["images"].bfloat16()} for batch in models.batches(models.image_batch)]
    resnet = Run(models.ResNet, images, config=BF16)
    return llama.step(engine, 0), resnet.step(resnet.engine(stage), 0)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_cast_model_keeps_its_rotary_table_and_trains(stage):
    llama = Run(models.llama, models.batches(models.token_batch)).reference()
    resnet = Run(models.ResNet, models.batches(models.image_batch), in_turn=True).reference(2)
    for norms in run_ranks(2, cast_models, stage):
        assert norms == pytest.approx((llama["norms"][0].item(), resnet["norms"][0].item()), rel=0.05)
