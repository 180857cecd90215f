"""What people write around a training loop must mean what it does in plain PyTorch, or be refused."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardwise as sw
from tests.support import models
from tests.support.models import MLP, seeded
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, SGD, Run, assert_equal, assert_identical, describe_engine
from tests.train.test_failure_cases import Matrix, Routed, refused_at_setup

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
VECTORS = models.batches(models.vector_batch)
TOKENS = models.batches(models.token_batch)
RUN = Run(MLP, VECTORS)
BF16 = {"bf16": {"enabled": True}}


def discard_a_pass(owner, model, batch, step, rank):
    """As a GAN does with what the generator's loss left in the discriminator."""
    (3 * model(**batch)).backward()
    getattr(model, owner, model).zero_grad()
    return model(**batch)


@every_stage
@pytest.mark.parametrize("owner", ["module", "optimizer"])
def test_zero_grad_discards_a_pass(stage, owner):
    Run(MLP, VECTORS, compute_loss=partial(discard_a_pass, owner)).check(2, stage)


def clear_before_each_micro_batch(model, batch, step, rank):
    model.optimizer.zero_grad()
    model.module.zero_grad()
    model.module.layers.zero_grad()
    return model(**batch)


@every_stage
def test_zero_grad_between_micro_batches_keeps_the_accumulation(stage):
    run = Run(MLP, VECTORS, compute_loss=clear_before_each_micro_batch, accumulation=2)
    assert_equal(run_ranks(2, run.train, stage), [RUN.reference()] * 2)


def ambiguous_clearing(stage):
    engine = Run(MLP, VECTORS, accumulation=2).engine(stage)
    engine.backward(engine(**VECTORS[0]))
    engine.step()
    engine.backward(engine(**VECTORS[1]))
    with pytest.raises(sw.UsageError, match="cannot separate"):
        engine.optimizer.zero_grad()
    if engine.global_rank == 1:
        engine.zero_grad()
    with pytest.raises(sw.UsageError, match="Only some ranks"):
        engine.step()


@pytest.mark.parametrize("stage", [1, 3])
def test_what_has_no_right_result_is_refused(stage):
    run_ranks(2, ambiguous_clearing, stage)


def copy_between_backward_and_step(model, batch, step, rank):
    loss = model(**batch).loss / 2
    loss.backward()
    module = getattr(model, "module", model)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        twin(**batch).loss.backward()
        twin.zero_grad()
        assert all(param.grad is None for param in twin.parameters())
    return model(**batch).loss / 2


def test_a_copy_of_the_model_has_nothing_to_do_with_the_engine():
    Run(models.large_vocabulary, TOKENS, compute_loss=copy_between_backward_and_step).check(2, 2)


def evaluate_with_other_weights(folder, model, batch, step, rank):
    """The usual way to evaluate a moving average."""
    other, backup = seeded(MLP, seed=5), []
    for param, shadow in zip(model.parameters(), other.parameters(), strict=True):
        backup.append(param.data)
        param.data = shadow.data.clone()
    assert_equal(model(**batch), other(**batch))
    if isinstance(model, sw.Engine):
        model.export(folder)
    for param, saved in zip(model.parameters(), backup, strict=True):
        param.data = saved
    return model(**batch)


@every_stage
def test_weights_may_be_swapped_out_and_back(stage, tmp_path):
    Run(MLP, VECTORS, compute_loss=partial(evaluate_with_other_weights, tmp_path)).check(2, stage, "deferred")


def edit_an_old_view():
    engine = RUN.engine(3)
    old = engine.module.layers[0].weight.data
    RUN.step(engine, 0)
    expected = describe_engine(engine)
    old.mul_(2)
    expected["weights"]["layers.0.weight"] *= 2
    assert_identical(describe_engine(engine), expected)


def test_an_edit_of_an_old_view_does_not_undo_the_update():
    run_ranks(2, edit_an_old_view)


def largest_weight_after_clamping(stage):
    run = Run(MLP, VECTORS, config=BF16)
    engine = run.engine(stage)
    for param in engine.parameters():
        param.data.clamp_(-0.01, 0.01)
    run.step(engine, 0)
    return max(param.abs().max().item() for param in engine.parameters())


@every_stage
def test_an_edit_through_data_survives_the_next_update_in_16_bits(stage):
    assert max(run_ranks(2, largest_weight_after_clamping, stage)) < 0.021  # the clamp, and one step of Adam


def gradients_outside_the_engine(stage):
    engine, seen = Run(MLP, VECTORS, accumulation=3).engine(stage), []
    for param in engine.parameters():
        param.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.clone()))
    x, plain_x, plain = (*(VECTORS[0]["x"].clone().requires_grad_() for _ in range(2)), seeded(MLP))
    engine.backward(engine(x, VECTORS[0]["y"]))
    (plain(plain_x, VECTORS[0]["y"]) / 3).backward()
    assert_equal(x.grad, plain_x.grad)
    by_size = partial(sorted, key=torch.numel)
    assert_equal(by_size(seen), by_size(param.grad for param in plain.parameters()))


@every_stage
def test_inputs_and_hooks_see_the_gradient_of_the_divided_loss(stage):
    run_ranks(2, gradients_outside_the_engine, stage)


def norm_of_a_tiny_loss():
    run = Run(MLP, VECTORS, config={"torch_autocast": {"enabled": True, "dtype": "float16"}})
    run.compute_loss = lambda model, batch, *_: 1e-7 * model(**batch)
    return run.step(run.engine(3), 0) / 1e-7


def test_autocast_to_fp16_scales_the_loss():
    assert run_ranks(2, norm_of_a_tiny_loss) == pytest.approx([RUN.reference()["norms"][0].item()] * 2, rel=0.01)


def add_groups_late(stage):
    """With no stage, in plain PyTorch. Each rank lists the new group in another order, and one skips a pass."""
    model, rank = seeded(MLP), 0 if stage is None else dist.get_rank()
    first, *others = model.parameters()
    optimizer = SGD([first])
    engine = None if stage is None else Run(MLP, VECTORS, lambda _: optimizer).engine(stage, model)
    for step, batch in enumerate(VECTORS):
        if step == 1:
            optimizer.add_param_group({"params": others[::-1] if rank else others})
        if engine is None:
            (model(**batch) / (2 if step == 1 else 1)).backward()
            optimizer.step()
            model.zero_grad()
        else:
            if step != 1 or rank == 0:
                engine.backward(engine(**batch))
            engine.step()
    return [param.detach().clone().numpy() for param in model.parameters()]


@every_stage
def test_a_group_may_be_added_later(stage):
    assert_equal(run_ranks(2, add_groups_late, stage), [add_groups_late(None)] * 2)


class GrowingRate(torch.optim.Optimizer):
    """Starts with tiny steps, and learns one rate from all its gradients, as the parameter-free optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"rate": 1e-9})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["rate"] * p.grad
                group["rate"] *= 1 + p.grad.abs().mean().sqrt().item() / 4


def test_an_optimizer_that_adapts_one_rate_is_refused_on_shards():
    run_ranks(2, refused_at_setup, Run(Matrix, VECTORS, GrowingRate), 2)


def use_torch_distributed_in_between():
    rank = dist.get_rank()
    engine = Run(Routed, VECTORS).engine(3)
    with torch.no_grad():
        for _ in range(1 + 2 * rank):
            engine(**VECTORS[0], route=[rank])
        engine.barrier()
        dist.barrier()
        norm = engine.module.heads[0].weight.norm()  # which one rank still has at hand, and the other has not
        dist.barrier()
        assert norm == seeded(Routed).heads[0].weight.norm()
        with sw.zero.GatheredParameters(engine.module.trunk.parameters()):
            if rank == 0:
                engine.module.trunk(VECTORS[0]["x"])
            dist.barrier()


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_the_users_own_collectives_do_not_hang(transport):
    run_ranks(2, use_torch_distributed_in_between, transport=transport)


def drop_the_engine(stage):
    engine = RUN.engine(stage)
    RUN.step(engine, 0)
    model, references = engine.module, [weakref.ref(engine.zero), weakref.ref(engine.optimizer)]
    del engine
    gc.collect()
    assert_equal(sw.utils.safe_get_full_fp32_param(model.layers[0].bias), model.layers[0].bias.detach())
    del model
    gc.collect()
    return [reference() is None for reference in references]


@pytest.mark.parametrize("stage", [2, 3])
def test_an_engine_is_freed_with_its_model(stage):
    assert run_ranks(2, drop_the_engine, stage) == [[True, True]] * 2


def initialize_again_with_one_optimizer():
    model = seeded(MLP)
    optimizer = SGD(model.parameters())
    run = Run(MLP, VECTORS, lambda _: optimizer)
    run.engine(2, model)
    engine = run.engine(2, model)
    return describe_engine(engine, [run.step(engine, step) for step in range(3)])


def test_an_optimizer_may_serve_a_second_engine():
    assert_equal(run_ranks(2, initialize_again_with_one_optimizer), [Run(MLP, VECTORS, SGD).reference()] * 2)


def layers_of(model):
    return getattr(model, "module", model).layers


def selectively_checkpointed(model, batch, step, rank):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    prediction = checkpoint(layers_of(model), batch["x"], use_reentrant=False, context_fn=contexts)
    return nn.functional.mse_loss(prediction, batch["y"])


def vectorized(model, batch, step, rank):
    slopes = torch.func.vmap(torch.func.jacrev(layers_of(model)))(batch["x"])
    return nn.functional.mse_loss(torch.func.vmap(layers_of(model))(batch["x"]), batch["y"]) + slopes.square().mean()


@pytest.mark.parametrize("compute_loss", [selectively_checkpointed, vectorized])
def test_torchs_transforms_at_stage_3(compute_loss):
    Run(MLP, VECTORS, compute_loss=compute_loss).check(2, 3)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(models.VOCABULARY, 4), nn.Linear(4, models.VOCABULARY)
        self.blocks, self.head.weight = nn.Sequential(nn.Linear(4, 4)), self.table.weight

    def forward(self, input_ids, labels):
        return nn.functional.cross_entropy(self.head(self.blocks(self.table(input_ids))).mT, labels)


def in_one_graph(model, batch, step, rank):
    return torch.compile(getattr(model, "module", model), backend="aot_eager", fullgraph=True)(**batch)


def test_below_stage_3_the_whole_model_compiles():
    Run(Tied, TOKENS, compute_loss=in_one_graph).check(2, 2)


def buffer_dtypes():
    model = nn.ModuleDict({"freq_encoder": nn.BatchNorm1d(3), "property": nn.BatchNorm1d(3), "rope": nn.Module()})
    model.rope.register_buffer("cos", torch.ones(3))
    model.register_buffer("inv_freq", torch.ones(3))
    Run(MLP, VECTORS, ADAMW, config=BF16).engine(3, model)
    return {name for name, buffer in model.named_buffers() if buffer.dtype == torch.float32}


def test_only_rotary_tables_stay_in_fp32():
    assert run_ranks(1, buffer_dtypes) == [{"inv_freq", "rope.cos"}]


def first_batches(seed):
    config = {"train_batch_size": 8}
    engine, _, loader, _ = sw.initialize(
        model=MLP(), config=config, training_data=range(64), collate_fn=tuple, seed=seed
    )
    return next(iter(loader)), next(iter(engine.deepspeed_io(range(64))))


def test_loaders_take_the_seed_and_collate_fn_of_initialize():
    [(first, again)], [(other, _)] = run_ranks(1, first_batches, 0), run_ranks(1, first_batches, 1)
    assert first == again != other
