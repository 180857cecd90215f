"""Checkpoints to, from and between tensor-parallel meshes. A mesh is given as (data size, tensor size, stage)."""

import os
import random
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

import shardwise as sw
from shardwise.recipes import checkpoint as offline
from tests.checkpoint.deepspeed.synthetic import Trained, batch, two_groups
from tests.checkpoint.support import LLAMA, state_of
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal, assert_identical, describe
from tests.train.checkpoint.test_loading import LORA

ONE_BLOCK = partial(models.llama, num_hidden_layers=1)
UNEVEN = partial(ONE_BLOCK, hidden_size=24, num_attention_heads=6, num_key_value_heads=3)


def gpt2(dropout=0.0):
    """On three tensor ranks, one has no head."""
    model = models.gpt2(dropout)
    del model.transformer.h[1:]
    model.config.n_layer = 1
    return model


RUNS = {
    "uneven heads": replace(LLAMA, make_model=UNEVEN),
    "one kv head": replace(LLAMA, make_model=partial(ONE_BLOCK, num_key_value_heads=1, tie_word_embeddings=False)),
    "gpt2": replace(LLAMA, make_model=gpt2),
}


def on(mesh, function, run, *args, **options):
    data_size, tensor_size, stage = mesh
    return run_ranks(data_size * tensor_size, function, replace(run, tensor_size=tensor_size), stage, *args, **options)


def padding_of(engine):
    """This rank's elements that are in no logical tensor, in the weights and the moments."""
    found = [torch.zeros(0)]
    for sharded in engine.zero.params.values():
        is_padding = torch.ones(sharded.kept_shape, dtype=torch.bool)
        for piece in sharded.layout.pieces(sharded.rank):
            is_padding[piece.local.slices] = False
        with engine.zero.state_as_shards():
            moments = [value for key, value in engine.optimizer.state.get(sharded.param, {}).items() if key != "step"]
        found += [kept.detach()[is_padding].float() for kept in (sharded.precise, sharded.working, *moments)]
    return torch.cat(found)


def go_on(run, stage, source, target, **options):
    """Loads if there is a source, trains one step, and saves in the background while it trains another."""
    engine = run.engine(stage, models.seeded(run.make_model, seed=5 if source else 0))
    for sharded in engine.zero.params.values() if source else ():
        if sharded.trained:
            sharded.grad.fill_(torch.nan)  # a load stages the weights there
    if source:
        engine.load_checkpoint(source)
    loaded, padding = source and state_of(engine), padding_of(engine)
    run.step(engine, engine.global_steps)
    saved = state_of(engine)
    engine.save_checkpoint(target, asynchronous=True, **options)
    if engine.global_steps < len(run.batches):
        run.step(engine, engine.global_steps)
    engine.wait_for_checkpoint()
    return {"loaded": loaded, "saved": saved, "padding": [padding, padding_of(engine)]}


def check_route(run, meshes, folder):
    """Each mesh takes over from the one before."""
    saved = None
    for step, mesh in enumerate(meshes):
        ranks = on(mesh, go_on, run, folder / str(step - 1) if step else None, folder / str(step))
        expected = replace(run, batches=run.batches[: step + 1]).reference()
        for result in ranks:
            if step:
                assert_identical(result["loaded"], saved)
            assert_equal(*([each["weights"], each["state"]] for each in (result["saved"], expected)))
        padding = torch.cat([values for result in ranks for values in result["padding"]])
        assert not padding.any()
        assert len(padding) or mesh[1] == 1
        saved = ranks[0]["saved"]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_moves_between_meshes_along_the_single_process_curve(name, tmp_path):
    check_route(RUNS[name], [(2, 2, 3), (3, 1, 1), (2, 2, 3), (1, 2, 2)], tmp_path)


@pytest.mark.parametrize("name", ["one kv head", "gpt2"])
def test_other_tensor_sizes_and_stage_0(name, tmp_path):
    check_route(RUNS[name], [(2, 2, 0), (1, 3, 3), (1, 2, 0)], tmp_path)


def test_an_adapter_moves_between_meshes_without_its_base(tmp_path):
    first, *_ = on((1, 2, 3), go_on, LORA, None, tmp_path, exclude_frozen_parameters=True)
    engine = LORA.engine(1)
    engine.load_checkpoint(tmp_path)
    assert_identical(state_of(engine), first["saved"])


def train_on_loader(run, stage, folder, resuming):
    rows = [{"input_ids": row, "labels": row} for each in run.batches for row in each["input_ids"]]
    engine = run.engine(stage, training_data=rows, seed=int(resuming))
    torch.manual_seed(100 * resuming + engine.global_rank)
    random.seed(100 * resuming + engine.data_rank)
    if resuming:
        engine.load_checkpoint(folder)
    seen = []
    for each in engine.training_dataloader:
        if engine.global_steps >= 2:
            seen.append({"rows": each["input_ids"], "draws": torch.tensor([torch.rand(()).item(), random.random()])})
        engine.backward(engine(**each).loss)
        engine.step()
        if engine.global_steps == 2 and not resuming:
            engine.save_checkpoint(folder)
    return seen, [sharded.precise.detach().clone() for sharded in engine.zero.params.values()]


def test_dropout_and_the_data_go_on(tmp_path):
    run = replace(LLAMA, make_model=partial(gpt2, dropout=0.2), config={"bf16": {"enabled": True}})
    unbroken = on((2, 2, 3), train_on_loader, run, tmp_path, False)
    assert_identical(on((2, 2, 3), train_on_loader, run, tmp_path, True), unbroken)
    groups = [seen for seen, _ in unbroken[::2]]

    same_data_size = on((2, 1, 2), train_on_loader, run, tmp_path, True)
    assert_identical([seen[0] for seen, _ in same_data_size], [seen[0] for seen in groups])
    (first, _), (second, _) = on((1, 2, 1), train_on_loader, run, tmp_path, True)
    assert_identical(first, second)
    assert_identical(
        [step["rows"] for step in first], [torch.cat([a["rows"], b["rows"]]) for a, b in zip(*groups, strict=True)]
    )


def test_each_tensor_group_gets_one_new_stream(tmp_path):
    on((3, 1, 1), train_on_loader, RUNS["gpt2"], tmp_path, False)
    a, b, c, d = (seen for seen, _ in on((2, 2, 1), train_on_loader, RUNS["gpt2"], tmp_path, True))
    assert_identical([a, c], [b, d])
    assert (a[0]["draws"] != c[0]["draws"]).all()


@pytest.mark.parametrize("name", ["one kv head", "gpt2"])
def test_the_commands_see_logical_tensors(name, tmp_path):
    weights = on((2, 2, 3), go_on, RUNS[name], None, tmp_path / "run")[0]["saved"]["weights"]
    facts = offline.inspect(tmp_path / "run")
    assert (facts["data_size"], facts["tensor_size"]) == (2, 2)
    assert {each["name"]: each["shape"] for each in facts["tensors"]} == {k: list(v.shape) for k, v in weights.items()}
    assert offline.verify(tmp_path / "run")["bytes"] > 3 * sum(weight.nbytes for weight in weights.values())
    offline.export(tmp_path / "run", tmp_path / "model")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_identical(dict(exported.named_parameters()), weights)
    offline.convert(tmp_path / "run", tmp_path / "universal")
    assert_identical(
        on((1, 2, 1), go_on, RUNS[name], tmp_path / "universal", tmp_path / "again")[0]["loaded"]["weights"], weights
    )


@pytest.mark.parametrize(("kind", "make_model"), [("zero2", gpt2), ("zero3", UNEVEN), ("universal", UNEVEN)])
def test_deepspeeds_checkpoint_loads_onto_tensor_ranks(kind, make_model, tmp_path):
    plain = Trained(make_model, entries={"global_steps": 3})
    getattr(plain, kind)(tmp_path, 3)  # three ranks, or of a universal folder, stage 3
    run = replace(LLAMA, make_model=make_model, batches=[batch(step) for step in range(4)])
    run = replace(run, make_optimizer=two_groups, group_parameters=torch.nn.Identity())

    def expected():
        now = describe(plain.model, plain.optimizer, (), torch.Tensor.detach, lambda p, k: plain.optimizer.state[p][k])
        return [now["weights"], now["state"]]

    ranks = on((2, 2, 3), go_on, run, tmp_path, tmp_path / "ours")
    assert_identical([[each["loaded"]["weights"], each["loaded"]["state"]] for each in ranks], [expected()] * 4)
    plain.step(3)
    assert_equal([[each["saved"]["weights"], each["saved"]["state"]] for each in ranks], [expected()] * 4)


def train_and_save(run, stage, folder):
    engine = run.engine(stage)
    run.step(engine, 0)
    engine.save_checkpoint(folder)


def share_that_is_read(run, stage, folder):
    engine, counts, real = run.engine(stage), [], os.preadv
    with mock.patch("os.preadv", lambda *arguments: counts.append(real(*arguments)) or counts[-1]):
        engine.load_checkpoint(folder)
    return sum(counts) / sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def test_a_rank_reads_about_its_own_bytes(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1, "vocab_size": 4093}
    run = replace(LLAMA, make_model=partial(models.llama, **sizes))
    on((2, 2, 3), train_and_save, run, tmp_path)
    assert max(on((1, 2, 1), share_that_is_read, run, tmp_path)) < 1.05 / 2
    assert max(on((3, 1, 1), share_that_is_read, run, tmp_path)) < 1.5 / 3


def refuse_function(run, stage, folder):
    engine = run.engine(stage)
    before = state_of(engine)
    with pytest.raises(sw.ConfigError, match="custom_load_fn needs a whole model"):
        engine.load_checkpoint(folder, custom_load_fn=print)
    assert_identical(state_of(engine), before)


def test_a_custom_function_is_refused_before_anything_changes(tmp_path):
    train_and_save(LLAMA, 1, tmp_path)
    on((1, 2, 1), refuse_function, LLAMA, tmp_path)
