"""Loading weights against `from_pretrained` and `load_state_dict`."""

import json
import os
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import conversion_mapping, core_model_loading

from shardwise.errors import ConfigError, ModelError, UsageError
from shardwise.layout import Cut, Part
from shardwise.loading import open_source
from shardwise.materialize import OnDevice
from tests.materialize.support import FAMILIES, assert_identical, materialize, scrambled, tiny
from tests.support.layouts import layout_of
from tests.support.turns import extra

pytestmark = pytest.mark.filterwarnings("error:.*differ in their heads")


def on_meta(family, architecture=None, **overrides):
    with OnDevice(torch.float32):
        return tiny(family, architecture, **overrides)


def saved(folder, family, architecture=None, edit=None, **overrides):
    model = scrambled(lambda: tiny(family, architecture, **overrides))
    model.save_pretrained(folder)
    if edit is not None:
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        save_file(edit(tensors), folder / "model.safetensors", {"format": "pt"})
    return model


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_equals_the_saved_models(tmp_path, family):
    reference = scrambled(lambda: tiny(family))
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    model = materialize(on_meta(family), tmp_path, ranks=3)
    assert_identical(model, reference)
    assert len(list(model.parameters())) == len(list(reference.parameters()))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_models_built_without_on_device_load_too(tmp_path, device):
    reference = saved(tmp_path, "llama")
    with torch.device(device):
        model = tiny("llama")
    assert_identical(materialize(model, str(tmp_path)), reference)


def test_an_old_bert_file_loads(tmp_path):
    reference = scrambled(lambda: tiny("bert"))
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in reference.state_dict().items()
    }
    torch.save({**old, "bert.embeddings.position_ids": torch.zeros(1, 512)}, tmp_path / "pytorch_model.bin")
    assert_identical(materialize(on_meta("bert"), tmp_path, ranks=2), reference)


def test_prefixes_are_added_and_stale_buffers_skipped(tmp_path):
    stale = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    reference = saved(tmp_path, "gpt2", "GPT2Model", lambda tensors: tensors | stale)
    assert_identical(materialize(on_meta("gpt2"), tmp_path).transformer, reference)


def test_clips_text_tower_loads_from_the_whole_model(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=tiny("clip_text").config.to_dict(), vision_config=vision)
    scrambled(lambda: transformers.CLIPModel(config)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="Not used: logit_scale"):
        model = materialize(on_meta("clip_text"), tmp_path)
    assert_identical(model, transformers.CLIPTextModel.from_pretrained(tmp_path))


def test_another_task_head_is_initialized_with_one_warning(tmp_path):
    reference = saved(tmp_path, "bert")
    model = on_meta("bert", "BertForSequenceClassification")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        materialize(model, tmp_path)
    (message,) = [str(warning.message) for warning in caught]
    assert all(name in message for name in ("classifier.weight", "bert.pooler.dense.weight", "cls.predictions.bias"))
    assert_identical(model.bert.encoder, reference.bert.encoder)
    assert 0.01 < model.classifier.weight.std() < 0.03


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("layers.1.mlp.up_proj"), r"Missing from the weights: model\.layers\.1\.mlp\.up_proj\.weight\. "),
        (without("lm_head"), r"Missing from the weights: lm_head\.weight\. "),
        (lambda t: t | {"model.layers.2.x": torch.ones(1)}, r"Not in the model: model\.layers\.2\.x\. "),
        (lambda t: t | {"extra.weight": torch.ones(1)}, r"Not in the model: extra\.weight\. "),
        (lambda t: t | {"lm_head.bias": torch.ones(67)}, r"Not in the model: lm_head\.bias\. "),
        (lambda t: t | {"model.norm.weight": torch.ones(31)}, r"model\.norm\.weight \(\[31\] in the file, \[32\] in"),
        (lambda t: t | {"model.norm.weight": torch.ones(32).char()}, r"Not floating-point: model\.norm\.weight"),
        (lambda t: t | {"norm.weight": torch.ones(32)}, r"holds model\.norm\.weight twice"),
    ],
)
def test_a_wrong_weight_is_an_error_that_names_it(tmp_path, edit, message):
    saved(tmp_path, "llama", edit=edit, tie_word_embeddings=False)
    with pytest.raises(ModelError, match=message):
        open_source(on_meta("llama", tie_word_embeddings=False), tmp_path, 0)


def test_a_head_is_told_from_a_backbone_that_has_no_prefix(tmp_path):
    saved(tmp_path, "t5")
    with pytest.warns(UserWarning, match=r"training: qa_outputs\.weight, qa_outputs\.bias\.$"):
        open_source(on_meta("t5", "T5ForQuestionAnswering"), tmp_path, 0).close()


def test_another_task_does_not_excuse_the_backbone(tmp_path):
    saved(tmp_path, "t5", "T5EncoderModel")
    with pytest.raises(ModelError, match=r"Missing from the weights: decoder\.block\.0"):
        open_source(on_meta("t5"), tmp_path, 0)
    saved(tmp_path, "llama", "LlamaModel", without("layers.1.mlp.up_proj"))
    with pytest.raises(ModelError, match=r"Missing from the weights: model\.layers\.1\.mlp\.up_proj"):
        open_source(on_meta("llama", "LlamaForSequenceClassification"), tmp_path, 0)


@pytest.mark.parametrize("part", ["layers.0.block_sparse_moe.experts.3.w1", "layers.0.block_sparse_moe.experts.3."])
def test_a_missing_expert_is_an_error(tmp_path, part):
    saved(tmp_path, "mixtral", edit=without(part))
    with pytest.raises(ModelError, match=r"layers\.0\.mlp\.experts\.gate_up_proj"):
        open_source(on_meta("mixtral"), tmp_path, 0)


def test_a_tie_loads_from_either_name_and_two_different_tensors_part_it(tmp_path):
    def under_the_other_name(tensors):
        return {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors.items()}

    reference = saved(tmp_path, "llama", edit=under_the_other_name)
    assert_identical(materialize(on_meta("llama"), tmp_path), reference)
    reference = saved(tmp_path, "llama", tie_word_embeddings=False)
    assert_identical(materialize(on_meta("llama"), tmp_path), reference)


@pytest.mark.parametrize(("cut", "tensor_size"), [(None, 1), (Cut(1, (Part(48), Part(48))), 2)])
def test_a_rank_reads_only_its_own_part_of_stacked_experts(tmp_path, monkeypatch, cut, tensor_size):
    name = "model.layers.1.mlp.experts.gate_up_proj"
    whole = saved(tmp_path, "mixtral").get_parameter(name)
    source = open_source(on_meta("mixtral"), tmp_path, 0)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    layout, rank = layout_of(tuple(whole.shape), 4, tensor_size=tensor_size, cut=cut), 4 * tensor_size - 1
    shard = torch.empty(layout.shard_shape(rank))
    source.fill(name, layout.pieces(rank), shard)
    assert sum(counts) == shard.nbytes
    for piece in layout.pieces(rank):
        assert torch.equal(shard[piece.local.slices], whole[piece.logical.slices])


@pytest.mark.parametrize("transposed", [False, True])
def test_conversions_that_split_or_compute(tmp_path, monkeypatch, transposed):
    operations = [core_model_loading.Transpose(0, 1)] * transposed + [core_model_loading.Chunk(dim=0)]
    split = core_model_loading.WeightConverter("fused.weight", ["gate_proj.weight", "up_proj.weight"], operations)
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda model: [split])
    reference = scrambled(lambda: tiny("llama"))
    tensors = reference.state_dict()
    for name in [name for name in tensors if "gate_proj" in name]:
        fused = torch.cat([tensors.pop(name), tensors.pop(name.replace("gate", "up"))])
        tensors[name.replace("gate_proj", "fused")] = fused.T if transposed else fused
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_identical(materialize(on_meta("llama"), tmp_path, ranks=3), reference)


def test_the_weights_generation_config_is_adopted_unless_the_user_set_one(tmp_path):
    saved(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}), encoding="utf-16")
    assert materialize(on_meta("llama"), tmp_path).generation_config.eos_token_id == [2, 9]
    model = on_meta("llama")
    model.generation_config.eos_token_id = 5
    assert materialize(model, tmp_path).generation_config.eos_token_id == 5


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.empty(5, 3)), nn.BatchNorm1d(3)
        self.register_buffer("steps", torch.arange(4), persistent=False)


def test_a_plain_module_loads_a_state_dict_file(tmp_path):
    reference = scrambled(Plain)
    reference.norm.train()(torch.randn(4, 3))
    torch.save(reference.state_dict(), tmp_path / "plain.pt")
    with OnDevice(torch.float32):
        model = Plain()
    assert_identical(materialize(model, tmp_path / "plain.pt", ranks=2), reference)
    assert_identical(materialize(Plain(), tmp_path / "plain.pt"), reference)
    with torch.device("meta"):
        unrecorded = Plain()
    with pytest.raises(ModelError, match="values of steps are unknown"):
        open_source(unrecorded, tmp_path / "plain.pt", 0)


def test_wrong_uses_are_refused(tmp_path):
    model = nn.Linear(2, 2)
    with pytest.raises(ConfigError, match="not a OrderedDict"):
        open_source(model, model.state_dict(), 0)
    with pytest.raises(ModelError, match="has no weights"):
        open_source(model, tmp_path, 0)
    source = open_source(model, None, 0)
    source.close()
    with pytest.raises(UsageError, match="closed"):
        source.fill("weight", [], torch.empty(0))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "task"),
    [
        extra("HuggingFaceTB/SmolLM2-135M", "CausalLM"),
        ("openai-community/gpt2", "CausalLM"),
        ("EleutherAI/pythia-70m", "CausalLM"),
        ("google-bert/bert-base-uncased", "PreTraining"),
        extra("google-t5/t5-small", "Seq2SeqLM"),
    ],
)
def test_published_models_equal_from_pretrained(name, task):
    auto = getattr(transformers, f"AutoModelFor{task}")
    config = transformers.AutoConfig.from_pretrained(name)
    with OnDevice(torch.float32):
        model = auto.from_config(config)
    assert_identical(materialize(model, name, ranks=2), auto.from_pretrained(name, dtype=torch.float32))
