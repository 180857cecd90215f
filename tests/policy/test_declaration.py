import pickle
from dataclasses import FrozenInstanceError, replace
from types import SimpleNamespace

import pytest

import shardwise as sw
from shardwise.policy import MLP, Attention, FileNames, Norm, Policy, Rotary, policy_for, registry
from tests.policy.support import OWN_POLICY, with_attention
from tests.support.tiny.architectures import ARCHITECTURES


def test_policies_are_frozen_values():
    for policy in (*registry._POLICIES.values(), OWN_POLICY):
        assert {pickle.loads(pickle.dumps(policy))} == {replace(policy)}
    with pytest.raises(FrozenInstanceError):
        OWN_POLICY.attention.heads = 3


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Attention(qkv="qkv", output="o", heads=2), "layout must be one of 'concatenated'"),
        (lambda: Attention(qkv="qkv", layout="mine", output="o", heads=2), "not 'mine'"),
        (lambda: Attention(qkv=["q", "k", "v"], layout="interleaved", output="o", heads=2), "layout must be left out"),
        (lambda: Attention(qkv=["q", "kv"], output="o", heads=2), "one fused layer, or"),
        (lambda: Attention(qkv=None, output="o", heads=2), "qkv must be dotted names"),
        (lambda: with_attention(OWN_POLICY, attributes={"n": "head"}), "'heads', 'kv_heads'"),
        (lambda: with_attention(OWN_POLICY, attributes=["num_heads"]), "attributes must be a dict"),
        (lambda: MLP(up="a..b", down="c", width=3), "up must be a module's dotted name"),
        (lambda: Policy("h.*", attention="attn"), "shardwise.policy.Attention"),
        (lambda: Policy("h.*", norm="rms"), "shardwise.policy.Norm"),
        (lambda: Policy("h.*", file_names={"a": "b"}), "shardwise.policy.FileNames"),
        (lambda: FileNames(renames={"a": 1}), "renames must be"),
        (lambda: FileNames(prefixes=["model."]), "prefixes must be dotted names"),
        (lambda: sw.register_policy(OWN_POLICY, "mine"), "model_type` or a module class"),
        (lambda: sw.register_policy("mine", "layers.*"), "must be a shardwise.Policy"),
        (lambda: with_attention(OWN_POLICY, scaling="sqrt").resolve(None), "one of 'none', 'usual', 'mup'"),
        (lambda: with_attention(OWN_POLICY, kv_heads=4).resolve(None), "6 heads do not divide"),
        (lambda: with_attention(OWN_POLICY, heads=2.5).resolve(None), "positive whole number, not 2.5"),
        (lambda: replace(OWN_POLICY, norm=Norm(kind="kind", eps=0)).resolve({"kind": "batch"}), "not 'batch'"),
        (lambda: policy_for("llama").resolve(SimpleNamespace()), "'hidden_size', but the config has no such"),
    ],
)
def test_a_wrong_declaration_is_refused(declare, message):
    with pytest.raises(sw.ConfigError, match=message):
        declare()


def test_rescaled_rotary_positions_say_so():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    config = ARCHITECTURES["llama"].make(rope_parameters=rope).config
    assert policy_for("llama").resolve(config).attention.positions == Rotary(base=500.0, size=4, variant="linear")


_QKV = "layers.0.self_attention.query_key_value.weight"


@pytest.mark.parametrize(
    ("name", "key", "expected"),
    [
        ("megatron-gpt", f"language_model.encoder.{_QKV}", f"language_model.encoder.{_QKV}"),
        ("megatron-gpt", f"module.model.language_model.encoder.{_QKV}", f"language_model.encoder.{_QKV}"),
        ("megatron-gpt", "transformer.layers.0.attention.query_key_value.weight", f"language_model.encoder.{_QKV}"),
        (
            "megatron-gpt",
            "transformer.layers.1.post_attention_layernorm.bias",
            "language_model.encoder.layers.1.post_attention_layernorm.bias",
        ),
        ("megatron-gpt", "model.transformer.surplus", "model.transformer.surplus"),
        ("gpt_neox", "embed_out.weight", "lm_head.weight"),
        ("bert", "embeddings.LayerNorm.gamma", "bert.embeddings.LayerNorm.weight"),
    ],
)
def test_names_in_files(name, key, expected):
    assert policy_for(name).name_in_model(key, ARCHITECTURES[name].make().state_dict()) == expected


def test_a_name_that_the_model_has_is_never_changed():
    policy = Policy("h.*", file_names=FileNames(prefixes=["model"], renames={"old": "new"}))
    known = {"old.weight", "new.weight", "model.old.weight"}
    assert all(policy.name_in_model(key, known) == key for key in known)
