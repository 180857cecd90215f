"""Finding the backbone, checking a policy against the model, and deciding which vocabularies are cut."""

from dataclasses import replace

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import shardwise as sw
from shardwise.policy import Policy, make_plan, policy_for, registry
from shardwise.policy.plan import Plan
from shardwise.policy.splitting.cuts import width_part
from tests.policy.support import INPUTS, OWN_POLICY, OwnModel, assert_split_matches, with_attention
from tests.support.tiny.architectures import ARCHITECTURES, scrambled

llama = ARCHITECTURES["llama"].make


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        return self.inner(**inputs)


class ReadsTheEmbedding(Around):
    def forward(self, input_ids):
        return self.logits(self.inner.model(input_ids).last_hidden_state)

    def logits(self, hidden):
        return hidden @ self.inner.get_input_embeddings().weight.T


class ReadsItsDevice(Around):
    def forward(self, input_ids):
        return self.inner(input_ids.to(self.inner.lm_head.weight.device))


def lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", **options}))


def compiled_blocks(model):
    model.model.layers = nn.ModuleList(map(torch.compile, model.model.layers))
    return model


@pytest.mark.parametrize("wrap", [Around, lora, torch.compile, compiled_blocks, ReadsItsDevice])
@pytest.mark.parametrize("policy", [None, policy_for("llama"), Policy("layers.*.mlp")])
def test_the_backbone_is_found_inside_wrappers(wrap, policy):
    model = wrap(llama())
    plan, modules = make_plan(model, 2, policy), dict(model.named_modules())
    assert [type(modules[region.owner]).__name__ for region in plan.regions] == ["LlamaAttention", "LlamaMLP"] * 2
    (vocabulary,) = plan.vocabularies
    assert [type(modules[name]) for name in (*vocabulary.embeddings, *vocabulary.heads)] == [nn.Embedding, nn.Linear]


def test_two_architectures_in_one_model_each_go_by_their_own_policy():
    plan = make_plan(nn.ModuleDict({"a": llama(), "b": ARCHITECTURES["gpt2"].make(), "c": OwnModel()}), 2)
    assert [(region.owner[0], region.row.transposed) for region in plan.regions] == [("a", False)] * 4 + [
        ("b", True)
    ] * 4


def test_a_policy_from_outside(monkeypatch):
    monkeypatch.setattr(registry, "_POLICIES", {})
    sw.register_policy(OwnModel, OWN_POLICY)
    assert make_plan(Around(OwnModel()), 3) == make_plan(Around(OwnModel()), 3, OWN_POLICY)
    for tensor_size in (2, 3):
        cut = assert_split_matches(OwnModel(), INPUTS, tensor_size, OWN_POLICY)
        assert {"tokens.weight", "logits.bias", "stack.1.attention.mix.weight", "stack.0.mlp.2.weight"} <= cut


def test_a_policy_registered_for_a_model_type_outranks_its_tp_plan(monkeypatch):
    model, policy = llama(), policy_for("llama")
    model.config.model_type = "mine"
    monkeypatch.setattr(registry, "_POLICIES", {})
    sw.register_policy("mine", replace(policy, attention=None, embedding=None))
    plan = make_plan(model, 2)
    assert [region.owner for region in plan.regions] == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert plan.vocabularies == ()


def test_a_custom_layout_with_no_policy_gets_a_clear_error():
    with pytest.raises(sw.ModelError, match=r"Cannot split OwnModel .* no policy .* no transformers tp_plan"):
        make_plan(OwnModel(), 2, Policy("stack.*"))
    assert make_plan(OwnModel(), 1) == Plan(1)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            with_attention(OWN_POLICY, kv_heads=3),
            r"'stack.0.attention.mix' \(Linear\) maps 24 features to 40.* 24 to 48",
        ),
        (with_attention(OWN_POLICY, heads="n_head"), "'n_head', but the model has no config"),
        (with_attention(OWN_POLICY, output="attention.proj"), "has no module 'proj'. Its modules: mix, out"),
        (with_attention(OWN_POLICY, attributes={"attention.n": "heads"}), "has no 'n'"),
        (with_attention(OWN_POLICY, attributes={"attention.nq": "kv_heads"}), "is the kv_heads, 2, but it is 6"),
        (with_attention(OWN_POLICY, head_norms=["attention.q_norm"]), "k_norm' .* which the policy does not name"),
        (with_attention(OWN_POLICY, head_norms=["norm1"]), "not of the head size"),
        (with_attention(OWN_POLICY, head_parameters={"attention.q_norm.weight": 0}), "dimension 0 holds 6 heads"),
        (with_attention(OWN_POLICY, layout="codegen"), "multiple of 4 heads"),
        (replace(OWN_POLICY, mlp=replace(OWN_POLICY.mlp, width=None)), "MLP width 96"),
        (replace(OWN_POLICY, transposed=True), "transposed=False"),
        (replace(OWN_POLICY, embedding="wte"), "has no module 'wte'"),
        (replace(OWN_POLICY, embedding="stack"), "'stack' .* is no embedding"),
        (replace(OWN_POLICY, head="tokens"), "'tokens' .* is no linear layer"),
        (replace(OWN_POLICY, cross_attention=OWN_POLICY.attention), "names 'stack.0.attention.mix' twice"),
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_policy_that_does_not_fit_is_refused(policy, message, ranks):
    with pytest.raises(sw.ConfigError, match=message):
        make_plan(OwnModel(), ranks, policy)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("make", [Doubling, lambda *sizes: parametrizations.weight_norm(nn.Linear(*sizes))])
def test_a_layer_that_is_not_plain_is_refused_by_name(make):
    model = llama()
    model.model.layers[1].mlp.up_proj = make(36, 37)
    with pytest.raises(sw.ModelError, match=r"Cannot split 'model.layers.1.mlp.up_proj'"):
        make_plan(model, 2)
    assert make_plan(model, 1) == Plan(1)


def test_other_adapters_than_lora_are_refused():
    with pytest.raises(sw.ModelError, match=r"Cannot split '.*k_proj'"):
        make_plan(peft.get_peft_model(llama(), peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])), 2)
    with pytest.raises(sw.ModelError, match="prefix tuning"):
        make_plan(peft.get_peft_model(llama(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), 2)


def test_t5_needs_a_head_for_every_rank():
    with pytest.raises(sw.ConfigError, match="Cannot split 5 heads over 6 ranks"):
        make_plan(ARCHITECTURES["t5"].make(), 6)


def _with_max_norm(model):
    model.model.embed_tokens.max_norm = 1.0
    return model


def _with_another_holder(model):
    model.table = model.lm_head.weight
    return model


@pytest.mark.filterwarnings("ignore:Model .*tie_word_embeddings")
@pytest.mark.parametrize(
    "change",
    [
        _with_max_norm,
        _with_another_holder,
        ReadsTheEmbedding,
        lambda model: lora(model, target_modules=["lm_head"]),
        lambda model: lora(model, target_modules=["embed_tokens"]),
        lambda model: lora(model, modules_to_save=["lm_head"]),
        lambda model: lora(model, trainable_token_indices=[3]),
    ],
)
def test_a_vocabulary_that_is_used_in_another_way_stays_whole(change):
    plan = make_plan(change(llama()), 2)
    assert (len(plan.regions), plan.vocabularies) == (4, ())


def test_an_adapted_head_stays_whole_beside_a_cut_embedding():
    model = scrambled(lora(llama(tie_word_embeddings=False), target_modules=["lm_head", "k_proj", "o_proj"]))
    cut = assert_split_matches(model, INPUTS, 2)
    assert any("embed_tokens" in name for name in cut)
    assert not any("lm_head" in name for name in cut)


@pytest.mark.parametrize(
    ("width", "ranks", "unit"), [(1536, 2, 64), (1536, 4, 32), (2560, 3, 64), (96, 3, 4), (1000, 2, 8), (37, 2, 1)]
)
def test_mlp_cuts_fall_on_round_numbers(width, ranks, unit):
    assert width_part(width, ranks).unit == unit
