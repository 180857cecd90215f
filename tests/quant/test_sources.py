"""`quantize` and `eval` of adapters and runs, and what goes with the weights."""

import math
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from tests.cli.test_commands import invoke, result_of
from tests.export.test_other_programs import folder  # noqa: F401
from tests.quant.support import assert_same_values, dequantized, packed_weights
from tests.recipes.finetune.test_qlora import rounded
from tests.recipes.tiny import (
    CHAT_TEMPLATE,
    documents,
    encode_all,
    plain_loss,
    save_tiny_model,
    tiny_tokenizer,
    write_records,
)
from tests.support.hub import hub  # noqa: F401

TEMPLATES = {"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"}
ROUND = ["--method", "rtn", "--bits", "8.5", "--out", "out"]


@pytest.fixture(autouse=True)
def base(folder):  # noqa: F811
    tiny_tokenizer(chat_template=TEMPLATES).save_pretrained(save_tiny_model("base", intermediate_size=64))
    write_records(folder / "a.jsonl", documents(12))


def train(*flags):
    result_of(
        "train", "base", "--data", "a.jsonl", "--out", "run", "--steps", "2", "--lr", "0.05", "--lora-rank", "3", *flags
    )


def test_a_finished_lora_run_is_quantized_merged():
    train()
    result_of("quantize", "run", *ROUND)
    merged = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained("base"), "run/model"
    ).merge_and_unload()
    assert_same_values(sw.init_inference("out").module, dequantized(merged))
    assert AutoTokenizer.from_pretrained("out").chat_template == TEMPLATES


def test_a_qlora_adapter_is_scored_on_the_base_that_it_was_trained_on():
    train("--base-bits", "3")
    with torch.no_grad():
        model = peft.PeftModel.from_pretrained(rounded("base", 3), "run/model")
        expected = pytest.approx(math.exp(plain_loss(model, encode_all(documents(12)))), rel=1e-5)
    assert result_of("eval", "run/model", "--data", "a.jsonl")["perplexity"] == expected
    assert "rounded to 3 bits" in " ".join(invoke("eval", "run", "--data", "a.jsonl").output.split())
    assert result_of("quantize", "run", *ROUND, "--data", "a.jsonl")["perplexity_before"] == expected


@pytest.mark.parametrize("in_python", [True, False])
def test_a_model_at_a_revision_gets_that_revisions_tokenizer(hub, in_python):  # noqa: F811
    hub.publish("owner/model", Path("base"), revision="v1")
    tiny_tokenizer("pieces", "{{ messages }}").save_pretrained(save_tiny_model("later", seed=1, intermediate_size=64))
    hub.publish("owner/model", Path("later"))
    if in_python:
        AutoModelForCausalLM.from_pretrained("owner/model")  # so that the cache has both
        sw.quantize(AutoModelForCausalLM.from_pretrained("owner/model", revision="v1"), method="rtn", out="out")
    else:
        result_of("quantize", "owner/model@v1", *ROUND)
    saved = AutoTokenizer.from_pretrained("out")
    assert (saved.get_vocab(), saved.chat_template) == (tiny_tokenizer().get_vocab(), TEMPLATES)


def test_a_matrix_that_the_model_keeps_in_fp32_is_not_rounded():
    def model():
        made = AutoModelForCausalLM.from_pretrained("base")
        made._keep_in_fp32_modules_strict = ["o_proj"]
        return made

    sw.quantize(calibrated := model(), method="rtn")
    for each in calibrated, sw.init_inference(model(), dtype=torch.int8).module:
        assert {name.split(".")[-2] for name in packed_weights(each) if "attn" in name} == {
            "q_proj",
            "k_proj",
            "v_proj",
        }
    named = sw.init_inference(model(), dtype=torch.int8, quant={"bits": {"o_proj": 8}}).module
    assert any("o_proj" in name for name in packed_weights(named))
