"""Hugging Face folders and hub ids, against `from_pretrained`."""

import json

import pytest
import torch
import transformers
from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.loading import build_model, open_weights
from tests.loading.support import load, on_meta
from tests.materialize.support import assert_identical, scrambled, tiny
from tests.materialize.test_pretrained import saved, without


def edit_config(folder, **changes):
    content = json.loads((folder / "config.json").read_text()) | changes
    text = json.dumps({key: value for key, value in content.items() if value is not None})
    (folder / "config.json").write_text(text, encoding="utf-8-sig")


@pytest.mark.parametrize("family", ["llama", "gpt2", "neox", "bert", "mixtral"])
def test_a_folder_gives_the_saved_model_and_each_rank_reads_only_its_cuts(tmp_path, family):
    reference = saved(tmp_path, family)
    model = build_model(tmp_path, None)
    assert type(model) is type(reference)
    assert not model.training
    assert all(param.is_meta for param in model.parameters())
    assert_identical(load(model, tmp_path, ranks=1 if family == "mixtral" else 3, exact_reads=True), reference)


@pytest.mark.parametrize(("family", "dtype"), [("llama", None), ("llama", torch.float32), ("t5", torch.float16)])
def test_dtypes_are_those_of_from_pretrained(tmp_path, family, dtype):
    reference = scrambled(lambda: tiny(family)).bfloat16()
    reference.save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    model = load(build_model(tmp_path, dtype), tmp_path)
    reference.config.save_pretrained(tmp_path)
    assert_identical(model, type(reference).from_pretrained(tmp_path, dtype=dtype or "auto"))


@pytest.mark.hub
def test_a_hub_id_gives_the_model():
    name = "EleutherAI/pythia-70m"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert_identical(load(build_model(name, None), name, ranks=2, exact_reads=True), reference)


def test_the_weights_decide_a_class_that_the_config_does_not_name(tmp_path):
    saved(tmp_path, "llama", "LlamaForSequenceClassification", tie_word_embeddings=False)
    edit_config(tmp_path, architectures=None)
    assert type(build_model(tmp_path, None)) is transformers.LlamaForSequenceClassification


def test_generation_settings_come_from_their_file_or_an_old_config(tmp_path):
    saved(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 9]}))
    assert build_model(tmp_path, None).generation_config.eos_token_id == [2, 9]
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, num_beams=3)
    assert load(build_model(tmp_path, None), tmp_path).generation_config.num_beams == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "own"}, "never run here"),
        ({"architectures": ["Own"]}, "never run here"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized by another library"),
        ({"hidden_size": "wide"}, "Cannot build the model"),
    ],
)
def test_a_model_that_cannot_be_built_is_refused_and_its_code_is_not_run(tmp_path, changes, message):
    saved(tmp_path, "llama")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}, **changes)
    with pytest.raises(ModelError, match=message):
        build_model(tmp_path, None)
    assert not (tmp_path / "ran").exists()


def test_a_config_cannot_ask_for_a_kernel_from_the_hub(tmp_path):
    saved(tmp_path, "llama")
    edit_config(tmp_path, attn_implementation="somebody/kernel")
    assert build_model(tmp_path, None).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("build", [tiny, lambda *args: on_meta(tiny, *args)], ids=["real", "meta"])
def test_a_new_head_is_an_error_and_an_unused_one_is_not(tmp_path, build):
    reference = saved(tmp_path, "bert", "BertForPreTraining")
    with pytest.raises(ModelError, match=r"Missing from the weights: classifier\.weight, classifier\.bias.*random"):
        open_weights(build("bert", "BertForSequenceClassification"), tmp_path)
    with pytest.warns(UserWarning, match=r"Not used: cls\."):
        assert_identical(load(build("bert", "BertModel"), tmp_path), reference.bert)


@pytest.mark.parametrize("listed_in", ["_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save"])
def test_a_weight_that_transformers_would_leave_random_is_an_error(tmp_path, listed_in):
    saved(tmp_path, "llama", edit=without("layers.1.mlp.up_proj"))
    model = on_meta(tiny, "llama")
    setattr(model, listed_in, ["model.layers.1.mlp.up_proj.weight"])
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj\.weight"):
        open_weights(model, tmp_path)


def test_without_a_checkpoint_real_tensors_stay_and_meta_ones_are_an_error():
    assert not open_weights(nn.Linear(2, 3), None).provides("weight")
    with pytest.raises(ModelError, match=r"1\.weight, 1\.bias are on the meta device"):
        open_weights(nn.Sequential(nn.Linear(2, 3), on_meta(nn.Linear, 3, 2)), None)


def test_wrong_arguments_are_refused(tmp_path):
    model = nn.Linear(2, 3)
    with pytest.raises(ConfigError, match="not a list"):
        open_weights(model, ["a.pt"])
    with pytest.raises(ConfigError, match='has no "type"'):
        open_weights(model, model.state_dict())
    with pytest.raises(ConfigError, match="base_dir"):
        open_weights(model, None, base_dir=tmp_path)
    with pytest.raises(ModelError, match="has no weights"):
        open_weights(model, tmp_path)
    with pytest.raises(ModelError, match="There is no file"):
        open_weights(model, "checkpoints.json")
