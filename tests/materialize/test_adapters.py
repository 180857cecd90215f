"""A base model's weights under PEFT's adapters, against PEFT on the loaded model."""

import warnings

import peft
import pytest
import torch

from shardwise.errors import ModelError
from shardwise.loading import open_source
from shardwise.materialize import OnDevice
from shardwise.materialize.source import source_of
from shardwise.storage import WeightFiles
from tests.materialize.support import assert_identical, materialize, scrambled, tensors_of, tiny
from tests.materialize.test_pretrained import saved, without

pytestmark = pytest.mark.filterwarnings(
    "error:.*differ in their heads", "ignore:.*(fan_in_fan_out|tie_word_embeddings)"
)
TOKENS = torch.tensor([[5, 9, 4, 61]])


def wrapped(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=3, **{"target_modules": "all-linear", **settings}))


def injected(model, **settings):
    return peft.inject_adapter_in_model(peft.LoraConfig(r=3, **settings), model)


def added(model, **settings):
    model.add_adapter(peft.LoraConfig(r=3, **settings))
    return model


def on_meta(adapt, *family, **settings):
    with OnDevice(torch.float32):
        return adapt(tiny(*family), **settings)


@pytest.mark.parametrize(
    ("family", "adapt", "settings"),
    [
        ("llama", wrapped, {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("llama", wrapped, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", injected, {"target_modules": ["v_proj"], "modules_to_save": ["norm"]}),
        ("llama", added, {"target_modules": ["v_proj"]}),
        ("neox", wrapped, {"modules_to_save": ["lm_head"]}),
        ("gpt2", wrapped, {}),
        ("mixtral", wrapped, {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_the_base_is_loaded_and_the_adapter_starts_as_in_peft(tmp_path, family, adapt, settings):
    base = saved(tmp_path, family)
    logits = base(TOKENS).logits
    model = materialize(on_meta(adapt, family, **settings), tmp_path, ranks=2).eval()
    expected = tensors_of(adapt(base, **settings))
    for name, value in tensors_of(model).items():
        if "lora_" in name and expected[name].any():
            assert 0.5 < value.std() / expected[name].std() < 2, name
        else:
            assert torch.equal(value, expected[name]), name
    torch.testing.assert_close(model(TOKENS).logits, logits)


@pytest.mark.parametrize(
    "config",
    [peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), peft.IA3Config(task_type="CAUSAL_LM")],
    ids=["prompt", "ia3"],
)
def test_other_kinds_of_adapter(tmp_path, config):
    base = tensors_of(saved(tmp_path, "llama"))
    model = materialize(on_meta(lambda model: peft.get_peft_model(model, config), "llama"), tmp_path)
    loaded = {name.replace(".base_layer", ""): value for name, value in tensors_of(model.get_base_model()).items()}
    assert all(torch.equal(loaded[name], value) for name, value in base.items())
    assert model(input_ids=TOKENS).logits.isfinite().all()


def test_real_adapters_stay_and_only_untouched_copies_follow_their_original(tmp_path):
    base = saved(tmp_path, "llama")
    model = wrapped(scrambled(lambda: tiny("llama")), modules_to_save=["input_layernorm"], init_lora_weights=False)
    fresh, trained = (layer.input_layernorm.modules_to_save.default for layer in model.model.model.layers)
    trained.weight.data += 1
    kept = {n: v.clone() for n, v in tensors_of(model).items() if "lora_" in n or v is trained.weight}
    values = tensors_of(materialize(model, tmp_path))
    assert all(torch.equal(values[name], value) for name, value in kept.items())
    assert torch.equal(fresh.weight, base.model.layers[0].input_layernorm.weight)


def test_a_new_head_and_its_copy_start_equal(tmp_path):
    saved(tmp_path, "llama")
    model = on_meta(wrapped, "llama", "LlamaForSequenceClassification", task_type="SEQ_CLS")
    with pytest.warns(UserWarning, match=r"in need of training: score\.weight\.$"):
        score = materialize(model, tmp_path).model.score
    assert torch.equal(score.original_module.weight, score.modules_to_save.default.weight)


def test_files_that_were_saved_with_the_adapter_fill_it_too(tmp_path):
    reference = scrambled(lambda: wrapped(tiny("llama"), modules_to_save=["norm"]))
    torch.save(reference.state_dict(), tmp_path / "all.pt")
    assert_identical(materialize(on_meta(wrapped, "llama", modules_to_save=["norm"]), tmp_path / "all.pt"), reference)
    with pytest.raises(ModelError, match="Missing from the weights"):
        open_source(tiny("llama"), tmp_path / "all.pt", 0)


def test_a_missing_weight_has_its_name_in_the_base(tmp_path):
    saved(tmp_path, "llama", edit=without("layers.1.mlp.up_proj"))
    with pytest.raises(ModelError, match=r"Missing from the weights: model\.layers\.1\.mlp\.up_proj\.weight\. "):
        open_source(on_meta(wrapped, "llama"), tmp_path, 0)


@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("settings", [{"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_an_adapter_that_was_made_from_other_weights_is_refused(tmp_path, settings, meta):
    saved(tmp_path, "llama")
    with warnings.catch_warnings(action="ignore"), OnDevice(torch.float32, enabled=meta):
        model = wrapped(tiny("llama"), target_modules=["q_proj"], **settings)
    with pytest.raises(ModelError, match="from the base's weights"):
        open_source(model, tmp_path, 0)


def test_inference_does_not_make_up_an_adapter(tmp_path):
    saved(tmp_path, "llama")
    with pytest.raises(ModelError, match=r"not the adapter's \S+lora_A.*load_adapter"):
        source_of(on_meta(wrapped, "llama"), WeightFiles(tmp_path), 0, None, inference=True)
