import warnings

import peft
import pytest
import torch

import shardwise as sw
from tests.infer.serving import logits, serve
from tests.quant.support import (
    assert_computes_like,
    assert_steps_like,
    dequantized,
    packed_weights,
    relative_error,
    wide,
)
from tests.support.adapters import adapted
from tests.support.ranks import run_ranks


def on_dequantized_base(folder, name="llama"):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(dequantized(wide(name)), folder).eval()


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    adapted(wide, r=4).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


def test_lora_does_not_fade_on_a_quantized_base(adapter):
    engine, reference = sw.init_inference(wide(), dtype=torch.int8), on_dequantized_base(adapter)
    assert relative_error(logits(engine), logits(reference)) > 0.01
    engine.load_adapter(adapter)
    with pytest.raises(sw.UsageError, match="cannot be merged into quantized"):
        engine.merge_adapter()
    assert_computes_like(engine, reference)
    assert_steps_like(engine, reference)


def test_a_peft_model_keeps_its_adapter_in_floats(adapter):
    model = peft.PeftModel.from_pretrained(wide(), adapter)
    engine = sw.init_inference(model, dtype="int8")
    assert not any("lora_" in name for name in packed_weights(model))
    with pytest.raises(sw.UsageError, match="cannot be changed"):
        model.merge_adapter()
    assert_computes_like(engine, on_dequantized_base(adapter))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens", "q_proj"]}])
def test_whole_matrices_of_an_adapter_stand_in_for_quantized_ones(options, tmp_path):
    adapted(wide, **options).save_pretrained(tmp_path)
    engine = sw.init_inference(wide(), dtype="int8")
    before, packed = logits(engine), packed_weights(engine.module)
    engine.load_adapter(tmp_path)
    for _ in range(2):
        assert_computes_like(engine, on_dequantized_base(tmp_path))
        engine.set_adapter(None)
        assert torch.equal(logits(engine), before)
        assert packed_weights(engine.module) == packed
        engine.set_adapter("default")


def split_with_adapter(adapter):
    loaded = serve(wide(), dtype="int8")
    loaded.load_adapter(adapter)
    for engine in loaded, serve(peft.PeftModel.from_pretrained(wide(), adapter), dtype="int8"):
        assert_computes_like(engine, on_dequantized_base(adapter))


def test_lora_on_cuts_inside_groups(adapter):
    run_ranks(2, split_with_adapter, adapter)
