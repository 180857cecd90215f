import math

import gguf
import pytest
import torch
from transformers import AutoTokenizer

import shardwise as sw
from tests.cli.test_commands import invoke, result_of
from tests.quant.support import assert_same_values, dequantized
from tests.recipes.tiny import documents, encode_all, plain_loss, tiny_model, tiny_tokenizer, write_records

QUANTIZE = ["quantize", "base", "--method", "rtn", "--out", "out"]


def base():
    return tiny_model(intermediate_size=64).eval()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    base().save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    write_records(tmp_path / "a.jsonl", documents(12))
    return tmp_path


def test_the_widest_width_within_the_budget(folder):
    result = invoke(*QUANTIZE, "--bits", "4")
    assert "have 3 bits" in result.output
    assert "--bits 4.5" in result.output
    result = result_of(*QUANTIZE, "--bits", "4.5", "--embedding-bits", "6")
    assert (result["bits_per_weight"], result["bytes"]) == (4.5, (folder / "out/quantized.safetensors").stat().st_size)
    assert_same_values(sw.init_inference("out").module, dequantized(base(), 4, widths={"embed_tokens": 6}))
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny_tokenizer().chat_template


def test_eval_takes_a_quantized_folder_on_either_side(folder):
    result_of(*QUANTIZE, "--bits", "5.5")
    rounded = dequantized(base(), 5, widths={"embed_tokens": 8})
    rounded.save_pretrained("rounded")
    tiny_tokenizer().save_pretrained("rounded")
    expected = math.exp(plain_loss(rounded, encode_all(documents(12))).item())
    assert result_of("eval", "out", "--data", "a.jsonl")["perplexity"] == pytest.approx(expected, rel=1e-4)
    for pair in ("{}", "base"), ("base", "{}"):
        ours, floats = ([each.format(name) for each in pair] for name in ("out", "rounded"))
        ours, floats = (result_of("eval", a, "--against", b, "--data", "a.jsonl")["kl"] for a, b in (ours, floats))
        assert ours == pytest.approx(floats, rel=2e-3)
    result = invoke("train", "out", "--data", "a.jsonl", "--out", "run")
    assert (result.exit_code, "is quantized" in result.output) == (2, True)


def test_a_training_checkpoint(folder):
    config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 2}}
    sw.initialize(model=base(), config=config)[0].save_checkpoint("run")
    command = ["quantize", "run", "--method", "rtn", "--bits", "8.5", "--out", "out"]
    assert "--tokenizer" in invoke(*command).output
    assert_same_values(sw.init_inference("out").module, dequantized(base()))
    assert_same_values(sw.init_inference("run", dtype=torch.int8).module, dequantized(base()))
    assert invoke(*command, "--format", "gguf").exit_code == 2
    assert result_of(*command, "--format", "gguf", "--tokenizer", "base")["path"] == "out/model.gguf"


def test_gguf_from_floats_or_from_a_quantized_folder(folder):
    assert result_of(*QUANTIZE[:-1], "a.gguf", "--bits", "8", "--format", "gguf")["bits_per_weight"] == 5.5
    result_of(*QUANTIZE, "--bits", "5.5")
    again = ["quantize", "out", "--method", "rtn", "--format", "gguf", "--out", "b.gguf", "--bits"]
    assert "quantized already" in invoke(*again, "4.5").output
    result_of(*again, "5.5")
    first, second = ([each.data.tobytes() for each in gguf.GGUFReader(name).tensors] for name in ("a.gguf", "b.gguf"))
    assert first == second


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "base", "--bits", "4.5", "--out", "out"], "--method"),
        ([*QUANTIZE, "--bits", "2"], "too few"),
        ([*QUANTIZE, "--bits", "nan"], "Give a number"),
        ([*QUANTIZE, "--bits", "4", "--format", "gguf"], "take 4.5"),
        ([*QUANTIZE, "--bits", "4.5", "--format", "gguf", "--embedding-bits", "6"], "4, 5 or 8 bits"),
        ([*QUANTIZE[:-1], "base", "--bits", "4.5"], "holds other files"),
        ([*QUANTIZE[:-1], "a.jsonl", "--bits", "4.5"], "Cannot write"),
        (["quantize", "./absent", *QUANTIZE[2:], "--bits", "4.5"], "no model folder"),
    ],
)
def test_a_mistake_gets_one_message(folder, arguments, message):
    result = invoke(*arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (folder / "out").exists()
