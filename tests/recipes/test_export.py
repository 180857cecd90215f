"""`shardwise checkpoint` on what `train` and scripts leave, against transformers and PEFT."""

import json
import os
import shutil
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import shardwise as sw
from shardwise.checkpoint.native.manifest import read_manifest
from shardwise.recipes import checkpoint as offline
from shardwise.recipes.lora import LoraFlags
from tests.cli.test_commands import invoke
from tests.recipes.runs import make_request, run
from tests.recipes.tiny import save_tiny_model
from tests.support.training import assert_equal, assert_identical

TOKENS = torch.arange(3, 15).view(2, 6)
CONFIG = {"train_batch_size": 2, "optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "zero_optimization": {"stage": 3}}


def command(*arguments, status=0):
    result = invoke("checkpoint", *map(str, arguments), "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if status == 0 else result.output


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def adapted(base, adapter):
    return logits(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter))


def plain(folder):
    return logits(AutoModelForCausalLM.from_pretrained(folder))


def train(model, steps=2, **options):
    engine = sw.initialize(model=model, config=CONFIG, **options)[0]
    for _ in range(steps):
        engine.backward(engine(input_ids=TOKENS, labels=TOKENS).loss)
        engine.step()
    return engine


def test_the_commands_take_the_out_folder_of_train(tmp_path):
    run(request := replace(make_request(tmp_path), steps=2))
    assert (
        command("inspect", request.out)["step"] == command("verify", request.out, "--tag", "global_step2")["step"] == 2
    )
    command("export", request.out, "--out", out := tmp_path / "out")
    assert_identical(load_file(out / "model.safetensors"), load_file(request.out / "model/model.safetensors"))
    assert AutoTokenizer.from_pretrained(out).get_vocab() == AutoTokenizer.from_pretrained(request.model).get_vocab()
    assert "--overwrite" in command("export", request.out, "--out", out, "--dtype", "bf16", status=2)
    command("export", request.out, "--out", out, "--dtype", "bf16", "--overwrite")
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    assert "no adapter" in command("export", request.out, "--out", tmp_path / "merged", "--merge", status=2)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_lora_run_is_exported_and_merged_with_no_data(recorded, tmp_path):
    run(request := replace(make_request(tmp_path, "llama", model_changes={}, lora=LoraFlags(2)), steps=2))
    expected = adapted(request.model, request.out / "model")
    assert (expected - plain(request.model)).abs().max() > 1e-3
    shutil.move(request.out / "model", tmp_path / "adapter")
    if not recorded:
        manifest = read_manifest(tag := request.out / "checkpoints/global_step2")
        manifest.run |= {"adapters": {}, "base_config": None, "origin": None}
        (tag / "manifest.json").write_bytes(manifest.to_bytes())
    assert command("export", request.out, "--out", tmp_path / "out")["adapter"]
    assert_identical(adapted(request.model, tmp_path / "out"), expected)
    for source in request.out, tmp_path / "adapter":
        command("export", source, "--out", merged := tmp_path / "merged", "--merge", "--overwrite")
        assert_equal(plain(merged), expected)
        assert (merged / "tokenizer.json").exists()
        assert not (merged / "adapter_config.json").exists()


@pytest.mark.parametrize("exclude", [False, True])
def test_a_scripts_peft_checkpoint_is_exported_as_the_engine_would(exclude, tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama")
    options = {"r": 2, "use_rslora": True, "modules_to_save": ["input_layernorm"], "init_lora_weights": False}
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(**options))
    norm = model.base_model.model.model.norm.requires_grad_(True)
    engine = train(model)
    norm.requires_grad_(False)  # it has been trained all the same
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=exclude)
    engine.export(tmp_path / "engine")
    expected = logits(engine)
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    for name in "adapter_config.json", "adapter_model.safetensors":
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "engine" / name).read_bytes()
    assert_equal(adapted(base, tmp_path / "out"), expected)
    if not exclude:
        shutil.rmtree(base)
    command("export", tmp_path / "run", "--out", tmp_path / "merged", "--merge")
    assert_equal(plain(tmp_path / "merged"), expected)


def from_files(base):
    with sw.OnDevice(torch.float32):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))


def test_an_export_has_the_sources_other_tensors_and_files_also_after_a_resume(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama")
    unused = {"mtp.weight": torch.randn(3, 5).bfloat16()}
    save_file(load_file(base / "model.safetensors") | unused, base / "model.safetensors", {"format": "pt"})
    (base / "additional_chat_templates").mkdir()
    for name in "additional_chat_templates/tools.jinja", "preprocessor_config.json":
        (base / name).write_text("{}")
    model = from_files(base)
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\."]
    engine = train(model, weights=base)
    engine.save_checkpoint(tmp_path / "run")
    engine.export(tmp_path / "first")
    (resumed := train(from_files(base), steps=0)).load_checkpoint(tmp_path / "run")
    resumed.export(tmp_path / "resumed")
    offline.export(tmp_path / "run", tmp_path / "offline")
    for out in (tmp_path / name for name in ("first", "resumed", "offline")):
        stored = load_file(out / "model.safetensors")
        assert stored.keys() == load_file(base / "model.safetensors").keys()
        assert_identical(stored["mtp.weight"], unused["mtp.weight"])
        assert all((out / path.relative_to(base)).exists() for path in base.rglob("*"))


@pytest.mark.parametrize("first", [True, False])
def test_the_scripts_own_tokenizer_wins_whether_it_is_saved_first_or_last(first, tmp_path):
    base, out = save_tiny_model(tmp_path / "base", "llama"), tmp_path / "out"
    tokenizer = AutoTokenizer.from_pretrained(base)
    (base / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": tokenizer.eos_token}}))
    engine = train(AutoModelForCausalLM.from_pretrained(base), steps=0)
    if not first:
        engine.export(out)
        assert AutoTokenizer.from_pretrained(out).pad_token == tokenizer.eos_token
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    tokenizer.save_pretrained(out)
    engine.export(out)
    assert AutoTokenizer.from_pretrained(out).pad_token == "<filler>"
    assert "model.safetensors" in os.listdir(out)


@pytest.mark.parametrize(
    "own", ["tokenizer_config.json", "chat_template.jinja", "preprocessor_config.json", "vocab.py"]
)
def test_a_file_of_the_users_displaces_only_its_own_kind(own, tmp_path):
    base, out = save_tiny_model(tmp_path / "base", "llama"), tmp_path / "out"
    for name in "chat_template.jinja", "preprocessor_config.json":
        (base / name).write_text("{}")
    out.mkdir()
    (out / own).write_text("mine")
    engine = train(AutoModelForCausalLM.from_pretrained(base), steps=0)
    displaced = {"tokenizer.json", "chat_template.jinja"} if own == "tokenizer_config.json" else set()
    for _ in range(2):
        engine.export(out)
        assert {path.name for path in out.glob("[!.]*")} == {own, *os.listdir(base)} - displaced
        assert (out / own).read_text() == "mine"


def test_an_export_removes_no_file_that_only_sounds_like_a_tokenizers(tmp_path):
    engine = train(AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "base", "llama")), steps=0)
    own = [save_tiny_model(tmp_path / "out") / name for name in ("vocab.py", "word_counts.json", "chat_template.md")]
    for path in own:
        path.write_text("mine")
    engine.export(tmp_path / "out", overwrite=True)
    assert all(path.exists() for path in own)


def test_an_export_keeps_its_tokenizer_when_the_source_has_gone(tmp_path):
    engine = train(AutoModelForCausalLM.from_pretrained(base := save_tiny_model(tmp_path / "base", "llama")), steps=0)
    engine.export(out := tmp_path / "out")
    before = sorted(os.listdir(out))
    shutil.rmtree(base)
    engine.export(out)
    assert sorted(os.listdir(out)) == before


def test_a_run_whose_model_has_moved_still_writes_its_unused_tensors(tmp_path):
    request = replace(make_request(tmp_path, "llama", model_changes={}), steps=1)
    file, unused = tmp_path / "base/model.safetensors", torch.randn(3, 5)
    save_file(load_file(file) | {"mtp.weight": unused}, file, {"format": "pt"})
    with mock.patch.object(LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"^mtp\."]):
        run(request)
        result = run(replace(request, model=str(file.parent.rename(tmp_path / "moved")), steps=2))
    assert "The export" not in result["notes"]
    assert_identical(load_file(request.out / "model/model.safetensors")["mtp.weight"], unused)
