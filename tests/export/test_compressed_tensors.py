"""transformers, with the compressed-tensors package, reads what was written."""

import copy
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import shardwise as sw
from shardwise.export.output import QuantizedOutput, restrictions_for
from shardwise.export.sources.packed import from_packed
from shardwise.formats import Format, dequantize, quantize
from shardwise.models import Companions
from shardwise.nn.quantized_weight import PackedMatrix, QuantizedWeight, trade_places
from shardwise.quant.targets import find_targets, usual_targets
from tests.quant.mixtures import mixture
from tests.recipes.tiny import tiny_model
from tests.support.turns import extra

FORMAT = "compressed-tensors"
IDS = torch.arange(5, 17).view(2, 6)


@torch.no_grad()
def mixed(architecture="llama", **changes):
    """A packed model that has each of the formats somewhere, and its twin in floats."""
    model = tiny_model(architecture, hidden_size=64, **{"intermediate_size": 128} | changes).eval()
    twin, targets, turns = copy.deepcopy(model), find_targets(model), cycle(range(11))
    restrictions = restrictions_for(FORMAT, model, targets)
    for target in targets:
        if formats := restrictions.formats(target):
            packed = quantize(target.param, formats[next(turns) % len(formats)])
            twin.get_parameter(target.name).copy_(dequantize(packed))
            trade_places(target.param, QuantizedWeight(PackedMatrix(packed), False, torch.float32))
    return model, twin


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"attention_bias": True}),
        ("gpt_neox", {}),  # untied, and its files have another name for the output layer
        pytest.param("gemma2", {}, marks=pytest.mark.exhaustive),
        pytest.param("phi", {}, marks=pytest.mark.exhaustive),
        pytest.param("opt", {"ffn_dim": 96, "word_embed_proj_dim": 32}, marks=pytest.mark.exhaustive),
    ],
)
def test_transformers_computes_the_same_logits(tmp_path, architecture, changes):
    model, twin = mixed(architecture, **changes)
    QuantizedOutput(path := tmp_path / "out", FORMAT).write(from_packed(model), Companions("tiny"))
    loaded, info = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        assert torch.equal(loaded(IDS).logits, twin(IDS).logits)
    twin.save_pretrained(tmp_path / "floats")
    ours, theirs = (set(load_file(folder / "model.safetensors")) for folder in (path, tmp_path / "floats"))
    assert {key.removesuffix("_packed") for key in ours if not key.endswith(("_scale", "_shape"))} == theirs


@pytest.mark.parametrize("name", ["mixtral", "glm4_moe", "llama4_text", extra("qwen2_moe"), extra("qwen3_moe")])
def test_each_expert_is_a_matrix_of_its_own(tmp_path, name):
    model, twin, calibration = mixture(name), mixture(name), list(torch.randint(3, 30, (4, 1, 40)))
    sw.quantize(model, 4.9, calibration, format=FORMAT, out=tmp_path / "out")
    is_narrowed = name != "llama4_text"  # transformers unpacks stacks in the scales' dtype, and lists Llama 4's experts
    twin.load_state_dict(
        {key: each.half() if is_narrowed and each.dim() == 3 else each for key, each in model.state_dict().items()}
    )
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        torch.testing.assert_close(torch.nn.Module.float(loaded)(IDS).logits, twin(IDS).logits, rtol=0, atol=1e-5)
    keys = [key for key in load_file(tmp_path / "out/model.safetensors") if ".1." in key and ".experts.4." in key]
    assert sorted(key.rpartition(".")[2] for key in keys) == sorted(
        3 * ["weight_packed", "weight_scale", "weight_shape"]
    )


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss"])
def test_experts_that_are_published_stacked_are_refused(name):
    with pytest.raises(sw.ModelError, match="stacked, and the format's readers"):
        restrictions_for(FORMAT, model := mixture(name), usual_targets(model))


def test_experts_of_several_formats_are_refused(tmp_path):
    sw.init_inference(model := mixture(), dtype="int8", quant={"bits": {"1.mlp.experts.down_proj": None}})
    with pytest.raises(sw.ModelError, match="not all packed in one format"):
        QuantizedOutput(tmp_path, FORMAT).write(from_packed(model), Companions("tiny"))


def test_reading_every_layer_as_the_first_group_fails_loudly(tmp_path):
    """transformers does so with `dequantize=True`. If it learns better, the weights must be right."""
    model, twin = mixed()
    QuantizedOutput(tmp_path, FORMAT).write(from_packed(model), Companions("tiny"))
    try:
        loaded = AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=CompressedTensorsConfig(dequantize=True)
        )
    except (RuntimeError, ValueError):
        return
    with torch.no_grad():
        torch.testing.assert_close(loaded(IDS).logits, twin(IDS).logits, atol=0.05, rtol=0)


def test_the_restrictions_are_vllms():
    model = tiny_model(hidden_size=64, intermediate_size=96, tie_word_embeddings=False)
    targets = {target.name.removesuffix(".weight"): target for target in find_targets(model)}
    restrictions = restrictions_for(FORMAT, model, list(targets.values()))
    assert restrictions.formats(targets["lm_head"]) == restrictions.formats(targets["model.embed_tokens"]) == ()
    assert restrictions.formats(targets["model.layers.1.mlp.down_proj"]) == (Format(4, positive=True), Format(8))
    assert {each.group_size for each in restrictions.formats(targets["model.layers.1.mlp.up_proj"])} == {32, 64}
    fused = [["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]]
    expected = [[targets[f"model.layers.{index}.{name}_proj"] for name in names] for index in (0, 1) for names in fused]
    assert restrictions.together == expected


@pytest.mark.parametrize(
    ("format", "architecture", "message"),
    [
        (FORMAT, "gpt2", "Conv1D"),
        (FORMAT, "llama", "48 inputs"),
        (FORMAT, "mamba", "a convolution"),
        (FORMAT, None, "no model of transformers"),
        ("gguf", "mamba", "no policy names an architecture"),
        ("gguf", None, "no model of transformers"),
    ],
)
def test_a_model_that_the_format_cannot_hold(format, architecture, message):
    model = tiny_model(architecture) if architecture else torch.nn.Sequential(torch.nn.Linear(32, 32))
    with pytest.raises(sw.ModelError, match=message):
        restrictions_for(format, model, find_targets(model))


def test_gguf_needs_a_tokenizer(tmp_path):
    with pytest.raises(sw.ModelError, match="holds a tokenizer too"):
        QuantizedOutput(tmp_path, "gguf").check_model(mixed()[1], Companions("tiny"))
