"""Adapters and merged models against PEFT's `save_pretrained` and its forward pass."""

import errno
import json
import os
import weakref
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.checkpoint.native.manifest import read_manifest
from shardwise.recipes import checkpoint as offline
from shardwise.storage.destination import Destination
from tests.export.test_huggingface import contents
from tests.export.test_huggingface import export as export_folder
from tests.support import models
from tests.support.adapters import adapted, stirred

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.tensor([[5, 66, 9, 3], [7, 4, 4, 30]])


def export(model, folder, writer=True, **options):
    names, state = [], model.state_dict()
    export_folder(model, folder, lambda name: names.append(name) or state[name].clone(), writer=writer, **options)
    return names


def logits(model):
    return model.eval()(input_ids=TOKENS, labels=TOKENS).logits


def two_adapters():
    model = adapted(target_modules=["q_proj"], modules_to_save=["norm"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    model.set_adapter("other")
    return stirred(model)


def injected():
    model = models.llama()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["k_proj"]))
    return stirred(model)


MERGEABLE = {
    "llama": partial(adapted, task_type="CAUSAL_LM", use_rslora=True, rank_pattern={"v_proj": 5}),
    "gpt2 with biases": partial(adapted, models.gpt2, bias="lora_only", lora_bias=True),
    "tied embedding": partial(adapted, target_modules=["embed_tokens"]),
    "tied embedding and head": partial(adapted, target_modules=["embed_tokens", "lm_head", "o_proj"]),
    "copied head": partial(adapted, modules_to_save=["lm_head"]),
    "copies that stay tied": partial(adapted, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "dora": partial(adapted, models.gpt2, use_dora=True),
    "trained tokens": partial(adapted, trainable_token_indices=[4, 66]),
    "stacked experts": partial(adapted, models.mixtral, target_modules=["w1", "w2", "w3"]),
    "two adapters": two_adapters,
    "injected": injected,
}
OTHERS = {
    "IA3": lambda: adapted(config=peft.IA3Config()),
    "P_TUNING": lambda: adapted(config=peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
    "alora_invocation_tokens": partial(adapted, alora_invocation_tokens=[4], task_type="CAUSAL_LM"),
    "no bias to take it": partial(adapted, lora_bias=True),
    "always ties": partial(adapted, models.t5, target_modules=["lm_head"]),
}


@pytest.mark.parametrize("case", MERGEABLE | OTHERS)
def test_the_folder_is_what_peft_writes(tmp_path, case):
    model = models.seeded((MERGEABLE | OTHERS)[case]).eval()
    assert export(model, tmp_path / "ours") == export(model, tmp_path / "nowhere", writer=False)
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (sorted((tmp_path / each).rglob("adapter_*")) for each in ("ours", "theirs"))
    assert len(ours) == len(theirs) == 2 * len(model.peft_config)
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.relative_to(tmp_path / "ours") == other.relative_to(tmp_path / "theirs")
        if mine.suffix == ".safetensors":
            torch.testing.assert_close(load_file(mine), load_file(other), rtol=0, atol=0)
        elif case != "injected":  # transformers leaves such a config in training mode
            assert read_config(mine) == read_config(other)
    assert sorted(os.listdir(tmp_path)) == ["ours", "theirs"]


def read_config(path):
    return {key: sorted(v) if isinstance(v, list) else v for key, v in json.loads(path.read_text()).items()}


@pytest.mark.parametrize("case", MERGEABLE)
def test_the_merged_model_computes_the_same_and_the_original_is_unchanged(tmp_path, case):
    model = models.seeded(MERGEABLE[case])
    expected, config = logits(model), model.config.to_dict()
    assert export(model, tmp_path, merge=True) == export(model, tmp_path / "nowhere", merge=True, writer=False)
    merged, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(merged), expected)
    assert torch.equal(logits(model), expected)
    assert model.config.to_dict() == config
    parted = case in ("tied embedding", "tied embedding and head", "copied head", "trained tokens")
    assert merged.config.tie_word_embeddings == (config["tie_word_embeddings"] and not parted)


def test_an_adapter_that_is_merged_already_is_not_merged_twice(tmp_path):
    model = adapted()
    model.merge_adapter()
    export(model, tmp_path, merge=True)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_a_half_precision_base_is_rounded_once(tmp_path):
    model = adapted(lambda: models.llama().bfloat16())
    export(model, tmp_path, merge=True)
    expected = model.float().merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("case", OTHERS)
def test_what_cannot_be_merged_exactly_is_refused_by_name(tmp_path, case):
    with pytest.raises(sw.ModelError, match=f"Cannot merge .*{case}"):
        export(OTHERS[case](), tmp_path, merge=True)
    assert not os.listdir(tmp_path)


def test_merging_needs_an_adapter_and_a_partly_adapted_model_needs_merging(tmp_path):
    model = models.llama()
    with pytest.raises(sw.ConfigError, match="needs a PEFT model"):
        export(model, tmp_path, merge=True)
    model.model = adapted(lambda: model.model)
    with pytest.raises(sw.ModelError, match="Only a part"):
        export(model, tmp_path)
    export(model, tmp_path, merge=True)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_gathers_only_its_own_tensors_and_nothing_piles_up(tmp_path, merge):
    model, storages = adapted(), {}

    def fetch(name):
        assert all(storage() is None for storage in storages.values())
        tensor = model.get_parameter(name).detach().clone()
        storages[name] = weakref.ref(tensor.untyped_storage())
        return tensor

    export_folder(model, tmp_path, fetch, writer=True, merge=merge)
    assert storages.keys() == {name for name, param in model.named_parameters() if merge or param.requires_grad}


def test_unfrozen_and_resized_base_weights_come_along(tmp_path):
    models.seeded(models.llama).save_pretrained(tmp_path / "base")

    def resized():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(70, mean_resizing=False)
        return model

    model = adapted(resized)
    model.get_base_model().model.norm.requires_grad_()
    export(stirred(model), tmp_path / "out")
    assert read_config(tmp_path / "out/adapter_config.json")["base_model_name_or_path"] == str(tmp_path / "base")
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(resized(), tmp_path / "out")), logits(model))


def test_the_dtype_can_be_chosen(tmp_path):
    export(adapted(), tmp_path, dtype=torch.bfloat16)
    assert {tensor.dtype for tensor in load_file(tmp_path / "adapter_model.safetensors").values()} == {torch.bfloat16}


def test_the_base_is_where_the_weights_came_from(tmp_path):
    models.seeded(models.llama).save_pretrained(tmp_path / "base")
    model = adapted(partial(models.llama, name_or_path="owner/another"))
    sw.initialize(model=model, config={"train_batch_size": 1}, weights=tmp_path / "base")[0].export(tmp_path / "out")
    torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")), logits(model))


def test_a_full_disk_leaves_the_earlier_adapter_and_no_rank_waiting(tmp_path, monkeypatch):
    export(adapted(r=2), own := Destination(tmp_path, "run"))
    before, model, names = contents(tmp_path), adapted(), []

    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(sw.ModelError, match="No space left"):
        export_folder(model, own, lambda name: names.append(name) or model.get_parameter(name), writer=True)
    assert names == export(model, tmp_path, writer=False)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_and_a_model_do_not_share_a_folder(tmp_path, merge):
    export(adapted(), tmp_path, merge=merge)
    before = contents(tmp_path)
    with pytest.raises(sw.ConfigError, match="another folder"):
        export(adapted(), tmp_path, merge=not merge)
    assert contents(tmp_path) == before


def test_an_adapters_name_cannot_lead_out_of_the_folder(tmp_path):
    with pytest.raises(sw.ConfigError, match="without slashes"):
        export(adapted(name=str(tmp_path / "elsewhere").replace(".", "")), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("exclude", [False, True])
@pytest.mark.parametrize("make", [adapted, injected, two_adapters])
def test_a_checkpoint_of_a_peft_model_is_exported_as_its_adapters(tmp_path, make, exclude):
    engine = sw.initialize(model=make(), config={"train_batch_size": 1})[0]
    engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=exclude)
    if exclude and make is two_adapters:  # the one that is not active is frozen
        with pytest.raises(sw.CheckpointError, match=r"lacks .*default.*call engine\.export"):
            offline.export(tmp_path / "run", tmp_path / "out")
        return
    offline.export(tmp_path / "run", tmp_path / "out")
    engine.export(tmp_path / "expected")
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


def test_a_checkpoint_of_a_learned_prompt_is_refused(tmp_path):
    sw.initialize(model=OTHERS["P_TUNING"](), config={"train_batch_size": 1})[0].save_checkpoint(tmp_path / "run")
    with pytest.raises(sw.CheckpointError, match=r"call engine\.export"):
        offline.export(tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["norm"]}, {"use_dora": True}, {"target_modules": ["embed_tokens"]}]
)
def test_a_checkpoint_that_recorded_no_adapter_is_exported_by_its_config(tmp_path, options):
    engine = sw.initialize(model=adapted(**options), config={"train_batch_size": 1})[0]
    engine.save_checkpoint(tmp_path, "tag")
    engine.export(tmp_path / "expected")
    manifest = read_manifest(tmp_path / "tag")
    del manifest.run["adapters"]
    (tmp_path / "tag/manifest.json").write_bytes(manifest.to_bytes())
    with pytest.raises(sw.CheckpointError, match="as --config"):
        offline.export(tmp_path, tmp_path / "out")
    offline.export(tmp_path, tmp_path / "out", config=tmp_path / "expected/adapter_config.json")
    ours, expected = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "expected"))
    expected = {
        key: tensor for key, tensor in expected.items() if ".base_layer." not in key
    }  # frozen, so the base's own
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
