import json
import math

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel

import shardwise as sw
from shardwise.data.corpus import Corpus
from shardwise.data.excerpts import hold_out, ids_of, sample_marked
from shardwise.quant.calibrated.streaming import Journal
from tests.cli.test_commands import invoke, result_of
from tests.export.families import family
from tests.quant.support import assert_same_values, dequantized
from tests.recipes.tiny import documents, encode_all, plain_loss, prose, tiny_model, tiny_tokenizer, write_records

QUANTIZE = ["quantize", "base", "--method", "rtn", "--out", "out"]
CALIBRATE = ["quantize", "base", "--data", "long.txt", "--out", "out", "--bits"]


def base():
    return tiny_model(intermediate_size=64).eval()


@pytest.fixture
def folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    base().save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    if not getattr(request, "param", False):  # the picture takes longer than all the rest, so one test draws it
        monkeypatch.setattr(sw.QuantizationReport, "save_picture", lambda *_: None)
    write_records(tmp_path / "a.jsonl", documents(12))
    (tmp_path / "long.txt").write_text(prose(600), "utf-8")
    (tmp_path / "short.txt").write_text(prose(9), "utf-8")
    return tmp_path


def scores(original, other, rows):
    """Both perplexities, and the KL."""
    with torch.no_grad():
        log_p, log_q = (
            [m(torch.tensor([row[:-1]])).logits[0].log_softmax(1) for row in rows] for m in (original, other)
        )
    labels = torch.tensor([token for row in rows for token in row[1:]])
    losses = [torch.nn.functional.nll_loss(torch.cat(each), labels) for each in (log_p, log_q)]
    log_p, log_q = torch.cat(log_p), torch.cat(log_q)
    return [*(math.exp(each) for each in losses), float((log_p.exp() * (log_p - log_q)).sum(1).mean())]


def reported(result):
    return pytest.approx([result[key] for key in ("perplexity_before", "perplexity_after", "kl")], rel=2e-3)


@pytest.mark.parametrize("folder", ["with the picture"], indirect=True)
def test_it_writes_what_the_library_makes_of_the_rows_and_scores_the_others(folder):
    base().bfloat16().save_pretrained("base")
    result = result_of(*CALIBRATE, "4.2")
    original, expected = (AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32) for _ in range(2))
    rows, held = hold_out(ids_of(sample_marked(Corpus.find(folder / "long.txt"), tiny_tokenizer(), 8192, 64)))
    assert held
    assert not any(row in rows for row in held)
    whole, rest = ([row for row in rows if (len(row) == 64) == is_whole] for is_whole in (True, False))
    sw.quantize(expected, 4.2, [torch.tensor(each) for each in (whole, rest) if each], evaluation=torch.tensor(held))
    assert_same_values(written := sw.init_inference("out").module, expected)
    assert scores(original, written, held) == reported(result)
    assert 4 < result["bits_per_weight"] <= 4.2
    assert result["bits_per_weight_in_all"] == 8 * result["bytes"] / original.num_parameters()
    assert f"{result['top_token_agreement']:.1%}" in result["table"]
    assert result["bytes_before"] == 2 * original.num_parameters()
    assert len(json.loads((folder / result["report"]).read_text())["matrices"]) == 15
    assert (folder / result["picture"]).read_bytes().startswith(b"\x89PNG")
    again = invoke("quantize", "out", "--data", "long.txt", "--bits", "4", "--out", "twice")
    assert (again.exit_code, "quantized already" in again.output) == (2, True)


@pytest.mark.exhaustive
def test_two_ranks_go_on_from_what_one_had_finished(folder, monkeypatch):
    whole, save = result_of(*CALIBRATE, "4", "--out", "whole"), Journal.save

    def save_and_stop(journal, entry, tensors):
        save(journal, entry, tensors)
        if entry == "block-0":
            raise MemoryError

    monkeypatch.setattr(Journal, "save", save_and_stop)
    assert invoke(*CALIBRATE, "4").exit_code
    assert "Starting anew" in invoke(*CALIBRATE, "4", "--tokens", "500").output
    assert "Starting anew" in invoke(*CALIBRATE, "4").output
    again = invoke(*CALIBRATE, "4", "--ranks", "2")
    assert (again.exit_code, "Going on" in again.output, "Measuring" in again.output) == (0, True, False), again.output
    assert not list((folder / "out").glob(".*unfinished"))
    assert json.loads((folder / "out/quantization-report.json").read_text())["kl"] == pytest.approx(
        whole["kl"], rel=0.2
    )
    assert_same_values(*(sw.init_inference(name).module.model.layers[0] for name in ("out", "whole")))


def test_plain_rounding_gives_the_same_weights_with_text_and_scores_it(folder):
    result = result_of(*QUANTIZE, "--bits", "4.5", "--data", "a.jsonl")
    assert_same_values(written := sw.init_inference("out").module, dequantized(base(), 4, widths={"embed_tokens": 8}))
    assert scores(base(), written, encode_all(documents(12))) == reported(result)


def test_calibrated_for_llama_cpp_and_for_vllm(folder):
    result = result_of(*CALIBRATE, "5.5", "--format", "gguf")
    inside = [each for each in gguf.GGUFReader(result["path"]).tensors if "blk" in each.name and len(each.shape) == 2]
    assert len({each.tensor_type for each in inside}) > 1
    assert 8 * sum(each.n_bytes for each in inside) / sum(each.n_elements for each in inside) <= 5.5
    served = ["--format", "compressed-tensors", "--held-out", "a.jsonl", "--out", "served"]
    result, rows = result_of(*CALIBRATE, "6", *served), encode_all(documents(12))
    floats = AutoModelForCausalLM.from_pretrained("served", dtype=torch.float32)
    assert scores(base(), floats, rows)[2] == pytest.approx(result["kl"], rel=0.1)  # it does not round activations


def test_an_encoder_has_no_perplexity(folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    BertModel(BertConfig(vocab_size=320, **sizes)).save_pretrained("base")
    result = result_of(*CALIBRATE, "5")
    assert (result["bits_per_weight"] <= 5, result["perplexity_after"], result["kl"]) == (True, None, None)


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
    flags = "--data", "a.jsonl", "--steps", "1"
    ours, floats = (result_of("train", name, *flags, "--out", f"{name}-run")["losses"] for name in ("out", "rounded"))
    assert ours == floats


def test_a_training_checkpoint(folder):
    config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 2}}
    sw.initialize(model=base(), config=config)[0].save_checkpoint("run")
    command = ["quantize", "run", "--method", "rtn", "--bits", "8.5", "--out", "out"]
    assert "--tokenizer" in invoke(*command).output
    assert_same_values(sw.init_inference("out").module, dequantized(base()))
    assert_same_values(sw.init_inference("run", dtype=torch.int8).module, dequantized(base()))
    assert invoke(*command, "--format", "gguf").exit_code == 2
    assert result_of(*command, "--format", "gguf", "--tokenizer", "base")["path"] == "out/model.gguf"


def test_the_report_of_a_gguf_counts_no_tower_that_the_file_lacks(tmp_path):
    (model := family("gemma3", num_hidden_layers=1)).save_pretrained(source := tmp_path / "model")
    tiny_tokenizer().save_pretrained(source)
    flags = "--method", "rtn", "--bits", 4.5, "--format", "gguf", "--out", (out := tmp_path / "text.gguf")
    result, count = result_of("quantize", *map(str, (source, *flags))), model.model.language_model.num_parameters()
    assert (result["parameters"], result["bytes_before"]) == (count, 4 * count)
    assert result["bits_per_weight"] == 4.5
    assert result["bits_per_weight_in_all"] == pytest.approx(8 * out.stat().st_size / count)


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
        ([*CALIBRATE, "2"], "too few"),
        ([*QUANTIZE[:2], "--out", "out", "--bits", "4", "--data", "short.txt"], "too little"),
        ([*CALIBRATE, "4", "--tokens", "2"], "too little"),
        ([*CALIBRATE, "4", "--seq-len", "65"], "64 positions"),
        ([*CALIBRATE, "4", "--held-out", "absent.txt"], "absent.txt"),
        ([*QUANTIZE, "--bits", "nan"], "Give a number"),
        ([*QUANTIZE, "--bits", "4", "--format", "gguf"], "take 4.5"),
        ([*QUANTIZE, "--bits", "4.5", "--format", "gguf", "--embedding-bits", "6"], "one of 4, 5, 8"),
        ([*QUANTIZE[:-1], "base", "--bits", "4.5"], "holds other files"),
        ([*QUANTIZE[:-1], "a.jsonl", "--bits", "4.5"], "Cannot write"),
        (["quantize", "./absent", *QUANTIZE[2:], "--bits", "4.5"], "no model folder"),
    ],
)
def test_a_mistake_gets_one_message(folder, arguments, message):
    result = invoke(*arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert not (folder / "out").exists()
