"""Experts in lists, experts with no token, what a script does to their weights, and misuse."""

import importlib
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from transformers import AutoConfig

import shardwise as sw
from shardwise.comm import get_mesh
from shardwise.parallel.experts import grouped, routing
from tests.parallel.support import FAMILIES, Layout, family, named, run_on
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, call_model, rows_of
from tests.support.turns import in_turns
from tests.train.passes.support import check


class Mixture(nn.Module):
    """As people write it. It passes over an expert with no token, and no token chooses the last two."""

    def __init__(self, loop):
        super().__init__()
        self.loop, self.router, self.shared, self.calls = loop, nn.Linear(7, 5), nn.Linear(7, 7), []
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7)) for _ in range(5))

    def forward(self, x):
        self.calls.append(1)
        weights, chosen = self.router(x).softmax(-1)[:, :3].topk(2)
        output = self.shared(x)
        for number, expert in enumerate(self.experts):
            if self.loop == "chained":
                output = expert(output.sin())
            for slot in range(2) if self.loop == "by slot" else ():
                if (rows := chosen[:, slot] == number).any():
                    output[rows] += weights[rows, slot, None] * expert(x[rows])
            if self.loop == "by expert":
                rows, slots = torch.where(chosen == number)
                output = output.index_add(0, rows, weights[rows, slots, None] * expert(x[rows]))
        return output


class Listed(nn.Module):
    def __init__(self, loop="by slot"):
        super().__init__()
        self.layers, self.head = nn.ModuleList(Mixture(loop) for _ in range(2)), nn.Linear(7, 3)

    def forward(self, x, y):
        for layer in self.layers:
            x = x + layer(x)
        return nn.functional.mse_loss(self.head(x), y)


def listed_run(size, loop="by slot", steps=3, **changes):
    batches = models.batches(models.vector_batch, steps)
    return Run(partial(Listed, loop), batches, clipping=0.5, expert_size=size, **changes)


@pytest.mark.parametrize(
    ("loop", "ranks", "size", "stage"),
    list(in_turns(["by slot", "by expert"], [(2, 2), (3, 3), (4, 4), (4, 2)], range(4))),
)
def test_a_list_of_experts_trains_as_in_one_process(loop, ranks, size, stage):
    listed_run(size, loop, accumulation=3 if ranks == 4 else 1).check(ranks, stage, "deferred")


def calls_and_loads():
    run = listed_run(2, config={"shardwise": {"recompute": "full"}})
    engine, plain = run.engine(3), models.seeded(run.make_model)
    chosen = plain.layers[0].router(run.batches[0]["x"])[:, :3].topk(2).indices
    engine(**rows_of(run.batches[0], engine.data_rank, 2))
    assert [len(layer.calls) for layer in engine.module.layers] == [1, 1]
    engine.expert_load()
    run.step(engine, 0)
    assert engine.expert_load()["layers.0.experts"] == chosen.flatten().bincount(minlength=5).tolist()
    assert engine.expert_load() == {f"layers.{layer}.experts": [0] * 5 for layer in range(2)}


def test_a_layer_sees_one_call_and_each_token_counts_once():
    run_ranks(2, calls_and_loads)


def one_sided():
    """All tokens choose the first rank's experts."""
    model = FAMILIES["gpt_oss"]()
    for layer in model.model.layers:
        layer.mlp.router.bias.data[:2] += 30
    return model


LLAMA4 = family(
    "llama4_text",
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=6,
    num_local_experts=5,
    intermediate_size_mlp=9,
)


@pytest.mark.parametrize("model", [one_sided, LLAMA4], ids=["a rank with no token", "llama4"])
def test_stacked_experts(model):
    check(run_on(Layout(3, 3, expert=3), model), 3, 3, "deferred")


def with_a_penalty(model, batch, step, rank):
    """It reads whole weights, in a way that depends on the rank's batch."""
    weight = model.model.layers[0].mlp.experts.down_proj
    return call_model(model, batch, step, rank) + (weight.square().mean((1, 2)) * batch["input_ids"][0, :7]).sum()


def with_hooks():
    model = FAMILIES["mixtral"]()
    model.model.layers[0].mlp.experts.down_proj.register_hook(lambda grad: grad * torch.arange(7)[:, None, None])
    return model


@pytest.mark.parametrize(
    ("model", "ranks", "stage"), list(in_turns(["mixtral", with_hooks], [2, 4], [3, 1])), ids=named
)
def test_a_script_sees_whole_weights_and_gradients(model, ranks, stage):
    run = run_on(Layout(ranks, stage, expert=2), model, global_balance_loss=False)
    replace(run, compute_loss=with_a_penalty, in_turn=True).check(ranks, stage)


def assign_copy_and_generate():
    run = run_on(Layout(2, 3, expert=2), "mixtral")
    engine, plain = run.engine(3), FAMILIES["mixtral"]()
    batch, weight = rows_of(run.batches[0], engine.data_rank, 2), engine.module.model.layers[1].mlp.experts.down_proj
    engine.backward(engine(**batch).loss)
    plain(**run.batches[0]).loss.backward()
    assert_equal(weight.grad.clone(), expected := plain.model.layers[1].mlp.experts.down_proj.grad)
    weight.grad = 3 * expected
    assert_equal(sw.utils.safe_get_full_grad(weight), 3 * expected)
    engine.zero_grad()
    copy = deepcopy(engine.module)
    if engine.global_rank:  # which needs no other rank
        assert_equal(copy(**batch).loss, plain(**batch).loss)
    prompt, options = (
        batch["input_ids"][:1],
        {"max_new_tokens": 2 + 3 * engine.data_rank, "output_router_logits": False},
    )
    assert engine.eval().generate(prompt, **options).tolist() == plain.eval().generate(prompt, **options).tolist()


def test_assigned_gradients_copies_and_texts_of_different_lengths():
    run_ranks(2, assign_copy_and_generate)


def moved_shapes(stage):
    run = run_on(Layout(2, stage, expert=2), "mixtral")
    engine, moved = run.engine(stage), []
    with ExitStack() as stack:
        transport = engine.zero.mesh.everyone
        spies = [
            stack.enter_context(patch.object(transport, name, wraps=getattr(transport, name)))
            for name in ("all_gather", "reduce_scatter")
        ]
        run.step(engine, 0)
    moved += [item.whole for spy in spies for call in spy.call_args_list for item in call.args[0]]
    return {each.dim() for each in moved if each is not None and each.is_floating_point()}


@pytest.mark.parametrize("stage", [1, 3])
def test_no_experts_weight_crosses_when_each_rank_has_its_own(stage):
    assert run_ranks(2, moved_shapes, stage) == [{1, 2}] * 2


def evaluates_alone(stage):
    run = run_on(Layout(2, stage, expert=2), "mixtral")
    engine = run.engine(stage)
    with pytest.raises(sw.RankError, match="different calls"):
        engine.eval()(**run.batches[0]) if engine.global_rank else None, engine.barrier()
    run.step(engine.train(), 0)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_rank_that_runs_the_model_alone_gets_an_error(stage):
    run_ranks(2, evaluates_alone, stage)


def refused(model, block, message):
    config = {
        "train_batch_size": get_mesh().world_size,
        "expert_parallel": {"enabled": True, "autoep_size": 2, **block},
    }
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.initialize(model=model(), config=config)[0](**models.vector_batch(2))


@pytest.mark.parametrize(
    ("model", "block", "message"),
    [
        (models.llama, {}, "LlamaForCausalLM has no experts"),
        (family("jetmoe", num_key_value_heads=2, kv_channels=4), {}, "Cannot split .*JetMoeMoA"),
        (family("mixtral", num_attention_heads=8, num_local_experts=1), {}, r"has 1 expert\(s\) for 2 ranks"),
        (partial(Listed, "chained"), {}, "depends on another's output"),
        (models.mixtral, {"autoep_size": 3}, "does not divide the 2 rank"),
        (models.mixtral, {"top_k": 3}, "'expert_parallel.top_k' is 3, but the model's config has 2"),
        (models.mixtral, {"score_func": "sigmoid"}, "is 'sigmoid', but the model's router has 'softmax'"),
        (models.mixtral, {"route_scale": 2}, "a scale other than the model's own"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(model, block, message):
    run_ranks(2, refused, model, block, message)


@pytest.mark.parametrize(("model", "reports"), [(models.mixtral, 0), (FAMILIES["gpt_oss"], 1)])
def test_routing_that_the_models_config_does_not_state(model, reports, caplog):
    block = {"enabled": True, "score_func": "softmax", "route_norm": True, "top_k": "auto"}
    sw.initialize(model=model(), config={"train_batch_size": 1, "expert_parallel": block})
    said = [line for line in caplog.messages if "expert_parallel." in line]
    assert ["route_norm" in line and "score_func" in line for line in said] == [True] * reports


@pytest.mark.parametrize("model_type", routing.BUILT_IN)
def test_the_routers_do_what_is_listed(model_type):
    config = AutoConfig.for_model(model_type, hidden_size=128)
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    (kind,) = (value for name, value in vars(module).items() if name.lower().endswith("topkrouter"))
    config.num_experts_per_tok, listed = 2, routing.BUILT_IN[model_type]
    router = kind(config)
    nn.init.normal_(router.weight)
    logits, weights, chosen = router(torch.randn(5, 128) / 8)
    scores = (logits.softmax(-1) if listed["score_func"] == "softmax" else logits.sigmoid()).gather(1, chosen)
    if listed.get("route_norm", getattr(config, "norm_topk_prob", None)):
        scores = scores / scores.sum(-1, keepdim=True)
    assert_equal(weights, scores * listed.get("routed_scaling_factor", getattr(router, "routed_scaling_factor", 1)))


def barriers_of_two_passes():
    config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "shardwise": {"global_balance_loss": True}}
    engine, lockstep = sw.initialize(model=FAMILIES["mixtral"](), config=config)[0], get_mesh().lockstep
    tokens = torch.arange(6)[None]
    with patch.object(lockstep, "together", wraps=lockstep.together) as together:
        for _ in range(2):
            engine.backward(engine(input_ids=tokens, labels=tokens, output_router_logits=True).loss)
    return [call.args for call in together.call_args_list].count(("global_balance_loss",))


def test_the_balance_loss_is_checked_in_the_first_pass_alone():
    assert run_ranks(2, barriers_of_two_passes) == [1, 1]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("counts", [[2, 0, 3], [0, 0, 0]])
def test_the_grouped_product_has_two_derivatives(counts, transposed):
    rows, weights = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((sum(counts), 4), (3, 4, 4))
    )
    product = partial(grouped.grouped_linear, counts=counts, transposed=transposed)
    parts = zip(rows.split(counts), weights, strict=True)
    assert_equal(product(rows, weights), torch.cat([part @ (each if transposed else each.T) for part, each in parts]))
    assert torch.autograd.gradcheck(product, (rows, weights))
    assert torch.autograd.gradgradcheck(product, (rows, weights))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transposed", [False, True])
def test_torchs_grouped_kernel_gives_the_loops_results(transposed, device):
    shapes, results = ((13, 16), (4, 16, 8) if transposed else (4, 8, 16)), []
    operands = [torch.randint(-2, 3, shape).to(device, torch.bfloat16).requires_grad_() for shape in shapes]
    for has_kernel in (True, False):
        with patch.object(grouped, "has_kernel", return_value=has_kernel):
            output = grouped.grouped_linear(*operands, [5, 0, 7, 1], transposed)
            results.append([output, *torch.autograd.grad(output, operands, output.detach().sign())])
    assert_equal(*results)


@pytest.mark.gpu
def test_on_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(run_on(Layout(2, 3, 2, 2), "qwen3_moe"), 2, 3, device="cuda")
