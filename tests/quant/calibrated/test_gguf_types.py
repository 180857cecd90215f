"""How a budget of bits turns into GGUF's types."""

import copy

import gguf
import pytest
import torch
import transformers

import shardwise as sw
from tests.cli.test_commands import result_of
from tests.export.families import family
from tests.recipes.tiny import prose, tiny_tokenizer

TEXT, OTHER = torch.randint(320, (6, 128), generator=torch.Generator().manual_seed(0)).split([4, 2])


def small(name="llama", **changes):
    return family(name, num_hidden_layers=1, **changes).requires_grad_(False)


def types_in(report):
    return {each.name.split(".")[-2]: each.gguf_type or f"Q{each.bits}_0" for each in report.matrices}


def divergence(original, model):
    before, after = (each(OTHER).logits.log_softmax(2) for each in (original, model))
    return float((before.exp() * (before - after)).sum(2).mean())


def test_the_file_holds_the_packed_model_within_the_budget(tmp_path):
    small("granitemoe").save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").requires_grad_(False)
    report = sw.quantize(model, 3.7, TEXT, format="gguf", out=tmp_path / "a.gguf")
    tensors = {each.name: each for each in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    inner = [each for name, each in tensors.items() if "blk" in name and each.tensor_type.name != "F32"]
    assert 3.4 < 8 * sum(each.n_bytes for each in inner) / sum(each.n_elements for each in inner) <= 3.7
    assert tensors["blk.0.ffn_down_exps.weight"].tensor_type.name in ("IQ4_NL", "Q4_0", "Q5_0"), "it has 96 inputs"
    assert tensors["blk.0.ffn_gate_inp.weight"].tensor_type.name == "F32"
    assert (up := tensors["blk.0.ffn_up_exps.weight"]).tensor_type.name in str(report)
    expected = model.model.layers[0].block_sparse_moe.experts.gate_up_proj.clone()[:, 96:]
    assert torch.equal(torch.tensor(gguf.dequantize(up.data, up.tensor_type)), expected)
    logits = model(OTHER).logits
    torch.testing.assert_close(sw.init_inference(model)(OTHER).logits, logits, rtol=0, atol=0.05 * logits.abs().max())


def test_plain_rounding_takes_the_widest_types_that_fit():
    expected = {3.8: ("Q3_K", "Q4_0"), 4.4: ("IQ4_XS", "Q4_0"), 4.5: ("Q4_0", "Q4_0"), 7: ("Q6_K", "Q5_0")}
    for bits, pair in expected.items():
        found = types_in(sw.quantize(small(), bits, method="rtn", format="gguf", embedding_bits=6))
        assert (found["up_proj"], found["down_proj"], found["lm_head"]) == (*pair, "Q6_K")
    report = sw.quantize(small(intermediate_size=70), 3.5, method="rtn", format="gguf")
    assert [each.name for each in report.floats] == ["model.layers.0.mlp.down_proj.weight"]
    with pytest.raises(sw.ConfigError, match="too few"):
        sw.quantize(small(), 2.7, TEXT, format="gguf")


@pytest.mark.parametrize("format", ["gguf", pytest.param("shardwise", marks=pytest.mark.exhaustive)])
def test_the_output_layers_errors_cancel(format):
    """As in trained models, its inputs have a large part in common."""
    original = small("gpt_neox")
    original.gpt_neox.final_layer_norm.bias.mul_(8)
    ours, plain = copy.deepcopy(original), copy.deepcopy(original)
    report = sw.quantize(ours, 8.5, TEXT, format=format, embedding_bits=3)
    sw.quantize(plain, 8.5, method="rtn", format=format, embedding_bits=3)
    assert (measured := divergence(original, ours)) < 0.5 * divergence(original, plain)
    assert sum(each.predicted_damage for each in report.matrices) == pytest.approx(measured, rel=0.5)


def test_the_embedding_follows_the_blocks_but_avoids_long_groups_of_uneven_inputs():
    assert types_in(sw.quantize(small(), 8.5, TEXT, format="gguf"))["lm_head"] == "Q8_0"
    assert types_in(sw.quantize(small(), 3.5, TEXT, format="gguf"))["lm_head"] in ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K")
    model = small()
    model.model.norm.weight[0] *= 1000
    model.lm_head.weight[:, 0] = 0
    assert types_in(sw.quantize(model, 3.5, TEXT, format="gguf"))["lm_head"] in ("IQ4_NL", "Q4_0", "Q5_0")


@pytest.mark.exhaustive
def test_two_ranks_choose_as_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small().save_pretrained("base")
    tiny_tokenizer().save_pretrained("base")
    (tmp_path / "a.txt").write_text(prose(2000))
    command = ["quantize", "base", "--data", "a.txt", "--seq-len", "64", "--tokens", "1024", "--bits", "3.6"]
    command += ["--format", "gguf", "--out"]
    one, two = result_of(*command, "1.gguf"), result_of(*command, "2.gguf", "--ranks", "2")
    assert (two["bytes"], two["kl"]) == (one["bytes"], pytest.approx(one["kl"], rel=0.2))
