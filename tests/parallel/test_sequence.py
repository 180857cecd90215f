"""Sequence parallelism on blocks that it cannot split, and what a script sees of it."""

import logging
import pickle
from copy import deepcopy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from shardwise.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from torch import nn

import shardwise as sw
from shardwise.comm import get_mesh
from shardwise.utils import groups
from tests.parallel.support import FAMILIES, Layout, family, packed_rows, padded_rows, plain_rows, run_on
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal, describe_engine, rows_of
from tests.train.passes.support import check

THREE = Layout(3, 3, sequence=3)


class Mixing(nn.Module):
    """Its weight starts at zero, so at first no value shows that tokens mix."""

    def __init__(self, inner, how):
        super().__init__()
        self.inner, self.how, self.weight = inner, how, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        if self.how == "places":
            return self.inner(x + self.weight * torch.arange(x.shape[1])[:, None])
        return self.inner(x + self.weight * (x.roll(1, 1) if self.how == "shift" else x.mean(1, keepdim=True)))


def mixing(how):
    model = FAMILIES["llama"]()
    model.model.layers[1].mlp = Mixing(model.model.layers[1].mlp, how)
    return model


HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LFM2 = family("lfm2", **HEADS, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (partial(mixing, "shift"), "it mixes tokens"),
        (partial(mixing, "mean"), "it mixes tokens"),
        (partial(mixing, "places"), "it counts the tokens' positions"),
        (LFM2, "its conv.conv is a Conv1d"),
    ],
)
def test_a_block_that_mixes_tokens_runs_on_whole_rows_and_says_so(model, reason):
    (line,), _ = check(run_on(THREE, model, global_balance_loss=False), 3, 3, "deferred")
    assert f"on the whole row, as {reason}" in line


def checkpointing(reentrant):
    model = FAMILIES["gemma3"]()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize(
    "model", [partial(checkpointing, False), partial(checkpointing, True), models.gpt2, models.bert]
)
def test_other_ways_to_run_blocks(model):
    run = replace(run_on(THREE, model, global_balance_loss=False), compute_loss=with_defaults)
    assert check(run, 3, 3)[0] == []


def with_defaults(model, batch, step, rank):
    return model(**batch).loss


@pytest.mark.parametrize("length", [2, 3, 4])
def test_rows_of_about_as_many_tokens_as_ranks(length):
    check(
        run_on(THREE, "mixtral", lambda rows: {key: each[:, -length:] for key, each in plain_rows(rows).items()}), 3, 3
    )


def with_no_target(rows):
    batch = plain_rows(rows)
    return batch | {"labels": torch.full_like(batch["labels"], -100)}


def test_a_batch_with_no_target():
    check(run_on(THREE, "llama", with_no_target, steps=1), 3, 3)


def outputs_and_gradients(model, batch):
    embeds = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
    seen = []
    hook = model.model.layers[0].register_forward_hook(lambda *call: seen.append(call[-1].mean(1)))
    output = model(inputs_embeds=embeds, attention_mask=batch["attention_mask"], output_hidden_states=True)
    hook.remove()
    loss = output.logits[:, -1].logsumexp(-1).sum() + output.hidden_states[1][:, -2].square().sum() + output.aux_loss
    (grad,) = torch.autograd.grad(loss + seen[0].sum(), embeds)
    last = model.model(batch["input_ids"], use_cache=False).last_hidden_state
    return [each.detach() for each in (output.logits[:, -1], output.router_logits[1], grad, last)]


def sees_whole_rows():
    batch, plain = models.seeded(padded_rows, 2), FAMILIES["mixtral"]()
    engine = run_on(THREE, "mixtral").engine(3)
    assert (engine.sequence_rank, engine.sequence_size, engine.data_size) == (engine.global_rank, 3, 1)
    assert_equal(outputs_and_gradients(engine, batch), outputs_and_gradients(plain, batch))
    prompt, options = batch["input_ids"], {"max_new_tokens": 3, "output_router_logits": False}
    assert engine.eval().generate(prompt, **options).tolist() == plain.eval().generate(prompt, **options).tolist()


def test_a_script_sees_whole_rows():
    run_ranks(3, sees_whole_rows)


def copies_and_leftovers():
    batch, engine = models.seeded(plain_rows, 2), run_on(Layout(2, 1, 2), "llama").engine(1)
    expected, copy = FAMILIES["llama"]()(**batch).loss, deepcopy(engine.module)
    pickled = pickle.loads(pickle.dumps(engine.module))
    engine.destroy()
    for model in (copy, pickled, engine.module) if engine.global_rank else ():
        assert_equal(model(**batch).loss, expected)


def test_a_copy_and_a_released_model_run_plainly():
    run_ranks(2, copies_and_leftovers)


def with_dropout(recompute):
    run = run_on(Layout(2, 3, 2), partial(models.gpt2, 0.5), recompute=recompute)
    engine, masks = run.engine(3), []
    engine.module.transformer.h[0].mlp.dropout.register_forward_hook(lambda *call: masks.append(call[-1][:, :5] == 0))
    norms = [run.step(engine, step) for step in range(2)]
    return describe_engine(engine, norms), masks[0], masks[-1], torch.get_rng_state()


def test_each_rank_drops_out_on_its_own_and_recomputes_the_same():
    first, second = run_ranks(2, with_dropout, "none")
    assert not first[1].equal(second[1])
    assert not first[1].equal(first[2])
    assert first[3].equal(second[3])
    assert_equal(run_ranks(2, with_dropout, "full")[0][0], first[0])


def other_batch(stage):
    run = run_on(Layout(2, stage, 2), "llama")
    engine = run.engine(stage)
    with pytest.raises(sw.UsageError, match=r"sequence-parallel group called the model with different inputs"):
        engine(**run.batches[engine.sequence_rank])
    run.step(engine, 0)
    seen = []
    engine.module.model.layers[0].mlp.register_forward_hook(lambda *call: seen.append(call[-1]))
    loss = engine(**run.batches[0]).loss
    with pytest.raises(sw.UsageError, match="different losses"):
        engine.backward(loss + seen[0].square().sum())


@pytest.mark.parametrize("stage", [0, 3])
def test_another_batch_or_a_loss_from_inside_a_block_is_an_error(stage):
    run_ranks(2, other_batch, stage)


def refused(model, keys, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.initialize(model=model(), config={"train_batch_size": 2, "sequence_parallel_size": 2, **keys})


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (family("mamba"), {}, "MambaBlock has none"),
        (models.llama, {"sequence_parallel_size": 3}, "does not divide the 2 rank"),
        (models.llama, {"data_parallel_size": 2}, "'data_parallel_size' is 2, but 1 remain"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(model, keys, message):
    run_ranks(2, refused, model, keys, message)


def as_deepspeed_does(run, size, stage):
    """The loader cuts each batch, and each rank's loss is its share of the batch's."""
    model, mesh = models.seeded(run.make_model), get_mesh()
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size, micro_batch_size=1)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": size, "gradient_clipping": 0.5}
    config["zero_optimization"] = {"stage": stage}
    engine = sw.initialize(model=model, optimizer=run.make_optimizer(model.parameters()), config=config, mpu=mpu)[0]
    own = [rows_of(batch, mesh.rank, mesh.world_size) for batch in run.batches]
    loader = UlyssesSPDataLoaderAdapter(own, engine.sequence_rank, mpu.get_sequence_parallel_group(), size, "cpu")
    norms, targets = [], (own[0]["labels"] != -100).sum()
    assert len(loader) == size * len(own)
    for batch in loader:
        logits = engine(input_ids=batch["input_ids"], position_ids=batch["position_ids"]).logits.flatten(0, 1)
        engine.backward(nn.functional.cross_entropy(logits, batch["shift_labels"].flatten(), reduction="sum") / targets)
        engine.step()
        norms += [engine.get_global_grad_norm()] * engine.was_step_applied()
    with torch.no_grad():  # Trainer evaluates whole rows, and other ones on each rank
        whole = models.seeded(padded_rows, 2, 9 + mesh.rank, seed=mesh.rank)
        plain = run.make_model()
        plain.load_state_dict((state := describe_engine(engine, norms))["weights"], strict=False)
        assert_equal(engine.eval()(**whole).loss, plain(**whole).loss)
    return state


@pytest.mark.parametrize(("ranks", "size", "stage"), [(4, 2, 3), (3, 3, 1)])
def test_deepspeeds_ulysses_gives_the_same(ranks, size, stage):
    run = run_on(Layout(ranks, stage), "llama", packed_rows)
    assert_equal(run_ranks(ranks, as_deepspeed_does, run, size, stage)[-1], run.reference())


def said_of_attention(name):
    mpu = UlyssesSPAttentionHF.register_with_transformers("a/name", name, 2)
    model = models.llama()
    model.set_attn_implementation("sdpa")
    with patch.object(logging.getLogger("shardwise"), "warning") as warning:
        sw.initialize(model=model, config={"train_micro_batch_size_per_gpu": 1}, mpu=mpu)
    return [call.args[1:] for call in warning.call_args_list if "core_attn_implementation" in call.args[0]]


@pytest.mark.parametrize(("name", "said"), [("sdpa", []), ("flex_attention", [("flex_attention", "sdpa")])])
def test_an_attention_that_is_not_the_models_is_reported(name, said):
    assert run_ranks(2, said_of_attention, name) == [said, []]


def by_mesh_param():
    engine = sw.initialize(model=models.llama(), config={"train_batch_size": 2}, mesh_param=(2, 2))[0]
    total = torch.tensor(engine.global_rank)
    torch.distributed.all_reduce(total, group=groups._get_sequence_parallel_group())
    return engine.data_rank, groups._get_sequence_parallel_rank(), groups._get_data_parallel_world_size(), total.item()


def test_mesh_param_and_deepspeeds_groups():
    assert run_ranks(4, by_mesh_param) == [(0, 0, 2, 1), (0, 1, 2, 1), (1, 0, 2, 5), (1, 1, 2, 5)]
