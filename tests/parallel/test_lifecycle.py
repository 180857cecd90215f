"""Sequence and expert parallelism with the rest: checkpoints, exports, adapters, optimizers, curvature and serving."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.checkpoint.native.manifest import seal
from tests.parallel.support import FAMILIES, MIXTURES, Layout, named, padded_rows, plain_rows, run_on
from tests.parallel.test_experts import listed_run
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import ADAMW, assert_equal, assert_identical, describe_engine, rows_of
from tests.support.turns import extra, in_turns

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v2"
HOPS = [
    Layout(4, 3, 2, 2),
    Layout(3, 1, expert=3),
    Layout(1, 0),
    Layout(4, 2, 2, 2, tensor=2),
    Layout(2, 3, sequence=2),
]
HOPS += [Layout(4, 0, expert=2), Layout(4, 3, expert=4, shards=2)]


def go_on(run, stage, folder):
    engine = run.engine(stage)
    engine.load_checkpoint(folder / "run")
    run.step(engine, engine.global_steps)
    engine.save_checkpoint(folder / "run", asynchronous=True)
    engine.wait_for_checkpoint()
    if hasattr(engine.module, "config"):
        engine.export(folder / "model")
    return describe_engine(engine)


@pytest.mark.parametrize("name", ["gpt_oss", extra("deepseek_v3"), extra("granitemoe"), extra("qwen3_moe")])
def test_a_run_hops_from_mesh_to_mesh_and_exports(name, tmp_path):
    runs = [run_on(layout, name, steps=len(HOPS), optimizer=ADAMW) for layout in HOPS]
    for run, layout in zip(runs, HOPS, strict=True):
        result = run_ranks(layout.ranks, go_on, run, layout.stage, tmp_path, transport="deferred")[0]
    expected = runs[0].reference()
    assert_equal(result | {"norms": None}, expected | {"norms": None})
    assert_equal(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "model").named_parameters()), expected["weights"])
    folders = (tmp_path / "run" / f"global_step{step + 1}" for step in range(len(HOPS)))
    versions = [json.loads((folder / "manifest.json").read_text())["version"] for folder in folders]
    assert versions == [1 + (layout.expert > 1) for layout in HOPS]


def hop_with_listed_experts(folder, hops):
    for ranks, stage, size in hops:
        result = run_ranks(ranks, go_on, listed_run(size, steps=3), stage, folder)[0]
    return result


def test_listed_experts_hop_too(tmp_path):
    result = hop_with_listed_experts(tmp_path, [(4, 3, 2), (3, 0, 3), (1, 2, 1)])
    assert_equal(result | {"norms": None}, listed_run(1, steps=3).reference() | {"norms": None})


def loaded(make_run, stage, folder):
    engine = make_run().engine(stage)
    engine.load_checkpoint(folder)
    state = describe_engine(engine)
    return state["weights"] | state["state"]


STORED = {"listed": partial(listed_run, 1), "stacked": partial(run_on, Layout(1, 0), "qwen3_moe", optimizer=ADAMW)}


@pytest.mark.parametrize("kind", STORED)
def test_a_checkpoint_of_version_2_opens_whole(kind):
    assert_identical(loaded(STORED[kind], 1, FIXTURE / kind), load_file(FIXTURE / kind / "expected.safetensors"))


@pytest.mark.parametrize("change", [{"expert_size": 3}, {"cut": {"dim": 0, "parts": [{"size": 5}], "owner": 2}}])
def test_an_impossible_split_is_damage(change, tmp_path):
    content = json.loads((FIXTURE / "listed/global_step1/manifest.json").read_text())
    next(entry for entry in content["tensors"] if "expert_size" in entry).update(change)
    del content["checksum"]
    (tmp_path / "global_step1").mkdir()
    (tmp_path / "global_step1/manifest.json").write_bytes(seal(content))
    with pytest.raises(sw.CheckpointError, match=r"equal groups|has an owner"):
        listed_run(1).engine(0).load_checkpoint(tmp_path, "global_step1")


def seeded_weights(layout, name):
    with sw.OnDevice(torch.float32):
        model = AutoModelForCausalLM.from_config(FAMILIES[name]().config)
    return describe_engine(run_on(layout, name).engine(layout.stage, model, seed=5))["weights"]


def test_one_seed_gives_one_model():
    expected = seeded_weights(Layout(1, 0), "gpt_oss")
    for layout in Layout(4, 3, 2, 2), Layout(3, 1, expert=3):
        assert_identical(run_ranks(layout.ranks, seeded_weights, layout, "gpt_oss")[-1], expected)


def with_lora(name):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=stacks, init_lora_weights=False)
    return peft.get_peft_model(FAMILIES[name](), config)


def train_and_export(run, stage, folder):
    engine = run.engine(stage)
    result = describe_engine(engine, [run.step(engine, step) for step in range(len(run.batches))])
    engine.export(folder / "adapter")
    engine.export(folder / "merged", merge=True)
    with engine.module.disable_adapter(), torch.no_grad():
        return result, engine(**run.batches[0]).loss


@pytest.mark.parametrize(
    ("name", "layout"),
    list(in_turns(["qwen3_moe", "gpt_oss"], [(Layout(3, 3, expert=3),), (Layout(4, 1, 2, 2),), (Layout(2, 3),)])),
    ids=named,
)
def test_lora_on_stacked_experts_is_pefts(name, layout, tmp_path):
    run = run_on(layout, partial(with_lora, name))
    (result, base_loss), expected = (
        run_ranks(layout.ranks, train_and_export, run, layout.stage, tmp_path)[0],
        run.reference(),
    )
    assert_equal(result, expected)
    assert_equal(base_loss, FAMILIES[name]()(**run.batches[0]).loss.detach())
    tuned = peft.PeftModel.from_pretrained(FAMILIES[name](), tmp_path / "adapter")
    assert_equal(dict(tuned.named_parameters()), expected["weights"])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_equal(merged.state_dict(), tuned.merge_and_unload().state_dict())


def train_from_config(layout, name, keys):
    run = run_on(layout, name, **keys.get("shardwise", {}))
    run = replace(run, make_optimizer=lambda _: None, config=keys | run.config)
    engine = run.engine(layout.stage)
    norms = [run.step(engine, step) for step in range(len(run.batches))]
    return norms, {name: sw.utils.safe_get_full_fp32_param(each) for name, each in engine.module.named_parameters()}


MUON = {"optimizer": {"type": "Muon", "params": {"lr": 0.002, "eps": 1e-3}}}


@pytest.mark.parametrize("layout", [Layout(4, 3, 2, 2), extra(Layout(3, 0, expert=3))], ids=named)
def test_muon_does_not_depend_on_the_mesh(layout):
    expected = train_from_config(Layout(1, 0), "mixtral", MUON)
    assert_equal(run_ranks(layout.ranks, train_from_config, layout, "mixtral", MUON)[-1], expected)


@pytest.mark.parametrize(
    "keys",
    [{"bf16": {"enabled": True}}, {"torch_autocast": {"enabled": True}}, {"fp16": {"enabled": True, "loss_scale": 64}}],
    ids=lambda keys: next(iter(keys)),
)
def test_in_16_bits_the_first_gradient_is_near_fp32s(keys):
    keys = keys | {"optimizer": {"type": "SGD"}}
    norms, _ = run_ranks(2, train_from_config, Layout(2, 3, 2, 2), "granitemoe", keys)[0]
    assert norms[0] == pytest.approx(run_on(Layout(1, 0), "granitemoe").reference()["norms"][0].item(), rel=0.03)


def test_state_in_8_bits_does_not_depend_on_the_mesh():
    model = partial(MIXTURES["mixtral"], hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    keys = {"optimizer": {"type": "AdamW", "params": {"eps": 1e-2}}, "shardwise": {"optimizer_state": "int8"}}
    expected = train_from_config(Layout(1, 0), model, keys)
    assert_equal(run_ranks(4, train_from_config, Layout(4, 3, 2, 2), model, keys)[-1], expected)


def curvature_of(model, batch):
    results = sw.curvature(model, lambda each: each(**batch, output_router_logits=False).loss, max_iter=3, probes=2)
    return {name: (each.top_eigenvalue, each.mean_eigenvalue) for name, each in results.items()}


def measure(run, stage):
    engine = run.engine(stage)
    return curvature_of(engine, rows_of(run.batches[0], engine.data_rank, engine.data_size))


@pytest.mark.parametrize("layout", [Layout(4, 3, 2, 2), Layout(3, 1, expert=3), extra(Layout(3, 0, 3))], ids=named)
def test_curvature_is_one_processs(layout):
    run = run_on(layout, "mixtral")
    expected = curvature_of(seeded(run.make_model), run.batches[0])
    for results in run_ranks(layout.ranks, measure, run, layout.stage):
        assert results == {name: pytest.approx(values, rel=1e-3) for name, values in expected.items()}


def serve(name, settings):
    plain, batch = FAMILIES[name]().eval(), seeded(padded_rows, 3)
    engine = sw.init_inference(FAMILIES[name](), **settings)
    for layer in (each for each in engine.module.modules() if "has_gate" in vars(each)):
        assert len(layer.down_proj) <= -(-layer.num_experts // torch.distributed.get_world_size())
    with torch.no_grad():
        assert_equal(engine(**batch).loss, plain(**batch).loss)
    prompt, options = seeded(plain_rows, 1)["input_ids"], {"max_new_tokens": 4, "output_router_logits": False}
    assert engine.generate(prompt, **options).tolist() == plain.generate(prompt, **options).tolist()


@pytest.mark.parametrize(("name", "ranks", "key"), list(in_turns(MIXTURES, [2, 3], ["mp_size", "ep_size"])))
def test_inference_splits_the_experts(name, ranks, key):
    run_ranks(ranks, serve, name, {key: ranks})
