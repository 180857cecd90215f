"""Every registered policy splits its architecture rightly, and every fact in it is true."""

import functools

import pytest
import torch
from safetensors import safe_open
from torch import nn

import shardwise as sw
from shardwise.policy import find_blocks, make_plan, policy_for, registry
from shardwise.policy.blocks import describe
from shardwise.policy.bytecode import reads_weight
from shardwise.policy.tree import Tree
from tests.policy.reference import ReferenceBlock
from tests.policy.support import INPUTS, OWN_POLICY, OwnModel, assert_split_matches
from tests.support.models import VOCABULARY
from tests.support.ranks import run_ranks
from tests.support.tiny import families
from tests.support.tiny.architectures import ARCHITECTURES
from tests.support.turns import in_turns

TOWERS = {"clip_text_model", "clip_vision_model"}  # both are in the model of "clip"
NAMES = sorted(registry._POLICIES.keys() - TOWERS - families.MODEL_TYPES)  # those have test_families.py
tiny = functools.cache(lambda name: ARCHITECTURES[name].make())


def ids(cases):
    return [f"{name}-{'-'.join(changes)}".strip("-") for name, changes, *_ in cases]


@pytest.mark.parametrize(("name", "tensor_size"), [*in_turns(NAMES, [1, 2]), *((name, 3) for name in NAMES)])
def test_logits_and_gradients_match_the_plain_model(name, tensor_size):
    model = tiny(name)
    cut = assert_split_matches(model, ARCHITECTURES[name].inputs(), tensor_size)
    if tensor_size > 1:
        blocks = tuple(f"{block}." for block in find_blocks(model))
        wanted = {
            key
            for key, param in model.named_parameters()
            if param.dim() == 2 and (key.startswith(blocks) or len(param) == VOCABULARY)
        }
        if getattr(model.config, "num_key_value_heads", None) == 1:  # every rank holds the only one
            wanted = {key for key in wanted if not key.endswith(("k_proj.weight", "v_proj.weight"))}
        assert wanted <= cut


_TWO_HEADS = {"n_head": 2}
SPLITS = [
    # Fewer heads than ranks, in each layout.
    ("gpt2", _TWO_HEADS, 3),
    ("bloom", _TWO_HEADS, 3),
    ("gpt_neo", {"num_heads": 2}, 3),
    ("opt", {"num_attention_heads": 2}, 3),
    ("phi3", {"num_attention_heads": 2, "num_key_value_heads": 1}, 3),
    ("qwen3", {"num_attention_heads": 2, "num_key_value_heads": 1}, 3),
    ("megatron-gpt", {"num_attention_heads": 1, "ffn_hidden_size": 1}, 2),
    ("codegen", {"n_head": 12}, 2),
    ("llama", {"intermediate_size": 96, "vocab_size": 81}, 3),
    ("llama", {"hidden_act": "prelu"}, 2),
    ("opt", {"activation_function": "prelu"}, 2),
    ("gpt2", {"add_cross_attention": True}, 2),
    ("bert", {"chunk_size_feed_forward": 1}, 2),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, 2),
]


@pytest.mark.parametrize(("name", "changes", "tensor_size"), SPLITS, ids=ids(SPLITS))
def test_other_configurations_match_too(name, changes, tensor_size):
    assert assert_split_matches(ARCHITECTURES[name].make(**changes), ARCHITECTURES[name].inputs(), tensor_size)


def with_biases(model):
    for name, param in model.named_parameters():
        if name.endswith("bias"):
            param.data.normal_(std=0.1)
    return model.eval()


def serve(model, dtype):
    served = sw.init_inference(model, tensor_parallel={"tp_size": 2}, dtype=dtype)
    return served(**INPUTS).logits, served.generate(INPUTS["input_ids"], max_new_tokens=4, do_sample=False)


def test_blooms_sliced_products_give_transformers_logits():
    model = with_biases(ARCHITECTURES["bloom"].make(slow_but_exact=True, pretraining_tp=2))
    expected = model(**INPUTS).logits, model.generate(INPUTS["input_ids"], max_new_tokens=4, do_sample=False)
    for result in run_ranks(2, serve, model, torch.float32):
        torch.testing.assert_close(result, expected)
    assert_split_matches(model, INPUTS, 2)
    assert make_plan(ARCHITECTURES["bloom"].make(pretraining_tp=4), 2).regions


class SlicingMLP(nn.Module):
    """As in the code that comes with many relatives of Llama."""

    def __init__(self, mlp):
        super().__init__()
        self.config, self.gate_proj, self.up_proj, self.down_proj = (
            mlp.config,
            mlp.gate_proj,
            mlp.up_proj,
            mlp.down_proj,
        )

    def forward(self, x):
        inner, slices = self.gate_proj(x).relu() * self.up_proj(x), self.config.pretraining_tp
        if slices == 1:
            return self.down_proj(inner)
        return sum(map(nn.functional.linear, inner.chunk(slices, -1), self.down_proj.weight.chunk(slices, 1)))


@pytest.mark.parametrize("slices", [1, 2])
def test_layers_that_the_models_own_code_bypasses_stay_whole(slices):
    model = ARCHITECTURES["llama"].make(pretraining_tp=slices)
    for block in model.model.layers:
        block.mlp = SlicingMLP(block.mlp)
    assert_split_matches(model, INPUTS, 2)
    assert any(region.owner.endswith("mlp") for region in make_plan(model, 2).regions) == (slices == 1)


def test_transformers_code_reads_no_other_weight_that_a_policy_splits():
    """A new release may add a switch like BLOOM's. T5 asks only for the type of its weight."""
    read = set()
    for name in NAMES:
        tree = Tree(tiny(name))
        for region in make_plan(tree.model, 2).regions:
            for layer in (*region.columns, region.row):
                own = layer.name.rpartition(".")[2]
                if any(reads_weight(module, {own}) for module in tree.ancestors(tree.modules[layer.name])):
                    read.add((name, own))
    assert read == {("bloom", "dense"), ("bloom", "dense_4h_to_h"), ("t5", "wo"), ("mt5", "wo")}


def assert_facts_are_true(model, inputs, policy=None):
    calls, described = {}, describe(model, policy)
    assert list(described) == list(find_blocks(model, policy))
    for name in described:
        model.get_submodule(name).register_forward_hook(
            lambda _, args, kwargs, output, name=name: calls.update({name: (args, kwargs, output)}), with_kwargs=True
        )
    whole = model(**{key: value[:1] if torch.is_tensor(value) else value for key, value in inputs.items()})  # unpadded
    relative_bias = None
    for name, facts in described.items():
        block, (args, kwargs, output) = model.get_submodule(name), calls[name]
        for parameter, _ in facts.attention.head_parameters:
            relative_bias = block.get_parameter(parameter)
        reference = ReferenceBlock(facts, block, relative_bias)
        computed = reference(
            args[0] if args else kwargs["hidden_states"], getattr(whole, "encoder_last_hidden_state", None)
        )
        torch.testing.assert_close(computed, output[0] if isinstance(output, tuple) else output, rtol=1e-5, atol=1e-5)


_ROPE = {"rope_type": "default", "rope_theta": 7.0}
FACTS = [
    *((name, {}) for name in NAMES),
    ("llama", {"hidden_act": "relu", "rms_norm_eps": 0.1, "rope_parameters": _ROPE}),
    ("mistral", {"sliding_window": None}),
    ("smollm3", {"use_sliding_window": False}),
    ("gemma", {"use_bidirectional_attention": True}),
    ("gpt2", {"scale_attn_weights": False, "n_inner": None}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
    ("gptj", {"rotary_dim": 4, "activation_function": "silu"}),
    ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 0.4}),
    ("opt", {"do_layer_norm_before": False}),
    ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    ("bloom", {"apply_residual_connection_post_layernorm": True}),
    ("bert", {"is_decoder": True}),
    ("t5", {"feed_forward_proj": "gated-gelu"}),
]


@pytest.mark.parametrize(("name", "changes"), FACTS, ids=ids(FACTS))
def test_the_facts_alone_reproduce_each_block(name, changes):
    assert_facts_are_true(ARCHITECTURES[name].make(**changes), ARCHITECTURES[name].inputs())


def test_the_facts_of_a_model_with_no_config():
    assert_facts_are_true(OwnModel(), INPUTS, OWN_POLICY)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "megatron-gpt"])
def test_file_names_lead_to_the_model_with_or_without_its_head(name, tmp_path):
    model, policy = tiny(name), policy_for(name)
    model.save_pretrained(tmp_path)
    with safe_open(tmp_path / "model.safetensors", "pt") as file:
        saved = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    whole, backbone = model.state_dict(), model.base_model.state_dict()
    for key, value in saved.items():
        assert torch.equal(whole[policy.name_in_model(key, whole)], value)
    for key, value in backbone.items():
        assert torch.equal(whole[policy.name_in_model(key, whole)], value)
    assert {policy.name_in_model(key, backbone) for key in whole} >= backbone.keys()


@pytest.mark.parametrize("name", NAMES)
def test_a_plan_needs_no_weights(name):
    with torch.device("meta"):
        empty = ARCHITECTURES[name].make()
    assert make_plan(empty, 3) == make_plan(tiny(name), 3)
