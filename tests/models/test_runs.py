"""Every command takes what `train` and `quantize` leave."""

import shutil
from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.recipes.lora import LoraFlags
from tests.models.support import assert_serves, evaluated, generated, loss_of, quantized, text_of, trained
from tests.recipes.finetune.test_qlora import rounded
from tests.recipes.plan.support import plan
from tests.recipes.runs import make_request, run
from tests.recipes.tiny import save_tiny_model, tiny_tokenizer
from tests.support.turns import extra

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KINDS = {"full": LoraFlags(), "lora": LoraFlags(3), "qlora": LoraFlags(3, base_bits=3)}


@pytest.fixture(scope="module")
def runs_by_kind(tmp_path_factory):
    return cache(lambda kind: make_runs(tmp_path_factory.mktemp(kind), KINDS[kind]))


@pytest.fixture
def runs(request, runs_by_kind):
    return runs_by_kind(request.param)


def make_runs(folder, lora):
    """A folder with a run that was stopped and a copy that was finished at that step, and the model of both."""
    asked = make_request(folder, "gpt2" if lora.base_bits else "llama", model_changes={}, lora=lora, lr=0.03)
    run(asked, stop_at=3)
    shutil.copytree(asked.out, folder / "finished")
    run(replace(asked, out=folder / "finished", steps=3))
    asked.out.rename(folder / "stopped")
    if lora.rank is None:
        return folder, AutoModelForCausalLM.from_pretrained(folder / "finished/model")
    base = rounded(asked.model, lora.base_bits) if lora.base_bits else AutoModelForCausalLM.from_pretrained(asked.model)
    return folder, peft.PeftModel.from_pretrained(base, folder / "finished/model").merge_and_unload()


@pytest.mark.parametrize("runs", KINDS, indirect=True)
@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_eval_and_generate_take_a_run(runs, name, tmp_path):
    folder, model = runs
    assert evaluated(folder / name, tmp_path) == pytest.approx(loss_of(model), rel=1e-5)
    assert generated(folder / name, tmp_path) == text_of(model)
    assert_serves(folder / name, model)


@pytest.mark.parametrize(
    ("runs", "name"),
    [
        extra("full", "stopped"),
        ("lora", "finished"),
        ("qlora", "stopped"),
        extra("lora", "stopped"),
        extra("qlora", "finished"),
    ],
    indirect=["runs"],
)
def test_quantize_train_and_plan_take_a_run(runs, name, tmp_path):
    folder, model = runs
    model.save_pretrained(plain := tmp_path / "plain")
    tiny_tokenizer().save_pretrained(plain)
    ours, theirs = (quantized(each, tmp_path / f"packed-{each.name}") for each in (folder / name, plain))
    assert (ours / "quantized.safetensors").read_bytes() == (theirs / "quantized.safetensors").read_bytes()
    assert trained(folder / name, tmp_path / "next") == pytest.approx(trained(plain, tmp_path / "alike"), rel=1e-5)
    if name == "stopped" and model.config.model_type == "gpt2":
        assert (
            plan(str(folder / name), "--ranks=1", "--memory=9GB", "--seq-len=2")["parameters"] == model.num_parameters()
        )


@pytest.mark.parametrize("runs", ["qlora"], indirect=True)
def test_the_width_of_a_base_goes_with_the_adapter_or_is_found_in_the_run(runs, tmp_path):
    folder, model = runs
    shutil.copytree(folder / "finished/model", tmp_path / "alone")
    assert evaluated(tmp_path / "alone", tmp_path) == pytest.approx(loss_of(model), rel=1e-5)
    assert_serves(tmp_path / "alone", model)
    assert generated(folder / "base", tmp_path, adapter=str(tmp_path / "alone")) == text_of(model)
    shutil.copytree(folder / "finished", tmp_path / "earlier")
    (tmp_path / "earlier/model/base_quantization.json").unlink()  # as version 0.1 left a run
    assert_serves(tmp_path / "earlier/model", model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("runs", ["lora"], indirect=True)
def test_an_adapter_on_an_adapter_must_be_merged(runs, tmp_path):
    folder, model = runs
    with pytest.raises(sw.ConfigError, match=r"is an adapter, .* Add --merge"):
        trained(folder / "finished", tmp_path / "next", lora=LoraFlags(2))
    loss = trained(folder / "finished", tmp_path / "next", lora=LoraFlags(2, merge=True))
    assert loss == pytest.approx(trained(folder / "finished", tmp_path / "full"), rel=1e-5)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "next/model")
    assert not torch.equal(merged.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.up_proj.weight)
    assert_serves(tmp_path / "next/checkpoints", merged)


def test_a_stopped_adapter_is_refused_a_base_that_has_changed(tmp_path):
    run(request := make_request(tmp_path, lora=LoraFlags(3)), stop_at=2)
    save_tiny_model(tmp_path / "base", "gpt2", seed=1)
    with pytest.raises(sw.ModelError, match="now has other weights"):
        sw.init_inference(request.out)


def test_train_takes_a_quantized_model(tmp_path):
    packed = quantized(base := save_tiny_model(tmp_path / "base"), tmp_path / "packed")
    assert trained(packed, tmp_path / "full") == pytest.approx(trained(base, tmp_path / "alike"), rel=1e-2)
    trained(packed, tmp_path / "lora", lora=LoraFlags(3))
    assert evaluated(tmp_path / "lora", tmp_path) < evaluated(packed, tmp_path)
