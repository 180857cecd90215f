"""Weights, gradients and optimizer state behave as in PyTorch, in ways that drawn programs do not reach."""

import copy
import io
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise.kernels.digest import digest_on_device
from tests.support import models
from tests.support.models import MLP, loss_of, seeded
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, SGD, Run, assert_equal, assert_identical, describe_engine, rows_of

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
VECTORS = models.batches(models.vector_batch)
TOKENS = models.batches(models.token_batch)
RUN = Run(MLP, VECTORS)
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 16}}


def module_of(model):
    return getattr(model, "module", model)


def first_weight(model):
    return next(model.parameters())


def loop(run, stage, between):
    """Calls `between(model, optimizer, moment)` around each backward pass. With no stage, in plain PyTorch."""
    if stage is None:
        model = seeded(run.make_model)
        optimizer, rank, ranks = run.make_optimizer(run.group_parameters(model)), 0, 1
    else:
        engine = run.engine(stage)
        model, optimizer, rank, ranks = engine.module, engine.optimizer, engine.data_rank, engine.data_size
    seen = []
    for batch in run.batches:
        loss = loss_of(model(**rows_of(batch, rank, ranks)))
        loss.backward() if stage is None else engine.backward(loss)
        seen.append(between(model, optimizer, "after backward"))
        (optimizer.step(), model.zero_grad()) if stage is None else engine.step()
        seen.append(between(model, optimizer, "after step"))
    read = torch.Tensor.detach if stage is None else sw.utils.safe_get_full_fp32_param
    return seen, [read(param) for param in model.parameters()]


def check_loop(run, stage, between, ranks=2, transport="shm"):
    assert_equal(run_ranks(ranks, loop, run, stage, between, transport=transport), [loop(run, None, between)] * ranks)


# Views


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Linear(7, 5)
        self.back, self.frozen_rows = self.enc.weight.T, [self.enc.weight.detach()[1:4]]

    def forward(self, x, y):
        x = x.to(self.back.dtype)
        return nn.functional.mse_loss((self.enc(x).tanh() @ self.back.T) @ self.frozen_rows[0].T, y.to(x.dtype))


@every_stage
def test_a_view_from_before_initialize_follows_its_weight(stage):
    Run(Autoencoder, VECTORS).check(2, stage, "deferred")


def views_after_a_step(stage):
    run = Run(Autoencoder, VECTORS, config=BF16)
    engine = run.engine(stage)
    run.step(engine, 0)
    assert_identical(engine.back.detach().clone(), engine.enc.weight.T.detach().clone())
    model = seeded(Autoencoder)
    model.bits = model.enc.weight.detach().view(torch.int32)
    with pytest.raises(sw.ModelError, match=r"bits shares its memory with enc\.weight"):
        run.engine(stage, model)


@pytest.mark.parametrize("stage", [2, 3])
def test_such_a_view_follows_a_cast_too_or_is_refused_by_name(stage):
    run_ranks(2, views_after_a_step, stage)


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(7, 3)
        self.cached = None

    def forward(self, x, y):
        self.cached = self.weight.detach().T if self.cached is None else self.cached
        return nn.functional.mse_loss(super().forward(x) + x @ self.cached, y)


def test_a_view_that_a_module_keeps_from_a_call_follows_its_weight():
    Run(Caching, VECTORS).check(2, 3, "deferred")


# Edits


def zero_a_row(model, optimizer, moment):
    if moment == "after step":
        first_weight(model)[0].data.zero_()


@every_stage
def test_an_edit_through_a_views_data_holds(stage):
    check_loop(RUN, stage, zero_a_row)


def set_to_other_memory(model, optimizer, moment):
    if moment == "after step":
        with torch.no_grad():
            first_weight(model).set_(first_weight(model) * 0.5)


def assign_then_edit(model, optimizer, moment):
    if moment == "after step":
        first_weight(model).data = values = first_weight(model).data.clone()
        values.mul_(0.5)


def step_a_fused_optimizer(model, optimizer, moment):
    if moment == "after backward":
        torch.optim.SGD([first_weight(model)], lr=0.5, fused=True).step()


@pytest.mark.parametrize("between", [set_to_other_memory, assign_then_edit, step_a_fused_optimizer])
def test_an_edit_that_no_version_of_the_weight_counts_holds(between):
    check_loop(RUN, 3, between, transport="deferred")


def reshape_in_place():
    engine = RUN.engine(3)
    engine.backward(engine(**VECTORS[0]))
    for tensor in (first_weight(engine), first_weight(engine).grad):
        with pytest.raises(sw.UsageError, match=r"layers\.0\.weight"), torch.no_grad():
            tensor.t_()


def test_a_change_of_shape_in_place_is_refused():
    run_ranks(2, reshape_in_place)


def clamp(weight):
    weight.data.clamp_(-0.01, 0.01)


def clamped_by_a_hook():
    model = MLP()
    model.layers[0].register_forward_pre_hook(lambda module, _: clamp(module.weight))
    return model


class ClampsOutOfSight(nn.Linear):
    def forward(self, x):
        self.edit(self.weight)
        return super().forward(x)


def clamped_by_a_function():
    model = MLP()
    model.layers[0] = ClampsOutOfSight(7, 13)
    model.layers[0].edit = clamp
    return model


class Replaces(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.1, 0.1)
        return super().forward(x)


def replaced_as_it_runs():
    model = MLP()
    model.layers[2] = Replaces(13, 3)
    return model


@pytest.mark.parametrize("make_model", [clamped_by_a_hook, clamped_by_a_function, replaced_as_it_runs])
def test_an_edit_through_data_in_a_pass_holds(make_model):
    Run(make_model, VECTORS).check(2, 3, "deferred")


def log_alone_then_edit(model, optimizer, moment):
    """Rank 0 is still reading when the others come to the edit."""
    logs = not dist.is_initialized() or dist.get_rank() == 0
    if moment == "after backward":
        norms = [param.grad.norm() for param in model.parameters() if logs]
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    else:
        norms = [param.detach().norm() for param in model.parameters() if logs]
        for param in model.parameters():
            param.data.div_(param.data.norm())
    return norms


@pytest.mark.parametrize("stage", [2, 3])
def test_a_rank_that_reads_alone_sees_no_edit_early(stage):
    first, second = run_ranks(2, loop, RUN, stage, log_alone_then_edit)
    expected = loop(RUN, None, log_alone_then_edit)
    assert_equal((first, second[1]), (expected, expected[1]))


def edit_on_one_rank(kind):
    engine = RUN.engine(3)
    RUN.step(engine, 0)
    engine.backward(engine(**VECTORS[1]))
    weight, before = first_weight(engine), describe_engine(engine)
    tensor = {"weight": weight.data, "grad": weight.grad, "state": engine.optimizer.state[weight]["exp_avg"]}[kind]
    with pytest.raises(sw.RankError, match=r"rank 0 is in an edit of .*layers\.0\.weight"):
        tensor.add_(1) if engine.global_rank == 0 else engine.barrier()
    del tensor
    assert_identical(describe_engine(engine), before)


@pytest.mark.parametrize("kind", ["weight", "grad", "state"])
def test_an_edit_that_only_one_rank_makes_is_refused(kind):
    run_ranks(2, edit_on_one_rank, kind)


def edit_in_other_ways():
    engine = Run(MLP, VECTORS, config={"zero_optimization": {"stage": 3, "mics_shard_size": 1}}).engine(3)
    engine.backward(engine(**VECTORS[0]))
    weight, own = first_weight(engine), 2 + engine.global_rank
    before = weight.detach().clone(), weight.grad.clone()
    for edit in (weight.grad.mul_, weight.grad.add_, weight.data.fill_):
        with pytest.raises(sw.RankError, match=r"rank 1 is in an edit of .*layers\.0\.weight (by 3|to values)"):
            edit(own)
    assert_identical((weight.detach().clone(), weight.grad.clone()), before)

    weight = first_weight(RUN.engine(3))  # with no copies, each rank's own rows count
    weight.data.fill_(own)
    assert weight[:, 0].tolist() == [2] * 7 + [3] * 6


def test_edits_that_would_part_the_ranks_are_refused():
    run_ranks(2, edit_in_other_ways)


def gathered(params):
    return sw.zero.GatheredParameters(params) if dist.is_initialized() else nullcontext()


def edit_while_gathered(model, optimizer, moment):
    if moment == "after step":
        with gathered(model.parameters()), torch.no_grad():
            model.layers[2].load_state_dict(seeded(MLP, seed=3).layers[2].state_dict())
            model.layers[0].bias.fill_(0.25)


@every_stage
def test_an_edit_that_all_ranks_make_while_gathered_holds(stage):
    check_loop(RUN, stage, edit_while_gathered)


def edit_alone_while_gathered(stage):
    engine = RUN.engine(stage)
    weight = first_weight(engine)
    with pytest.raises(sw.UsageError, match=r"layers\.0\.weight different values.*modifier_rank"), gathered(weight):
        weight.data[:1].mul_(1 + engine.global_rank)


@every_stage
def test_any_other_edit_while_gathered_is_refused(stage):
    run_ranks(2, edit_alone_while_gathered, stage)


def test_the_digest_on_a_device_sees_an_edit_and_an_exchange():
    data = seeded(torch.randn, 37).view(torch.uint8)
    variants = [data, data.roll(4), data.flip(0), torch.cat([data[:-1], data[-1:] ^ 128]), data[1:]]
    assert len({digest_on_device(each) for each in variants}) == len(variants)
    assert digest_on_device(data.clone()) == digest_on_device(data)


# Gradients


def clip(model, optimizer, moment):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1) if moment == "after backward" else None


@every_stage
def test_torch_clips_the_gradients_and_returns_their_norm(stage):
    check_loop(RUN, stage, clip, transport="deferred")


def all_but_the_first(model):
    return list(model.parameters())[1:]


@pytest.mark.parametrize(
    ("ranks", "run"),
    [
        pytest.param(2, Run(MLP, VECTORS, group_parameters=all_but_the_first), id="a weight in no optimizer"),
        pytest.param(
            4, Run(MLP, VECTORS, config={"zero_optimization": {"stage": 3, "mics_shard_size": 2}}), id="hybrid"
        ),
        pytest.param(4, Run(models.llama, TOKENS, tensor_size=2), id="tensor parallel"),
    ],
)
def test_the_norm_counts_every_gradient_once(ranks, run):
    check_loop(run, 3, clip, ranks)


def clipped_norms(config):
    engine = Run(MLP, VECTORS, config=config).engine(3)
    engine.backward(engine(**rows_of(VECTORS[0], engine.global_rank, 2)))
    before = nn.utils.clip_grad_norm_(engine.parameters(), 0.1).item()
    exact, weight = sw.utils.safe_get_full_grad(first_weight(engine)), first_weight(engine)
    weight.grad[0] = exact[0] = 0
    assert_identical(sw.utils.safe_get_full_grad(weight), exact)  # the other rows keep their precision
    after = torch.nn.utils.get_total_norm([sw.utils.safe_get_full_grad(param) for param in engine.parameters()])
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(after.item())
    return before, after.item()


@pytest.mark.parametrize("config", [BF16, {"fp16": {"enabled": True, "initial_scale_power": 8}}])
def test_a_16_bit_gradient_is_shown_unscaled(config):
    for before, after in run_ranks(2, clipped_norms, config):
        assert before == pytest.approx(RUN.reference()["norms"][0].item(), rel=0.02)
        assert 0.08 < after < 0.102


def edit_under_fp16():
    engine = Run(MLP, VECTORS, config=FP16).engine(2)
    weight, read = first_weight(engine), sw.utils.safe_get_full_grad
    engine.backward(engine(**VECTORS[0]) * 0.01)
    kept = weight.grad.clone()
    engine.zero_grad()
    weight.grad = kept
    assert_identical(read(weight), kept.float())

    engine.zero_grad()
    engine.backward(engine(**VECTORS[0]) * 1e-7)  # fp16 cannot hold these gradients without the scale
    expected = read(weight)
    assert expected[:5].any()
    weight.grad[:5] = expected[:5] = 0
    assert_identical(read(weight), expected)

    engine.backward(engine.layers[2].bias.float().sum() * 10)
    nn.utils.clip_grad_value_(engine.parameters(), 1.0)
    engine.step()
    assert engine.skipped_steps == 1


def test_the_loss_scale_neither_spoils_an_edit_nor_is_fooled_by_one():
    run_ranks(2, edit_under_fp16)


def view_of_an_open_sum(stage):
    model = Run(MLP, VECTORS, accumulation=3).engine(stage) if stage else seeded(MLP)
    views = []
    for batch in VECTORS[:2]:
        (model(**batch) / (1 if stage else 3)).backward()
        views.append(first_weight(model).grad.view(-1))
        if stage:
            model.step()
    return [view.clone() for view in views]


def test_a_view_of_a_gradient_follows_an_accumulation_that_is_not_yet_reduced():
    assert_equal(run_ranks(2, view_of_an_open_sum, 1), [view_of_an_open_sum(None)] * 2)


def clip_after_one_ranks_pass(stage):
    model = RUN.engine(stage) if stage else seeded(MLP)
    model(**VECTORS[0]).backward()
    model.layers.zero_grad()
    if not stage or model.global_rank == 0:
        (model(**VECTORS[1]) / (1 if stage else 2)).backward()
    if stage:
        model.barrier()
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1), [param.grad.clone() for param in model.parameters()]


@pytest.mark.parametrize("stage", [1, 3])
def test_a_rank_that_skipped_a_pass_has_its_gradients_after_a_barrier(stage):
    assert_equal(run_ranks(2, clip_after_one_ranks_pass, stage), [clip_after_one_ranks_pass(None)] * 2)


def gradients_with_no_training(state):
    model = seeded(MLP)
    if state == "no optimizer":
        sw.initialize(model=model, config={"train_batch_size": 12, "zero_optimization": {"stage": 3}})
    elif state == "destroyed":
        Run(MLP, VECTORS, group_parameters=all_but_the_first).engine(3, model).destroy()
    model(**VECTORS[0]).backward()
    return [param.grad for param in model.parameters()]


@pytest.mark.parametrize("state", ["no optimizer", "destroyed"])
def test_an_engine_that_does_not_train_leaves_gradients_in_place(state):
    assert_equal(run_ranks(2, gradients_with_no_training, state), [gradients_with_no_training(None)] * 2)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(7, 3) for _ in range(3))

    def forward(self, x, y, head):
        return nn.functional.mse_loss(self.heads[head](x), y)


def gradients_of_own_heads(stage):
    engine = Run(Heads, VECTORS).engine(stage)
    engine.backward(engine(**VECTORS[0], head=engine.global_rank))
    return [None if param.grad is None else param.grad.clone() for param in engine.parameters()]


@every_stage
def test_every_rank_sees_a_gradient_that_any_rank_has(stage):
    model = seeded(Heads)
    (sum(model(**VECTORS[0], head=head) for head in range(2)) / 2).backward()
    assert_equal(run_ranks(2, gradients_of_own_heads, stage), [[param.grad for param in model.parameters()]] * 2)


def clear_through_the_engine(model, batch, step, rank):
    model.zero_grad()
    return model(**batch)


@every_stage
def test_the_engines_zero_grad_between_micro_batches_keeps_the_accumulation(stage):
    run = Run(MLP, VECTORS, compute_loss=clear_through_the_engine, accumulation=2)
    assert_equal(run_ranks(2, run.train, stage), [RUN.reference()] * 2)


def compiled_late(model, batch, step, rank):
    """When the gradients of a micro-batch are on show."""
    torch._dynamo.reset()
    return torch.compile(module_of(model), backend="aot_eager", fullgraph=True)(**batch)


def test_a_model_compiles_in_the_middle_of_an_accumulation():
    run = Run(MLP, VECTORS[:1], compute_loss=compiled_late, accumulation=2)
    assert_equal(run_ranks(2, run.train, 2), [Run(MLP, VECTORS[:1]).reference()] * 2)


# Tensor parallelism


def only_new_tokens_learn():
    model = models.llama(tie_word_embeddings=False)
    model.model.embed_tokens.weight.register_hook(lambda grad: torch.cat([0 * grad[:50], grad[50:]]))
    return model


@pytest.mark.parametrize("stage", [1, 3])
def test_a_hook_on_a_cut_weight_gets_the_whole_gradient(stage):
    Run(only_new_tokens_learn, TOKENS, partial(torch.optim.SGD, lr=0.1), tensor_size=2).check(2, stage)


def loss_over_the_head(model, batch):
    logits = model.model(batch["input_ids"])[0] @ model.lm_head.weight.T
    penalty = sum(param.square().sum() for param in model.parameters())
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()) + 0.01 * penalty


def gradients_of_a_loss_over_cuts(stage, way):
    model = Run(models.llama, TOKENS, tensor_size=2).engine(stage) if stage else seeded(models.llama)
    loss = loss_over_the_head(model, TOKENS[0]) + model(**TOKENS[1]).loss
    if way == "autograd.grad":
        return torch.autograd.grad(loss, list(model.parameters()))
    model.backward(loss) if stage and way == "engine" else loss.backward()
    return tuple(sw.utils.safe_get_full_grad(param) if stage else param.grad for param in model.parameters())


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("way", ["engine", "plain", "autograd.grad"])
def test_a_loss_may_read_a_cut_weight(stage, way):
    assert_equal(run_ranks(2, gradients_of_a_loss_over_cuts, stage, way), [gradients_of_a_loss_over_cuts(0, way)] * 2)


def gradients_after_a_refused_pass(split):
    untied = partial(models.llama, tie_word_embeddings=False)
    model = Run(untied, TOKENS, tensor_size=2).engine(1) if split else seeded(untied)
    if split:
        with pytest.raises(sw.UsageError, match="different losses"):
            (model(**TOKENS[0]).loss * (1 + model.global_rank)).backward()
        model.zero_grad()
    model(**TOKENS[1]).loss.backward()
    return [param.grad.clone() for param in model.parameters()]


def test_zero_grad_drops_what_a_refused_pass_left():
    assert_equal(run_ranks(2, gradients_after_a_refused_pass, True), [gradients_after_a_refused_pass(False)] * 2)


def logits_through_constructors(split):
    model = Run(models.llama, TOKENS, tensor_size=2).engine(1) if split else seeded(models.llama)
    copied = torch.tensor(model(**TOKENS[0]).logits)
    wide = torch.as_tensor(model(**TOKENS[0]).logits, dtype=torch.float64)
    return copied, wide.detach(), torch.autograd.grad(wide.square().mean(), model.model.norm.weight)


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_torchs_constructors_read_split_logits():
    assert_equal(run_ranks(2, logits_through_constructors, True), [logits_through_constructors(False)] * 2)


# The optimizer


class Averaging(torch.optim.Optimizer):
    """Like the schedule-free optimizers, it moves the weights to another point for evaluation."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            z = self.state[p].setdefault("z", p.clone())
            p.lerp_(z.sub_(p.grad, alpha=0.1), 0.5)

    @torch.no_grad()
    def move(self, weight):
        for p in self.param_groups[0]["params"]:
            p.lerp_(end=self.state[p]["z"], weight=weight)


def evaluate_elsewhere(model, optimizer, moment):
    if moment == "after step":
        optimizer.move(1 - 1 / 0.9)
        loss = model(**VECTORS[0]).item()
        optimizer.move(1 - 0.9)
        return loss


@every_stage
def test_an_optimizer_may_move_the_weights_outside_its_step(stage):
    check_loop(Run(MLP, VECTORS, Averaging), stage, evaluate_elsewhere)


def test_it_may_do_so_in_16_bits():
    (losses, _), _ = run_ranks(2, loop, Run(MLP, VECTORS, Averaging, config=BF16), 3, evaluate_elsewhere)
    expected, _ = loop(Run(MLP, VECTORS, Averaging), None, evaluate_elsewhere)
    assert losses[1::2] == pytest.approx(expected[1::2], rel=0.02)


def restart_adam(model, optimizer, moment):
    for param in model.parameters() if moment == "after step" else ():
        optimizer.state[param]["exp_avg"] = torch.zeros_like(param)


def forget_all_state(model, optimizer, moment):
    optimizer.state = type(optimizer.state)(dict)


@every_stage
@pytest.mark.parametrize("between", [restart_adam, forget_all_state])
def test_optimizer_state_may_be_replaced(stage, between):
    check_loop(RUN, stage, between)


def save_optimizer_state(stage):
    engine = Run(MLP, VECTORS, config=BF16).engine(stage)
    RUN.step(engine, 0)
    if engine.global_rank == 0:
        with pytest.raises(sw.UsageError, match=r"only a part of the optimizer's 'exp_avg'.*deepcopy"):
            torch.save(engine.optimizer.state_dict(), io.BytesIO())
    dist.barrier()
    saved, before = pickle.loads(pickle.dumps(copy.deepcopy(engine.optimizer.state_dict()))), describe_engine(engine)
    assert_identical(saved["state"][0]["exp_avg"], before["state"]["exp_avg of layers.0.weight"])
    RUN.step(engine, 1)
    engine.optimizer.load_state_dict(saved)
    assert_identical(describe_engine(engine)["state"], before["state"])  # in fp32, though the weights are not

    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"][:7]  # rank 0's rows
    model = seeded(MLP)
    optimizer = ADAMW(model.parameters())
    optimizer.load_state_dict(saved)
    for load in (
        partial(engine.optimizer.load_state_dict, saved),
        partial(Run(MLP, VECTORS, lambda _: optimizer).engine, stage, model),
    ):
        with pytest.raises(sw.ConfigError, match=r"'exp_avg' for layers\.0\.weight has the shape \(7, 7\)"):
            load()


@pytest.mark.parametrize("stage", [2, 3])
def test_optimizer_state_is_saved_and_loaded_whole_or_refused(stage):
    run_ranks(2, save_optimizer_state, stage)


def hand_the_optimizer_on():
    first = Run(MLP, VECTORS, SGD).engine(2)
    norms = [RUN.step(first, 0)]
    engine = Run(MLP, VECTORS, lambda _: first.optimizer).engine(0, first.module)
    return describe_engine(engine, norms + [RUN.step(engine, step) for step in (1, 2)])


def test_an_optimizer_takes_its_state_to_an_engine_of_another_stage():
    assert_equal(run_ranks(2, hand_the_optimizer_on), [Run(MLP, VECTORS, SGD).reference()] * 2)


# Copies, and TorchScript


def copy_while_gathered():
    run = Run(models.llama, TOKENS)
    engine, plain = run.engine(3), seeded(models.llama)
    with sw.zero.GatheredParameters(engine.parameters()):
        twins = [copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module))]
    run.step(engine, 0)
    for twin in twins if engine.global_rank == 0 else ():  # alone, and with no help
        assert {type(param) for param in twin.parameters()} == {nn.Parameter}
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        assert_identical(twin.state_dict(), plain.state_dict())
        prompt = TOKENS[0]["input_ids"][:1]
        assert_identical(*(each.generate(prompt, max_new_tokens=2) for each in (twin, plain)))
    dist.barrier()


def test_a_copy_of_a_stage_3_model_is_plain_and_left_alone():
    run_ranks(2, copy_while_gathered)


def partly_scripted():
    model = MLP()
    model.layers[0] = torch.jit.script(model.layers[0])
    model.layers[2] = nn.Sequential(torch.jit.script(nn.Linear(13, 13)), model.layers[2])
    return model


@every_stage
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_submodule_trains(stage):
    Run(partly_scripted, VECTORS).check(2, stage, "deferred")
