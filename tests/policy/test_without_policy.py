"""Models that are split by transformers' `tp_plan` or by DeepSpeed's `injection_policy`."""

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.policy import make_plan
from tests.policy.support import INPUTS, OwnBlock, OwnModel, assert_split_matches
from tests.support.tiny.architectures import ARCHITECTURES, SIZES, grouped, text_inputs, transformer

_HEADS = {**grouped(9, 3), "head_dim": 4}


@pytest.mark.parametrize(
    ("model_type", "settings", "tensor_size", "regions", "gathering"),
    [
        ("vaultgemma", _HEADS, 2, 4, 0),
        ("phimoe", {**grouped(2, 1), "intermediate_size": 12}, 3, 2, 0),  # its experts stay whole
        ("phi", {**grouped(4, 2), "qk_layernorm": True}, 3, 4, 0),  # its plan forgets these norms
        ("granite_swa", _HEADS, 2, 4, 0),  # a sink for each head
        ("flex_olmo", {**grouped(5, 1), "intermediate_size": 12}, 3, 0, 6),  # norms across heads
        ("glm", _HEADS, 2, 2, 2),  # a fused gate and up
        ("cohere", {**grouped(9, 3), "use_qk_norm": True}, 2, 2, 6),  # its plan forgets norms with a row for each head
    ],
)
def test_a_tp_plan_matches_the_plain_model(model_type, settings, tensor_size, regions, gathering):
    model = transformer(model_type, **settings)
    plan = make_plan(model, tensor_size)
    assert (len(plan.regions), len(plan.gathering)) == (regions, gathering)
    cut = assert_split_matches(model, INPUTS, tensor_size)
    assert {"model.embed_tokens.weight", "model.layers.1.self_attn.q_proj.weight"} <= cut


def test_a_tp_plan_is_not_trusted_with_an_mlp_that_mixes_its_features():
    """Gemma 3n's MLP takes a mean over its width, and its last layers borrow the keys of earlier ones."""
    model = transformer(
        "gemma3n_text",
        **grouped(6, 2),
        head_dim=6,
        layer_types=["full_attention"] * 2,
        num_kv_shared_layers=1,
        activation_sparsity_pattern=[0.9, 0.0],
        vocab_size_per_layer_input=67,
        hidden_size_per_layer_input=5,
    )
    plan = make_plan(model, 3)
    assert [region.owner for region in plan.regions] == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    sw.check_policy(model, text_inputs(left=False), tensor_size=3)


def test_an_unknown_style_is_refused_by_name():
    model = transformer("olmo", **grouped(4, 2))
    model.tp_plan = {**model.tp_plan, "model.layers.*.mlp.up_proj": "packed_colwise"}
    with pytest.raises(sw.ModelError, match=r"'model.layers.0.mlp.up_proj' .* 'packed_colwise'"):
        make_plan(model, 2)


def test_a_tp_plan_of_the_vocabulary_alone_is_none():
    with pytest.raises(sw.ModelError, match=r"DiffLlamaForCausalLM \(model_type 'diffllama'\).* no policy"):
        make_plan(transformer("diffllama", **grouped(4, 2)), 2)


def block_class(model):
    return type(next(module for module in model.modules() if isinstance(module, nn.ModuleList))[0])


_BART = {"d_model": 20, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 37, "decoder_ffn_dim": 37}


@pytest.mark.parametrize(
    ("model_type", "auto", "settings", "names", "regions"),
    [
        ("electra", "AutoModelForMaskedLM", {**SIZES, "intermediate_size": 37}, "output.dense", 4),
        ("olmo", "AutoModelForCausalLM", grouped(4, 2), ("self_attn.o_proj", ".down_proj"), 4),
        ("bart", "AutoModelForCausalLM", {**_BART, "decoder_attention_heads": 5}, ("out_proj", "fc2"), 3),
        ("xglm", "AutoModelForCausalLM", {**SIZES, "ffn_dim": 37}, ("out_proj", "fc2"), 4),
    ],
)
def test_an_injection_policy_matches_the_plain_model(model_type, auto, settings, names, regions):
    model = transformer(model_type, auto, **settings)
    injection_policy = {block_class(model): names}
    assert len(make_plan(model, 3, injection_policy=injection_policy).regions) == regions
    sw.check_policy(model, text_inputs(left=False), tensor_size=3, injection_policy=injection_policy)


def test_layers_that_may_read_another_input_are_not_fused():
    model = transformer("bart", **_BART, decoder_attention_heads=5)
    plan = make_plan(model, 2, injection_policy={block_class(model): ("out_proj", "fc2")})
    assert [region.same_input for region in plan.regions] == [False, False, True]
    assert all(region.same_input for region in make_plan(transformer("olmo", **grouped(4, 2)), 2).regions)


def test_names_that_agree_with_a_policy_use_it():
    model = ARCHITECTURES["t5"].make()
    block, names = block_class(model), ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")
    assert make_plan(model, 2, injection_policy={block: names}) == make_plan(model, 2)
    for wrong in (names[:2], (*names, "SelfAttention.v")):
        with pytest.raises(sw.ConfigError, match=r"but its policy says \['layer.0.SelfAttention.o', 'layer.1.Dense"):
            make_plan(model, 2, injection_policy={block: wrong})


class Separate(nn.Module):
    """An attention that is told which attributes it has."""

    def __init__(self, **attributes):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(12, 12) for _ in range(4))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (self.h, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(-2))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.out = nn.Linear(12, 37), nn.Linear(37, 12)

    def forward(self, x):
        x = self.up(x)
        return self.out(x - x.mean(-1, keepdim=True))


class ReadsItsWeight(Centred):
    def forward(self, x):
        return self.up(x) @ self.out.weight.T


def sandwich(middle):
    return nn.ModuleDict({"up": nn.Linear(12, 37), "middle": middle, "out": nn.Linear(37, 12)})


@pytest.mark.parametrize(
    ("block", "names", "message"),
    [
        (OwnBlock(), ("attention.out", "mlp.2"), r"'0.attention.mix' gives 40.* fused layer's layout is unknown"),
        (Separate(h=3), "out", "no attribute such as head_dim"),
        (Separate(h=3, head_dim=4), "out", r"nothing says what 'h' \(3\)"),
        (Separate(head_dim=5), "out", "do not fit"),
        (Separate(head_dim=4, scale=nn.Parameter(torch.ones(1))), "out", "nothing says what 'scale'"),
        (Separate(head_dim=4, norm=nn.LayerNorm(12)), "out", "nothing says what 'weight' of '0.norm'"),
        (sandwich(nn.PReLU()), "out", "nothing says what 'weight' of '0.middle'"),
        (sandwich(nn.RMSNorm(37, elementwise_affine=False)), "out", "'0.middle' .* normalizes"),
        (sandwich(nn.Softmax(-1)), "out", "may mix the features"),
        (Centred(), "out", r"calls mean\(\)"),
        (ReadsItsWeight(), "out", "reads the weight of '0.out'"),
        (Separate(head_dim=4), ("out", "v"), "which layers of '0' .* lead to"),
        (Centred(), ("up", "out"), "no linear layer of its block is left"),
        (Centred(), "t", "no layer of Centred ends so. Its linear layers: up, out"),
        (Centred(), (), "maps a class of block to"),
        (Centred(), Centred, "given as policy="),
    ],
)
def test_an_injection_policy_never_guesses(block, names, message):
    with pytest.raises(sw.ConfigError, match=message):
        make_plan(nn.Sequential(block), 2, injection_policy={type(block): names})


def test_an_injection_policy_must_name_a_class_in_the_model():
    with pytest.raises(sw.ConfigError, match="names Centred, but OwnModel holds none"):
        make_plan(OwnModel(), 2, injection_policy={Centred: "out"})
