"""The `gguf` package reads what was written. test_llama_cpp.py runs it."""

import json
from contextlib import closing

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, pre_tokenizers, processors

import shardwise as sw
from shardwise.config.quantization import Quantization
from shardwise.export.output import restrictions_for
from shardwise.export.sources.packed import from_weights
from shardwise.export.writers.gguf import write_gguf
from shardwise.loading import build_model, open_weights
from shardwise.quant.targets import choose_formats, find_targets
from tests.export.families import FAMILIES, LLAMA3
from tests.quant.support import dequantized
from tests.recipes.tiny import CHAT_TEMPLATE, tiny_tokenizer
from tests.support.tiny.architectures import transformer

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}
SIZES |= {"num_hidden_layers": 1, "vocab_size": 330, "max_position_embeddings": 64, "head_dim": 16}


def written(folder, kind="llama", tokenizer=None, asked=Quantization(8), **changes):  # noqa: B008
    original = transformer(kind, **SIZES | changes)
    original.save_pretrained(folder)
    model = build_model(folder, None)
    with closing(open_weights(model, folder)) as weights:
        exported = from_weights(model, weights, choose_formats(find_targets(model), asked) if asked else {})
        write_gguf(exported, folder / "a.gguf", tokenizer or tiny_tokenizer())
    reader = gguf.GGUFReader(folder / "a.gguf")
    tensors = {each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}
    return original, {key: field.contents() for key, field in reader.fields.items()}, tensors


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"attention_bias": True}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3", {"head_dim": 32})],
)
def test_codes_and_scales_are_carried_over(tmp_path, kind, changes):
    widths = {"q_proj": 5, "up_proj": 8, "v_proj": None}
    model, _, tensors = written(tmp_path, kind, asked=Quantization(4, by_name=tuple(widths.items())), **changes)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], 1)
    for name, expected in dequantized(model, 4, widths=widths).named_parameters():
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):  # a pair of llama.cpp's lies side by side
            expected = expected[[row // 16 * 16 + row % 16 // 2 + row % 2 * 8 for row in range(len(expected))]]
        assert torch.equal(tensors.pop(names.get_name(name, (".weight", ".bias"))), expected), name
    assert not tensors


def test_the_description_and_the_tokenizer(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    _, fields, _ = written(tmp_path, "mistral", tokenizer, None, sliding_window=20, eos_token_id=[1, 3])
    expected = {"context_length": 20, "attention.head_count_kv": 2, "attention.key_length": 16, "block_count": 1}
    assert {key: fields[f"llama.{key}"] for key in expected} == expected
    expected = {"model": "gpt2", "pre": "gpt-2", "eos_token_id": 1, "eot_token_id": 3, "add_bos_token": False}
    assert {key: fields[f"tokenizer.ggml.{key}"] for key in expected} == expected
    tokens, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert (len(set(tokens)), kinds[0], kinds[9], kinds[len(tokenizer) - 1], kinds[-1]) == (330, 3, 1, 4, 5)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    assert [merge.split(" ") for merge in fields["tokenizer.ggml.merges"]] == merges
    assert fields["tokenizer.chat_template"] == CHAT_TEMPLATE


def splitting(*steps):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    return tokenizer


def pieces(merges=(("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "ab"))):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab", "▁ab"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.LlamaTokenizer(vocabulary, list(merges))
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def test_llama_cpps_names_for_tokenizers(tmp_path):
    digits = splitting(pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False))
    qwen = transformers.Qwen2Tokenizer({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}, [("a", "b")])
    for tokenizer, name in (digits, "smollm"), (qwen, "qwen2"):
        assert written(tmp_path, tokenizer=tokenizer)[1]["tokenizer.ggml.pre"] == name
    fields = {key.removeprefix("tokenizer.ggml."): v for key, v in written(tmp_path, tokenizer=pieces())[1].items()}
    assert (fields["model"], fields["add_space_prefix"], fields["add_bos_token"]) == ("llama", True, True)
    assert (fields["token_type"][:4], fields["scores"][262:265]) == ([2, 3, 3, 6], [0, -1, -2])


def test_rope_scaling(tmp_path):
    model, fields, tensors = written(tmp_path, rope_parameters=LLAMA3)
    plain = fields["llama.rope.freq_base"] ** -(torch.arange(8) / 8)
    torch.testing.assert_close(plain / tensors["rope_freqs.weight"], model.model.rotary_emb.inv_freq)
    _, fields, _ = written(tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0})
    assert (fields["llama.rope.scaling.type"], fields["llama.rope.scaling.factor"]) == ("linear", 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "phi3"}, "no policy names"),
        ({"hidden_act": "gelu"}, "activation"),
        ({"intermediate_size": 70}, "cannot be cut"),
        ({"kind": "qwen3", "attention_bias": True}, "no place for"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "would not scale"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 9.0}}, "would not scale"),
        ({"asked": Quantization(6)}, "4, 5 or 8 bits"),
        ({"asked": Quantization(4, symmetric=False)}, "symmetric groups"),
        ({"vocab_size": 200}, "only 200 embeddings"),
        ({"tokenizer": lambda: splitting(pre_tokenizers.Split(Regex("x"), "isolated"))}, "no name for"),
        ({"tokenizer": lambda: pieces([("▁", "a"), ("a", "b"), ("▁a", "b")])}, "merges in another way"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, changes, message):
    with pytest.raises(sw.ModelError, match=message):
        written(tmp_path, **{key: value() if callable(value) else value for key, value in changes.items()})
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scales attention"),
        ("gemma2", {"query_pre_attn_scalar": 24}, "query_pre_attn_scalar"),
        ("gemma2", {"tie_word_embeddings": False}, "no place for lm_head"),
        ("gemma3_text", {"layer_types": 3 * ["sliding_attention", "full_attention"]}, "one layer of 6"),
        ("qwen3_moe", {"norm_topk_prob": False}, "normalizes"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "every layer"),
        ("llama4_text", {"use_qk_norm": False}, "use_qk_norm"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "limit of 7"),
        ("deepseek_v3", {"rope_interleave": False}, "side by side"),
    ],
)
def test_a_variant_that_llama_cpp_lacks_is_refused_on_meta(name, changes, message):
    with torch.device("meta"):
        model = transformer(name, **FAMILIES[name] | changes)
    with pytest.raises(sw.ModelError, match=message):
        restrictions_for("gguf", model, find_targets(model))
