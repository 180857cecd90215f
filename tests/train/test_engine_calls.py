"""The engine's calls around the main loop, and access to whole tensors."""

import copy
import warnings

import pytest
import torch
from torch.optim.lr_scheduler import StepLR

import shardwise as sw
from tests.support import models
from tests.support.models import MLP, seeded
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, SGD, Run, assert_equal, assert_identical, describe_engine, rows_of

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
VECTORS = models.batches(models.vector_batch)
RUN = Run(MLP, VECTORS)


def halving(optimizer):
    return StepLR(optimizer, 1, gamma=0.5)


def train_from_config(stage):
    params = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
    config = {"train_batch_size": 12, "gradient_accumulation_steps": 2, "zero_optimization": {"stage": stage}}
    config |= {"optimizer": {"type": "Adam", "params": params}, "gradient_clipping": 0}
    data = [{key: value[row] for key, value in VECTORS[0].items()} for row in range(12)]
    engine, optimizer, loader, scheduler = sw.initialize(
        model=seeded(MLP), config=config, training_data=data, lr_scheduler=halving
    )
    assert (engine.optimizer, engine.lr_scheduler) == (optimizer, scheduler)
    boundaries = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for batch in (batch for _ in range(3) for batch in loader):
            loss = engine(**batch)
            assert engine.backward(loss) == loss / 2
            boundaries.append(engine.is_gradient_accumulation_boundary())
            engine.step()
    assert boundaries == [False, True] * 3
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (3, 6, 36)
    assert engine.get_lr() == [0.01 / 8]
    assert len(optimizer.state_dict()["state"]) == 4
    with pytest.raises(sw.UsageError, match=r"engine\.step"):
        optimizer.step()
    return describe_engine(engine)["weights"]


@every_stage
def test_optimizer_from_the_config_with_the_users_scheduler_and_data(stage):
    model = seeded(MLP)
    scheduler = halving(optimizer := ADAMW(model.parameters()))
    for _ in range(3):
        model(**VECTORS[0]).backward()
        for advance in (optimizer.step, optimizer.zero_grad, scheduler.step):
            advance()
    assert_equal(run_ranks(2, train_from_config, stage), [dict(model.named_parameters())] * 2)


def train_as_the_trainer_does(stage):
    """It scales the loss itself, names the boundaries, and steps only at them."""
    engine, norms = Run(MLP, VECTORS, accumulation=3).engine(stage), []
    engine.backward(engine(**VECTORS[2]))
    engine.zero_grad()
    for batch in VECTORS:
        for index in range(2):
            engine.set_gradient_accumulation_boundary(index == 1)
            engine.backward(engine(**rows_of(batch, 2 * index + engine.global_rank, 4)) / 2, scale_wrt_gas=False)
        engine.step()
        norms.append(engine.get_global_grad_norm())
    return describe_engine(engine, norms)


@every_stage
def test_explicit_boundaries(stage):
    assert_equal(run_ranks(2, train_as_the_trainer_does, stage), [RUN.reference()] * 2)


def train_after_resizing_and_holding_gradients():
    engine, norms = Run(MLP, VECTORS, config={"train_batch_size": 6}).engine(1), []
    engine.set_train_batch_size(12)
    for batch in VECTORS:
        for index in range(2):
            with engine.no_sync():
                engine.backward(engine(**rows_of(batch, 2 * index + engine.global_rank, 4)))
            assert len(engine.zero.gradients._held) == 4
            engine.step()
        norms.append(engine.get_global_grad_norm())
    return describe_engine(engine, norms)


def test_no_sync_and_a_new_batch_size():
    assert_equal(run_ranks(2, train_after_resizing_and_holding_gradients), [RUN.reference()] * 2)


def unfreeze_at_step_1(model, batch, step, rank):
    next(model.parameters()).requires_grad_(step > 0)
    return model(**batch)


def partly_frozen():
    model = MLP()
    model.layers[0].weight.requires_grad_(False)
    return model


@every_stage
def test_a_weight_may_be_unfrozen_later(stage):
    Run(partly_frozen, VECTORS, compute_loss=unfreeze_at_step_1).check(2, stage)


def continue_a_plain_run(stage):
    model = seeded(MLP)
    optimizer = ADAMW(model.parameters())
    model(**VECTORS[0]).backward()
    optimizer.step()
    engine = Run(MLP, VECTORS, lambda _: optimizer).engine(stage, model)
    return describe_engine(engine, [RUN.step(engine, step) for step in (1, 2)])


@every_stage
def test_an_optimizer_brings_its_state_along(stage):
    expected = RUN.reference()
    assert_equal(run_ranks(2, continue_a_plain_run, stage), [{**expected, "norms": expected["norms"][1:]}] * 2)


def initialize_twice():
    first = RUN.engine(2)
    engine = RUN.engine(1, first.module)
    with pytest.raises(sw.UsageError, match="destroyed"):
        first.step()
    result = describe_engine(engine, [RUN.step(engine, step) for step in range(3)])
    engine.destroy()
    engine.module(**VECTORS[0]).backward()
    assert all(param.grad is not None for param in engine.parameters())
    return result


def test_a_new_engine_takes_the_model_over():
    assert_equal(run_ranks(2, initialize_twice), [RUN.reference()] * 2)


def read_and_write_whole_tensors(stage):
    engine, plain = Run(MLP, VECTORS, SGD, accumulation=2).engine(stage), seeded(MLP)
    weight, expected = engine.module.layers[0].weight, plain.layers[0].weight
    assert sw.utils.safe_get_full_grad(weight) is None
    assert sw.utils.safe_get_full_optimizer_state(weight, "momentum_buffer") is None
    for batch in VECTORS[:2]:
        (plain(**batch) / 2).backward()
        engine.backward(engine(**rows_of(batch, engine.global_rank, 3)))
        assert_equal(sw.utils.safe_get_full_grad(weight), expected.grad)
        if not engine.is_gradient_accumulation_boundary():
            engine.step()
    new = torch.arange(91.0).view(13, 7)
    sw.utils.safe_set_full_fp32_param(weight, new)
    sw.utils.safe_set_full_grad(weight, 2 * new)
    engine.step()
    assert_equal(weight.detach(), new - 0.1 * (2 * new + 0.1 * new))
    assert_equal(sw.utils.safe_get_full_optimizer_state(weight, "momentum_buffer"), 2.1 * new)
    sw.utils.safe_set_full_optimizer_state(weight, new, "momentum_buffer")
    assert_identical(sw.utils.safe_get_full_optimizer_state(weight, "momentum_buffer"), new)
    with pytest.raises(sw.ConfigError, match="It keeps: momentum_buffer"):
        sw.utils.safe_get_full_optimizer_state(weight, "exp_avg")
    with pytest.raises(sw.ConfigError, match=r"On rank 1: layers\.0\.weight has the shape"):
        sw.utils.safe_set_full_fp32_param(weight, new.T if engine.global_rank == 1 else new)
    with pytest.raises(sw.UsageError, match="no parameter of an engine"):
        sw.utils.safe_get_full_fp32_param(expected)


@every_stage
def test_safe_getters_and_setters(stage):
    run_ranks(3, read_and_write_whole_tensors, stage, transport="deferred")


def edit_weights(stage):
    engine = Run(MLP, VECTORS, config={"bf16": {"enabled": True}}).engine(stage)
    weight = engine.module.layers[0].weight
    expected = seeded(MLP).layers[0].weight.detach().clone()
    with sw.zero.GatheredParameters(weight, modifier_rank=1):
        if engine.global_rank == 1:
            weight.data[0] = 3
    expected[0] = 3
    assert_identical(sw.utils.safe_get_full_fp32_param(weight), expected)  # the other rows are still fp32
    assert_identical(weight.detach().float(), expected.bfloat16().float())
    with torch.no_grad():
        weight[-1].fill_(5)
    expected[-1] = 5
    assert_identical(sw.utils.safe_get_full_fp32_param(weight), expected)
    other = seeded(MLP, seed=1).bfloat16()
    engine.module.load_state_dict(copy.deepcopy(other.state_dict()))
    assert_identical(engine(**VECTORS[0]), other(**VECTORS[0]))
    assert_identical(sw.utils.safe_get_full_fp32_param(weight), other.layers[0].weight.float())


@every_stage
def test_edits_reach_the_master_weights(stage):
    run_ranks(2, edit_weights, stage, transport="deferred")


def save_one_file(stage, folder):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    tokens = models.batches(models.token_batch)
    engine = Run(models.llama, tokens, config={"bf16": {"enabled": True}, "zero_optimization": zero}).engine(stage)
    assert engine.save_16bit_model(folder)
    assert RUN.engine(stage).save_16bit_model(folder, "other.bin")


@pytest.mark.parametrize("stage", [1, 3])
def test_save_16bit_model(stage, tmp_path):
    run_ranks(2, save_one_file, stage, tmp_path)
    assert_identical(torch.load(tmp_path / "pytorch_model.bin"), seeded(models.llama).bfloat16().state_dict())
    assert (tmp_path / "other.bin").exists()


def misuse(stage):
    engine = RUN.engine(stage).to("cpu")
    early = engine(**VECTORS[0])
    RUN.step(engine, 0)
    with pytest.raises(RuntimeError, match=r"updated between|modified by an inplace"):
        engine.backward(early)
    with pytest.raises(sw.UsageError, match="one number"):
        engine.backward(torch.ones(2))
    with pytest.raises(sw.UsageError, match="no optimizer"):
        sw.initialize(model=MLP(), config={"train_batch_size": 2})[0].step()


@every_stage
def test_misuse_is_an_error_and_not_a_wrong_result(stage):
    run_ranks(2, misuse, stage)


def test_with_no_launcher_the_world_is_one_rank():
    assert_equal(RUN.train(3), RUN.reference())
    assert not torch.distributed.is_initialized()
