"""What the decoder cannot compute exactly, it declines with the reason."""

import copy
from dataclasses import replace

import pytest
import torch

from shardwise.kernels import native
from shardwise.policy import policy_for
from tests.infer.cpu_decoder.support import assert_decodes_like, built, inject, make
from tests.support.tiny.architectures import grouped, transformer

DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}
UNCAPPED = {"hidden_act": "gelu_new", "attn_logit_softcapping": None, "layer_types": ["full_attention"] * 2}
LLAMA = policy_for("llama")


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("bert", {}, "no causal decoder"),
        ("t5", {}, "several stacks"),
        ("opt", {"word_embed_proj_dim": 12}, "does not describe model.decoder.project_"),
        ("opt", {"do_layer_norm_before": False}, "path of the residual"),
        ("llama", DYNAMIC, "'dynamic'"),
        ("llama", {"hidden_act": "mish"}, "'mish'"),
    ],
)
def test_architectures(name, changes, reason):
    assert reason in inject(make(name, **changes))[1].get()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "changes", "policy", "reason"),
    [
        ("llama", {"logits_scaling": 1.02}, LLAMA, "after the output layer"),  # which Llama ignores
        ("granite", {"attention_multiplier": 0.1}, LLAMA, "logits differ"),
        ("olmo", {}, None, "no policy"),
        ("gemma", {"head_dim": 4}, LLAMA, "logits differ"),
        ("gemma2", {"head_dim": 4, "hidden_act": "gelu_new"}, LLAMA, "attn_logit_softcapping"),
        ("mistral", {"sliding_window": 30}, LLAMA, "sliding window"),
        ("gemma2", UNCAPPED, LLAMA, "does not describe model.layers.0.pre_feedforward_layernorm"),
        ("llama", {}, replace(LLAMA, norm=None), "does not state its norm"),
        ("llama", {}, replace(LLAMA, parallel_residual=True), "logits differ"),
    ],
)
def test_policies_that_do_not_tell_all(name, changes, policy, reason, dtype):
    model = transformer(name, **grouped(4, 2), **changes)
    assert reason in inject(model, policy=policy, dtype=dtype)[1].get()


@pytest.mark.parametrize(("dtype", "scaling"), [("float32", 0.49), ("int8", 0.42)])
def test_a_slightly_wrong_fact_shows(dtype, scaling):
    policy = replace(LLAMA, attention=replace(LLAMA.attention, scaling=scaling))  # it is 0.5
    assert "logits differ" in inject(make("llama"), policy=policy, dtype=dtype)[1].get()


def test_the_decoder_follows_changes_to_the_model():
    engine, current = inject(make("llama"))
    model, first = engine.module, built(current)
    model(torch.tensor([[1]]))
    assert current.get() is first
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        assert current.get() == "model.layers.1.mlp has a forward hook"
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None):
        assert "hook on all modules" in current.get()
    model.model.norm.forward = lambda hidden: hidden
    assert current.get() == "the forward of model.norm was replaced"
    del model.model.norm.forward
    model.double()
    assert "no packed, fp32, bf16 or fp16 matrix" in current.get()
    assert_decodes_like(first, make("llama"))  # it keeps what it points to alive
    model.float()
    model(torch.tensor([[1]]), output_hidden_states=True)  # leaves hooks behind that only watch
    assert_decodes_like(built(current), make("llama"))
    assert_decodes_like(built(copy.deepcopy(current)), make("llama"))


def test_the_decoder_follows_edits_that_change_no_version():
    engine, current = inject(make("llama"), dtype=torch.bfloat16)
    model = engine.module.model

    def logits():
        decoder = built(current)
        return decoder.step(decoder.new_cache(1, 3), [0], [[5, 9, 2]])

    before = logits()
    assert current.get() is current.get()
    model.norm.weight.data.neg_()
    assert torch.equal(logits(), -before)
    model.config.is_causal = False
    assert isinstance(current.get(), str)
    model.config.is_causal = True
    assert torch.equal(logits(), -before)
    for layer in model.layers:
        layer.self_attn.scaling = 3.0
    assert "logits differ" in current.get()


def test_without_native_kernels(monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    assert "native kernels" in inject(make("llama"))[1].get()
