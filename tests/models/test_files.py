"""A model is what transformers or PEFT makes of its files, or it is refused."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from tests.architectures import shrinking
from tests.models.support import (
    IDS,
    assert_same_logits,
    assert_serves,
    edit_json,
    evaluated,
    generated,
    loss_of,
    quantized,
    save_adapter,
    trained,
)
from tests.recipes.runs import make_request, run, unbroken
from tests.recipes.tiny import save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.ranks import run_ranks
from tests.support.turns import extra

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ONE_ROW = {"train_batch_size": 1}


def blank(folder):
    with sw.OnDevice(torch.float32):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def give_own_head(folder):
    """Under a config that says it is tied. Returns transformers' model."""
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][64:128] += torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return AutoModelForCausalLM.from_pretrained(folder)


def step_with_own_optimizer(folder):
    model = blank(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}, "gradient_clipping": 0}
    engine = sw.initialize(model=model, optimizer=optimizer, config=config, weights=folder)[0]
    engine.backward(engine(IDS, labels=IDS).loss)
    engine.step()
    engine.export(folder / "stepped")


def test_a_stored_head_that_differs_from_the_embedding_is_kept(tmp_path):
    model = give_own_head(folder := save_tiny_model(tmp_path / "base", vocab_size=512))
    assert_serves(folder, model)
    assert_same_logits(sw.init_inference(blank(folder), checkpoint=str(folder)), model)
    assert evaluated(folder, tmp_path) == pytest.approx(loss_of(model), rel=1e-5)
    assert evaluated(quantized(folder, tmp_path / "packed"), tmp_path) == pytest.approx(loss_of(model), rel=1e-2)
    run_ranks(2, step_with_own_optimizer, folder)
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    stepped = AutoModelForCausalLM.from_pretrained(folder / "stepped")
    assert not stepped.config.tie_word_embeddings
    torch.testing.assert_close(stepped.state_dict(), model.state_dict())


def test_a_run_with_such_a_head_resumes(tmp_path):
    request = make_request(tmp_path, "llama", model_changes={})
    give_own_head(tmp_path / "base")
    run(request, stop_at=3)
    assert run(request)["losses"] == unbroken(request)["losses"]
    assert "lm_head.weight" in load_file(request.out / "model/model.safetensors")


def test_a_tie_of_the_users_own_is_never_parted(tmp_path):
    model = nn.Sequential(nn.Embedding(300, 4), nn.Linear(4, 300, bias=False))
    model[1].weight = model[0].weight
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    tensors["1.weight"][150, 2] += 1
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(sw.ModelError, match=r"ties 0\.weight, 1\.weight, but they differ"):
        sw.initialize(model=model, config=ONE_ROW, weights=tmp_path)


COMMANDS = {
    "train": lambda folder: trained(folder, folder.with_name("run")),
    "eval": lambda folder: evaluated(folder, folder.parent),
    "generate": lambda folder: generated(folder, folder.parent),
    "quantize": lambda folder: quantized(folder, folder.with_name("packed")),
    "init_inference": sw.init_inference,
}


@pytest.mark.parametrize("method", ["bitnet", "fbgemm_fp8", extra("gptq")])
def test_another_librarys_quantization_is_refused_by_name(tmp_path, method):
    folder = save_tiny_model(tmp_path / "base")
    edit_json(folder / "config.json", quantization_config={"quant_method": method})
    for call in (
        *COMMANDS.values(),
        lambda folder: sw.initialize(model=tiny_model(), config=ONE_ROW, weights=folder),
        lambda folder: sw.init_inference(tiny_model(), checkpoint=str(folder / "model.safetensors")),
    ):
        with pytest.raises(sw.ModelError, match=f"with {method}, .* floating-point model"):
            call(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", "wide"),
        ("num_attention_heads", 0),
        extra("num_attention_heads", 5),
        ("hidden_act", "smooth"),
        extra("intermediate_size", -4),
        extra("pad_token_id", 9999),
        extra("rms_norm_eps", None),
        extra("dtype", "float7"),
    ],
)
def test_a_bad_value_in_the_config_is_told_by_file_and_key(tmp_path, key, value):
    folder = save_tiny_model(tmp_path / "base")
    edit_json(folder / "config.json", **{key: value})
    for call in COMMANDS.values():
        with pytest.raises(sw.ModelError, match=rf'config\.json .*Check .*"{key}": {json.dumps(value)}') as caught:
            call(folder)
        assert "tokenizer" not in str(caught.value).replace(str(tmp_path), "")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_encoding_of_the_config_is_not_blamed_on_the_tokenizer(tmp_path, encoding):
    config = save_tiny_model(tmp_path / "base") / "config.json"
    config.write_text(config.read_text(), encoding=encoding)
    with pytest.raises(sw.ModelError, match=r"config\.json\. Save it as UTF-8"):
        evaluated(config.parent, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
        extra({"modules_to_save": ["embed_tokens", "lm_head"]}),
        {"use_dora": True},
    ],
    ids=str,
)
def test_an_adapter_on_tied_embeddings_is_pefts(tmp_path, options):
    save_adapter(folder := tmp_path / "adapter", save_tiny_model(tmp_path / "base"), **options)
    model = peft.PeftModel.from_pretrained(tiny_model(), folder)
    assert evaluated(folder, tmp_path) == pytest.approx(loss_of(model), rel=1e-5)
    assert_serves(folder, model)
    assert_same_logits(sw.initialize(model=blank(tmp_path / "base"), config=ONE_ROW, weights=folder)[0], model)


def test_a_model_beside_a_local_adapter_is_its_base_as_in_transformers(tmp_path):
    save_adapter(tmp_path / "both", save_tiny_model(tmp_path / "base"))
    save_tiny_model(tmp_path / "both", seed=1)
    assert_serves(tmp_path / "both", AutoModelForCausalLM.from_pretrained(tmp_path / "both"))
    assert_serves(tmp_path / "both/model.safetensors", tiny_model(seed=1))


def test_a_local_copy_of_a_merged_model_with_its_adapter_counts_it_once(tmp_path):
    model = save_adapter(folder := tmp_path / "both", save_tiny_model(tmp_path / "base", "gpt2")).merge_and_unload()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    assert evaluated(folder, tmp_path) == pytest.approx(loss_of(model), rel=1e-5)


def test_an_adapter_fills_a_model_that_has_its_layers_and_no_other(tmp_path):
    model = save_adapter(folder := tmp_path / "adapter", base := save_tiny_model(tmp_path / "base"))

    def engine_with(**changes):
        with sw.OnDevice(torch.float32):
            config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | changes)
            return sw.initialize(model=peft.get_peft_model(blank(base), config), config=ONE_ROW, weights=folder)[0]

    assert_same_logits(engine := engine_with(), model)
    engine.export(tmp_path / "again")
    assert_same_logits(peft.AutoPeftModel.from_pretrained(tmp_path / "again"), model)
    with pytest.raises(sw.ModelError, match="has lora_alpha 5, and the model's adapter has 6"):
        engine_with(lora_alpha=6)


def test_an_adapter_that_is_its_own_base_is_refused(tmp_path):
    save_adapter(folder := tmp_path / "adapter", save_tiny_model(tmp_path / "base"))
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(folder))
    with pytest.raises(sw.ModelError, match="is its own base"):
        sw.init_inference(folder)


@pytest.mark.parametrize("model_type", ["qwen3_5", extra("llama4")])
def test_an_adapter_for_the_text_model_alone_runs_in_the_model_with_its_tower(tmp_path, model_type):
    (whole := shrinking.tiny_model(model_type)).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    model = save_adapter(folder := tmp_path / "adapter", base, target_modules=["q_proj", "up_proj"])
    assert type(model.get_base_model()) is not type(whole)
    assert_serves(folder, model)
    tokenizer = AutoTokenizer.from_pretrained(base)  # of the model's own class, which splits text in another way
    assert evaluated(folder, tmp_path) == pytest.approx(loss_of(model, tokenizer), rel=1e-5)


def test_a_tokenizer_that_is_saved_over_a_copied_one_replaces_it(tmp_path):
    folder = save_tiny_model(tmp_path / "base")
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<end>"}')
    trained(folder, tmp_path / "run")
    tokenizer = AutoTokenizer.from_pretrained(out := tmp_path / "run/model")
    assert tokenizer.eos_token == AutoTokenizer.from_pretrained(folder).eos_token == "<end>"
    tokenizer.eos_token = "<turn>"
    tokenizer.save_pretrained(out)
    assert AutoTokenizer.from_pretrained(out).eos_token == "<turn>"


class Scaled(nn.Linear):
    scale = None

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


def test_extra_state_in_a_pickle_is_restored_or_refused(tmp_path):
    model, path = nn.Sequential(Scaled(2, 3)), tmp_path / "state.pt"
    model[0].scale = {"by": [torch.tensor([2.0]), 3], "name": "a"}
    torch.save(model.state_dict(), path)
    assert sw.init_inference(nn.Sequential(Scaled(2, 3)), checkpoint=str(path)).module[0].scale == model[0].scale
    model[0].scale = {"by": tmp_path}
    torch.save(model.state_dict(), path)
    with pytest.raises(sw.ModelError, match=r"0\._extra_state in .* could run code"):
        sw.init_inference(nn.Sequential(Scaled(2, 3)), checkpoint=str(path))
