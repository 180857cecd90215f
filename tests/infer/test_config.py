import logging

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.config.inference import load_inference_config


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        ({"tensor_parallel": {"tp_size": 2}, "dtype": "bf16"}, {}),
        ({"tp": {"tp_size": 2, "enabled": True}}, {"dtype": torch.bfloat16}),
        ({"dtype": "torch.bfloat16", "mp_size": 2}, {"dtype": torch.bfloat16, "tp": {"tp_size": 2}}),
        ({"dtype": "bfloat", "tp": {"tp_size": 2}}, {"dtype": None, "checkpoint": None, "base_dir": ""}),
    ],
)
def test_every_spelling_gives_the_same_settings(config, keywords):
    settings = load_inference_config(config, keywords)
    assert (settings.dtype, settings.tensor_size, settings.hints) == ("bfloat16", 2, ())


def test_a_switched_off_block_does_not_split():
    settings = load_inference_config(None, {"tensor_parallel": {"enabled": False, "tp_size": 4}})
    assert (settings.tensor_size, settings.hints) == (1, ("tensor_parallel.tp_size",))


@pytest.mark.parametrize(
    ("config", "keywords", "message"),
    [
        ({"dtype": "fp16"}, {"dtype": torch.float32}, "contradicts dtype"),
        ({"tp": {"tp_size": 2}}, {"mp_size": 4}, "mp_size=4 contradicts tp.tp_size=2"),
        ({"max_out_tokens": 5}, {"max_out_tokens": 6}, "contradicts"),
        (None, {"dtype": torch.int32}, "int2 to int8"),
        (None, {"dtype": "fp33"}, "use float32"),
        (None, {"tp_size": 2}, "Did you mean 'tensor_parallel.tp_size'"),
        (None, {"chekpoint": "x"}, "Did you mean 'checkpoint'"),
        (None, {"tensor_parallel": 2}, "must be a block"),
        *((None, {"mp_size": size}, "whole number") for size in (0, -1, 1.5, True, "two")),
        (None, {"mp_size": 2}, "does not divide 1 rank"),
        (None, {"quant": {"enabled": True}}, "quantized weights"),
        (None, {"zero": {"stage": 3}}, "ZeRO at inference"),
        (None, {"moe": {"ep_size": 2}, "mp_size": 3}, "tp_size and ep_size differ"),
        (None, {"mpu": object()}, "process groups"),
        (None, {"save_mp_checkpoint_path": "out"}, "own cuts"),
        (None, {"base_dir": "somewhere"}, "no checkpoint"),
        (None, {"checkpoint": 3}, "hub id"),
        (None, {"injection_policy": ["o_proj"]}, "must be a dict"),
        (7, {}, "a dict or the path"),
    ],
)
def test_a_bad_setting_is_refused_with_a_remedy(config, keywords, message):
    model = nn.Linear(2, 2)
    with pytest.raises(sw.ConfigError, match=message):
        sw.init_inference(model, config, **keywords)
    assert model.weight.requires_grad


def test_hints_are_reported_once(caplog):
    config = {"replace_with_kernel_inject": True, "quant": {"enabled": False}, "moe": False, "max_tokens": 9}
    with caplog.at_level(logging.WARNING, "shardwise"):
        sw.init_inference(nn.Linear(2, 2), config, max_tokens=9, tp={"tp_grain_size": 64})
    (record,) = caplog.records
    assert record.getMessage().endswith(
        "replace_with_kernel_inject, quant.enabled, moe.enabled, max_tokens, tp.tp_grain_size."
    )


def test_a_file_from_windows_reads_like_a_clean_one_and_errors_name_the_line(tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(b'\xef\xbb\xbf{\r\n\r\n"dtype": "half"\r\n}\r\n')
    assert sw.init_inference(nn.Linear(2, 2), path).weight.dtype == torch.float16
    path.write_text('{\n"dtype": "half",\n"dtpye": 1}')
    with pytest.raises(sw.ConfigError, match="line 3: unknown key 'dtpye'"):
        sw.init_inference(nn.Linear(2, 2), str(path))
