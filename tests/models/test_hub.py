import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from shardwise.recipes.lora import LoraFlags
from tests.models.support import (
    assert_same_logits,
    assert_serves,
    edit_json,
    evaluated,
    generated,
    loss_of,
    quantized,
    save_adapter,
    text_of,
    trained,
)
from tests.recipes.tiny import save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.hub import hub  # noqa: F401

pytestmark = [pytest.mark.usefixtures("hub"), pytest.mark.filterwarnings("ignore::UserWarning")]
TEMPLATES = {"default": "{{ messages[0].content }}", "tool_use": "tools: {{ messages[0].content }}"}


@pytest.fixture
def base(hub, tmp_path):  # noqa: F811
    """Publishes own/base, whose `main` has other weights than its `v1`. Returns the hub."""
    hub.publish("own/base", save_tiny_model(tmp_path / "main"))
    hub.publish("own/base", save_tiny_model(tmp_path / "v1", seed=1), "v1")
    return hub


def test_an_adapter_runs_on_the_revision_that_it_pins(base, tmp_path):
    model = save_adapter(adapter := tmp_path / "adapter", tmp_path / "v1")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="own/base", revision="v1")
    assert evaluated(adapter, tmp_path) == pytest.approx(loss_of(model), rel=1e-5)
    assert generated(adapter, tmp_path) == text_of(model)
    with sw.OnDevice(torch.float32):
        blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("own/base"))
        blank = peft.get_peft_model(blank, peft.LoraConfig(), revision="v1")
    blank.peft_config["default"].base_model_name_or_path = "own/base"
    engine = sw.initialize(model=blank, config={"train_batch_size": 1}, weights="own/base")[0]
    assert_same_logits(engine, tiny_model(seed=1))


def test_a_new_adapter_pins_the_commit_that_it_was_trained_on(base, tmp_path):
    trained("own/base@v1", tmp_path / "run", lora=LoraFlags(3))
    options = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert (options["base_model_name_or_path"], options["revision"]) == ("own/base", base.repos["own/base"]["v1"][0])
    expected = peft.PeftModel.from_pretrained(tiny_model(seed=1), tmp_path / "run/model")
    base.publish("own/base", tmp_path / "main", "v1")
    for name in ("run", "run/checkpoints"):
        assert_serves(tmp_path / name, expected)


@pytest.mark.parametrize("with_merged", [False, True])
def test_an_adapter_on_the_hub_counts_once(base, tmp_path, with_merged):
    model = save_adapter(folder := tmp_path / "adapter", tmp_path / "main")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="own/base")
    loss, text = loss_of(model), text_of(model)
    model = model.merge_and_unload()
    if with_merged:
        model.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    base.publish("own/tuned", folder)
    assert generated("own/tuned", tmp_path) == text
    assert evaluated("own/tuned", tmp_path) == pytest.approx(loss, rel=1e-5)
    engine = sw.init_inference(tiny_model())
    engine.load_adapter("own/tuned")
    assert_same_logits(engine, model)
    assert base.downloads.count("model.safetensors") == 1


def test_an_adapter_may_name_its_own_repository_as_its_base(base, tmp_path):
    model = save_adapter(tmp_path / "main", tmp_path / "main")
    edit_json(tmp_path / "main/adapter_config.json", base_model_name_or_path="own/both")
    base.publish("own/both", tmp_path / "main")
    assert_serves("own/both", model)


def test_named_chat_templates_reach_every_folder_that_is_written(base, tmp_path):
    tiny_tokenizer(chat_template=TEMPLATES).save_pretrained(tmp_path / "main")
    assert (tmp_path / "main/additional_chat_templates/tool_use.jinja").is_file()
    base.publish("own/base", tmp_path / "main")
    trained("own/base", tmp_path / "run")
    trained("own/base", tmp_path / "lora", lora=LoraFlags(3))
    for folder in (tmp_path / "run/model", tmp_path / "lora/model", quantized("own/base", tmp_path / "packed")):
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATES


def test_a_model_that_was_loaded_at_a_revision_is_saved_with_its_tokenizer(base, tmp_path):
    def template_saved_with(model, out):
        sw.quantize(model, 8.5, method="rtn", out=tmp_path / out)
        return AutoTokenizer.from_pretrained(tmp_path / out).chat_template

    for revision in ("v1", "v2"):  # with the same weights
        tiny_tokenizer(chat_template=revision).save_pretrained(tmp_path / "v1")
        base.publish("own/base", tmp_path / "v1", revision)
    AutoModelForCausalLM.from_pretrained("own/base")
    assert template_saved_with(AutoModelForCausalLM.from_pretrained("own/base", revision="v1"), "a") == "v1"
    model = AutoModelForCausalLM.from_pretrained("own/base", revision="v2")
    with pytest.raises(sw.ModelError, match=r"Set model\.name_or_path"):
        template_saved_with(model, "b")
    model.name_or_path = "own/base@v2"
    assert template_saved_with(model, "b") == "v2"


def test_what_transformers_has_cached_loads_offline(base, tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    tiny_tokenizer().save_pretrained(tmp_path / "sharded")
    (tmp_path / "sharded/preprocessor_config.json").write_text("{}")  # which it does not fetch
    base.publish("own/sharded", tmp_path / "sharded")
    AutoTokenizer.from_pretrained("own/sharded")
    model = AutoModelForCausalLM.from_pretrained("own/sharded")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert evaluated("own/sharded", tmp_path) == pytest.approx(loss_of(model), rel=1e-5)
    assert_serves("own/sharded", model)
    with pytest.raises(sw.ModelError, match="'own/base' is not a folder, and could not be fetched"):
        sw.init_inference("own/base")


def test_one_refusal_of_a_busy_hub_is_waited_out_whichever_request_it_meets(base, tmp_path):
    model = tiny_model()
    assert_serves("own/base", model)
    for request in range(base.requests):
        base.requests, base.busy_at = 0, request + 1
        shutil.rmtree(tmp_path / "hub-cache")
        assert_serves("own/base", model)


@pytest.mark.parametrize("best", ["model.safetensors", "pytorch_model.bin"])
def test_one_format_of_the_weights_is_downloaded(base, tmp_path, best):
    folder = tmp_path / "main"
    torch.save(tiny_model().state_dict(), folder / "pytorch_model.bin")
    (folder / "original").mkdir()
    for name in ("consolidated.safetensors", "original/config.json", "original/tokenizer.model"):
        (folder / name).touch()
    if best == "pytorch_model.bin":
        (folder / "model.safetensors").unlink()
    base.publish("own/base", folder)
    assert_serves("own/base", tiny_model())
    assert sorted(base.downloads) == sorted([best, "config.json", "generation_config.json"])
    generated("own/base", tmp_path)
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert sorted(base.downloads) == sorted({best, *small})


def test_a_quantized_model_comes_from_the_hub(base, tmp_path):
    base.publish("own/packed", folder := quantized("own/base", tmp_path / "packed"))
    assert evaluated("own/packed", tmp_path) == evaluated(folder, tmp_path)


def test_a_name_that_means_nothing_is_told_why(base, tmp_path):
    for absent in (tmp_path / "absent", "./absent", "a/b/c", ""):
        with pytest.raises(sw.ModelError, match="no model folder"):
            sw.init_inference(absent)
    assert base.requests == 0
    (tmp_path / "main/model.safetensors").unlink()
    base.publish("own/empty", tmp_path / "main")
    for name, words in {
        "own/absent": "neither a folder nor a model",
        "own/base@v9": "own/base has no revision 'v9'",
        "own/empty": r"no safetensors or pytorch_model\.bin weights for own/empty",
    }.items():
        with pytest.raises(sw.ModelError, match=words):
            sw.init_inference(name)
