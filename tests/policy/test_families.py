"""Today's families equal transformers when they are split or injected, and their policies leave nothing out."""

import re
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch

import shardwise as sw
from shardwise.policy import Mixer, architectures, make_plan, policy_for
from shardwise.policy.blocks import has_plain_attention
from tests.infer.serving import logits, prompts, serve
from tests.policy.support import INPUTS, assert_split_matches
from tests.support.ranks import run_ranks
from tests.support.tiny.architectures import scrambled
from tests.support.tiny.families import FAMILIES
from tests.support.turns import extra

# Those that bring a way of splitting of their own run by default, on ranks that do not divide their heads.
_DEFAULT = {"qwen3_5_moe_text": 2, "gemma4_text": 3, "deepseek_v3": 2, "olmo2": 3, "llama4": 2}
_WHOLE = re.compile(r"router|\.gate$|expert_gate|_a_proj|per_layer|altup|laurel|mamba|vision|visual")


def cases(*sizes):
    return [(name, size) if _DEFAULT.get(name) == size else extra(name, size) for name in FAMILIES for size in sizes]


def outputs(model):
    return logits(model), model.generate(**prompts(), max_new_tokens=5, min_new_tokens=5, do_sample=False)


def served(name):
    return outputs(serve(FAMILIES[name]()))


@pytest.mark.parametrize(("name", "ranks"), cases(1, 2, 3))
def test_injected_logits_and_generation_match_transformers(name, ranks):
    expected = outputs(FAMILIES[name]())
    for found in run_ranks(ranks, served, name):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(("name", "ranks"), cases(2, 3))
def test_training_gives_plain_logits_and_gradients(name, ranks):
    assert assert_split_matches(FAMILIES[name](), INPUTS, ranks)


@pytest.mark.parametrize("name", [name if name in _DEFAULT else extra(name) for name in FAMILIES])
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_linear_layer_of_a_block_is_in_a_region(name, ranks):
    model = FAMILIES[name]()
    inside = {layer.name for region in make_plan(model, ranks).regions for layer in (*region.columns, region.row)}
    linear = {key for key, each in model.named_modules() if isinstance(each, torch.nn.Linear) and ".layers." in key}
    left = {key for key in linear - inside if not _WHOLE.search(key)}
    assert left == {key for key in linear if name == "gemma3n_text" and ".mlp." in key}  # it takes a mean over them


@pytest.mark.parametrize("name", ["deepseek_v3", extra("qwen3_5_text"), extra("qwen3_next"), extra("olmo2")])
def test_with_lora_on_every_layer(name):
    model = peft.get_peft_model(FAMILIES[name](), peft.LoraConfig(r=2, target_modules="all-linear"))
    sw.check_policy(scrambled(model), INPUTS, tensor_size=3)


def latents_under_dropout(model):
    config = {"train_batch_size": 1, "tensor_parallel": {"autotp_size": 2}, "optimizer": {"type": "SGD"}}
    latents = []
    model.get_submodule("base_model.model.model.layers.0.self_attn.kv_a_layernorm").register_forward_hook(
        lambda _, args, output: latents.append(output.detach())
    )
    engine = sw.initialize(model=model, config=config)[0].train()
    engine.backward(engine(**INPUTS).loss)
    return latents


def test_an_adapters_dropout_on_the_latent_is_the_same_on_all_ranks():
    config = peft.LoraConfig(r=2, lora_dropout=0.5, target_modules=["kv_a_proj_with_mqa"])
    model = scrambled(peft.get_peft_model(FAMILIES["deepseek_v3"](), config))
    torch.testing.assert_close(*run_ranks(2, latents_under_dropout, model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("olmo3", {"num_attention_heads": 2, "num_key_value_heads": 2}),
        ("olmo2", {"num_attention_heads": 2, "num_key_value_heads": 1}),
        ("qwen3_next", {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 2}),
    ],
)
def test_fewer_heads_than_ranks(name, changes):
    sw.check_policy(FAMILIES[name](**changes), INPUTS, tensor_size=3)


def test_only_plain_attention_is_vouched_for():
    plain = {name for name in ("gemma2", "llama4_text", "qwen3_next") if has_plain_attention(FAMILIES[name]())}
    assert plain == {"gemma2"}


def test_a_wrong_declaration_is_refused_or_found():
    model, policy = FAMILIES["deepseek_v3"](), policy_for("deepseek_v3")
    mixer = policy.resolve(model.config).mixer
    for changes, message in [
        ({"heads": 4}, "shared evenly by 4 heads"),
        ({"parts": {"self_attn.kv_b_proj": (5, 5)}}, r"size of 45, which is not \[5, 5\]"),
        ({"parameters": "self_attn.sinks"}, "no such parameter"),
        ({"attributes": "self_attn.scaling"}, "no such whole number"),
        ({"shared": {}}, "in backward .*kv_a_proj_with_mqa"),
    ]:
        with pytest.raises(sw.ConfigError, match=message):
            sw.check_policy(model, INPUTS, replace(policy, mixer=replace(mixer, **changes)))
    with pytest.raises(sw.ConfigError, match="among its inputs"):
        Mixer(inputs="a", output="b", heads=2, parts={"c": (1, 1)})
    with pytest.raises(sw.ConfigError, match="goes in head_norms"):
        make_plan(FAMILIES["gemma3_text"](), 2, policy_for("olmo2"))


def test_a_family_takes_at_most_40_lines():
    files = [
        file for file in Path(architectures.__file__).parent.glob("*_family/*.py") if "gpt_family" not in str(file)
    ]
    assert {file.stem for file in files if len(file.read_text().splitlines()) > 40} == {"llama", "qwen3_next"}
