"""What vLLM, transformers and llama.cpp make of the files that the command writes."""

import json
import logging

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file

import shardwise as sw
from shardwise.formats import Format, dequantize, quantize
from tests.cli.test_commands import invoke, result_of
from tests.quant.support import relative_error
from tests.recipes.tiny import prose, save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.tiny.architectures import scrambled

IDS = torch.arange(5, 17).view(2, 6)
ROUND = ["quantize", "base", "--method", "rtn", "--bits", "4.5", "--out", "out"]
SERVED = ["--format", "compressed-tensors"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sw.QuantizationReport, "save_picture", lambda *_: None)  # it takes longer than all the rest
    return tmp_path


def scales_in(folder):
    return torch.cat([v.flatten() for k, v in load_file(f"{folder}/model.safetensors").items() if k.endswith("_scale")])


@pytest.mark.parametrize(("method", "bits"), [("rtn", 4.5), ("rtn", 8.5), ("curvature", 6)])
def test_compressed_tensors_have_positive_scales_and_the_models_values(method, bits):
    model = tiny_model(intermediate_size=64).eval().requires_grad_(False)
    model.model.layers[0].mlp.up_proj.weight[3] = 0
    text = torch.randint(320, (3, 40), generator=torch.Generator().manual_seed(0))
    sw.quantize(model, bits, text, method=method, format="compressed-tensors", out="out")
    assert (scales_in("out") > 0).all()
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    loaded(IDS)  # unpacks the weights
    for name, expected in model.state_dict().items():
        assert torch.equal(loaded.get_parameter(name), expected), name


def test_positive_scales_still_use_every_code():
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    groups = weight.view(64, -1, 32)
    step = groups.abs().amax(2, keepdim=True) / 7.5  # as compressed-tensors itself rounds
    usual = ((groups / step).round().clamp(-8, 7) * step).view_as(weight)
    ours = dequantize(quantize(weight, Format(4, positive=True)))
    assert relative_error(ours, weight) < 0.97 * relative_error(usual, weight)


def test_a_quantized_folder_is_converted_only_where_that_is_exact(folder):
    save_tiny_model("base", intermediate_size=64)
    for bits in "4.5", "8.5":
        result_of(*ROUND, "--bits", bits, "--out", bits)
    refused = invoke("quantize", "4.5", *ROUND[2:], *SERVED)
    assert (refused.exit_code, "negative scales" in refused.output, (folder / "out").exists()) == (2, True, False)
    result_of("quantize", "8.5", *ROUND[2:], *SERVED, "--bits", "8.5")
    assert (scales_in("out") > 0).all()


def gemma3(tower_width=64):
    text = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = text | {"intermediate_size": tower_width, "image_size": 28, "patch_size": 14}
    text |= {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 330}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=325
    )
    return scrambled(transformers.Gemma3ForConditionalGeneration(config))


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_calibrated_multimodal_model_is_the_same_in_transformers():
    text = torch.randint(320, (3, 40), generator=torch.Generator().manual_seed(0))
    sw.quantize(model := gemma3(43), 6, text, format="compressed-tensors", out="out")
    (loaded := transformers.AutoModelForImageTextToText.from_pretrained("out"))(IDS)  # unpacks the weights
    for name, expected in model.state_dict().items():
        assert torch.equal(loaded.get_parameter(name), expected), name


def test_transformers_loads_a_multimodal_model_with_its_processor(folder):
    (model := gemma3()).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    names = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
    for name in names:
        (folder / "base" / name).write_text(json.dumps({"processor_class": "Gemma3Processor", "file": name}))
    result_of(*ROUND, *SERVED, "--bits", "8.5")
    loaded, info = transformers.AutoModelForImageTextToText.from_pretrained("out", output_loading_info=True)
    assert not any(info.values()), info
    assert (scales_in("out") > 0).all()
    inputs = {
        "input_ids": torch.tensor([[5, *[325] * 4, 6]]),
        "pixel_values": torch.linspace(-1, 1, 2352).view(1, 3, 28, 28),
    }
    with torch.no_grad():
        assert 0 < relative_error(loaded(**inputs).logits, model(**inputs).logits) < 0.03
    assert all((folder / "out" / name).read_text() == (folder / "base" / name).read_text() for name in names)


def test_a_warning_says_when_transformers_will_not_load_it(caplog):
    config = transformers.GPTBigCodeConfig(
        vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    for model, loads in (transformers.GPTBigCodeForCausalLM(config), False), (tiny_model(intermediate_size=64), True):
        caplog.clear()
        sw.quantize(model, 4.5, method="rtn", format="compressed-tensors", out=str(loads))
        assert ("transformers cannot load" in caplog.text) != loads
    with pytest.raises(AttributeError, match="weight"):
        transformers.AutoModelForCausalLM.from_pretrained("False")


def gguf_of(stops, caplog, **settings):
    """The file's keys, the ids by name, and the warnings."""
    tokenizer, model = tiny_tokenizer(), tiny_model(intermediate_size=64, vocab_size=330)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>", "<wait>", "<more>", "<|eom_id|>"]})
    ids = tokenizer.get_vocab()
    model.generation_config = transformers.GenerationConfig(eos_token_id=[ids[name] for name in stops], **settings)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    caplog.clear()
    sw.quantize(model, 4.5, method="rtn", format="gguf", out="a.gguf")
    fields = {key: field.contents() for key, field in gguf.GGUFReader("a.gguf").fields.items()}
    return (
        fields,
        ids,
        " ".join(r.getMessage() for r in caplog.records if r.name == "shardwise" and r.levelno >= logging.WARNING),
    )


def roles(fields, ids):
    """The keys whose tokens llama.cpp stops at."""
    names, keys = {index: name for name, index in ids.items()}, gguf.Keys.Tokenizer
    found = {"eos": keys.EOS_ID, "eot": keys.EOT_ID, "eom": keys.EOM_ID, "pad": keys.FIM_PAD_ID}
    return {role: names[fields[key]] for role, key in found.items() if key in fields}


def test_gguf_gives_each_stop_token_its_role(caplog):
    fields, ids, warned = gguf_of(["<tool>", "<|eom_id|>", "</s>", "<end>"], caplog)
    assert roles(fields, ids) == {"eos": "</s>", "eot": "<end>", "eom": "<|eom_id|>", "pad": "<tool>"}
    assert not warned
    fields, ids, warned = gguf_of(["<tool>", "<wait>", "<more>", "<end>"], caplog)
    assert roles(fields, ids) == {"eos": "</s>", "eot": "<end>", "eom": "<tool>", "pad": "<wait>"}
    assert "does not stop at '<more>'; it also stops at '</s>'" in warned


def test_gguf_samples_as_transformers_does(caplog):
    def sampling(fields):
        return {key.rpartition(".")[2]: value for key, value in fields.items() if key.startswith("general.sampling.")}

    settings = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "repetition_penalty": 1.25}
    fields, _, warned = gguf_of(["</s>"], caplog, **settings, typical_p=0.9, no_repeat_ngram_size=3)
    order = (found := sampling(fields)).pop("sequence").split(";")
    assert found == {"temp": 0.5, "top_k": 50, "top_p": 0.75, "min_p": 0, "penalty_repeat": 1.25, "penalty_last_n": 64}
    expected = ["penalties", "temperature", "top_k", "top_p", "min_p"]
    assert [name for name in order if name in expected] == expected
    assert ("typical_p=0.9" in warned, "no_repeat_ngram_size=3" in warned) == (True, True)
    assert sampling(gguf_of(["</s>"], caplog)[0])["temp"] == 0, "transformers is greedy unless told to sample"


@pytest.mark.parametrize("flags", [[], ["--data", "a"]])
def test_the_report_counts_stacked_experts(folder, flags):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, num_key_value_heads=1, num_experts=32, vocab_size=320)
    (model := transformers.Qwen3MoeForCausalLM(config).bfloat16()).save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    (folder / "a").write_text(prose(20))
    result, stored = result_of(*ROUND, *flags), load_file("out/quantized.safetensors")
    size = sum(tensor.nbytes for name, tensor in stored.items() if ".layers." in name and tensor.dim() > 1)
    count = sum(param.numel() for param in model.model.layers.parameters() if param.dim() > 1)
    assert result["bits_per_weight"] == 8 * size / count < 5
    assert result["parameters"] == model.num_parameters()
    routers = sum(param.numel() for name, param in model.named_parameters() if name.endswith(".gate.weight"))
    assert f"{routers / count:.1%} of the blocks' weights stay in floats" in result["table"]
    listed = json.loads((folder / result["report"]).read_text())
    assert len(listed["matrices"]) + len(listed["floats"]) == sum(param.dim() > 1 for param in model.parameters())
