"""`train` and `plan` know the keys of the `shardwise` block, and what a GPU needs."""

import json
from unittest.mock import patch

import pytest
import torch
from transformers import LlamaConfig, Qwen3MoeConfig

from shardwise.config import load_config
from shardwise.errors import ConfigError
from shardwise.recipes.finetune.settings import Flags, recompute_of, resolve_settings
from shardwise.recipes.plan import hardware
from shardwise.recipes.plan.advice import advise
from shardwise.recipes.plan.hardware import Hardware
from tests.recipes.plan.support import plan
from tests.recipes.runs import make_request, run, with_flags

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
CONFIG = LlamaConfig(**SIZES, num_hidden_layers=24, max_position_embeddings=8192)


def advice(gigabytes, **flags):
    settings = resolve_settings(Flags(batch_size=1, precision="bf16", **flags), 1, 8192, 1)
    return advise("a", CONFIG, settings, 8192, None, Hardware("cuda", 1, 1, int(gigabytes * 1e9), None))


def test_train_names_the_cheapest_setting_that_fits():
    assert advice(200) is advice(30) is None
    warning = advice(11)
    assert "and has 11.0. The cheapest setting that fits is --stage 0 --micro-batch-size 1 --recompute " in warning
    assert advice(11, stage=0, recompute=warning.rstrip(".").split()[-1]) is None
    assert "No setting fits" in advice(1)


@pytest.fixture
def planned(tmp_path):
    CONFIG.save_pretrained(tmp_path)
    common = "--memory=80GB", "--device=cuda", "--seq-len=4096", "--batch-size=1", "--stage=3", "--tp=1"
    return lambda *flags: plan(tmp_path, *common, *flags)


def test_plan_counts_the_keys_and_writes_them(planned):
    plain = planned("--recompute=selective")
    lean = planned("--recompute=selective", "--optimizer-state=int8", "--offload-activations", "--compile")
    assert plain["config"]["shardwise"] == {"recompute": "selective"}
    assert lean["config"]["shardwise"].keys() == {"recompute", "optimizer_state", "offload_activations", "compile"}
    before, after = plain["memory_bytes"], lean["memory_bytes"]
    assert after["optimizer"] / before["optimizer"] == pytest.approx((4 + 2.125) / 12, rel=0.01)
    moved = before["activations"] - after["activations"]
    assert moved > 0.5 * before["activations"]
    assert lean["host_memory_bytes"] - plain["host_memory_bytes"] == moved


def test_a_gpu_gets_bf16_and_plan_knows_what_fp32_does_to_attention(planned):
    half, wide = planned("--recompute=none"), planned("--recompute=none", "--precision=fp32")
    assert half["precision"] == "bf16"
    assert wide["memory_bytes"]["activations"] > 24 * 16 * 4096**2 * 4 > 4 * half["memory_bytes"]["activations"]
    assert "--precision fp32" in wide["command"]


@pytest.mark.parametrize(
    ("major", "file", "expected"), [(9, {}, "bf16"), (7, {}, None), (9, {"bf16": {"enabled": False}}, None)]
)
def test_train_takes_bf16_on_a_gpu_that_has_it_unless_the_config_speaks(major, file, expected, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(file | {"train_batch_size": 1}))
    with patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda _: (major, 0)):
        flags = Flags(tmp_path / "ds.json", usual_precision=hardware.usual_precision())
    assert resolve_settings(flags, 1, 8, 1).parsed.precision == expected


def test_flags_that_contradict_are_refused(tmp_path):
    (tmp_path / "ds.json").write_text('{"shardwise": {"recompute": "full"}}')
    with pytest.raises(ConfigError, match=r"--recompute selective contradicts shardwise\.recompute"):
        resolve_settings(Flags(tmp_path / "ds.json", recompute="selective"), 1, 8, 1)
    with pytest.raises(ConfigError, match="--activation-checkpointing means --recompute full"):
        recompute_of("selective", True)


def test_a_run_resumes_with_other_keys_on_other_ranks(tmp_path):
    requests = []
    for name, keys in ("plain", {}), ("keys", {"fused_loss": True, "recompute": "selective"}):
        (tmp_path / name).mkdir()
        requests.append(make_request(tmp_path / name, "llama", {"shardwise": keys}, {}))
    run(requests[1], 2, stop_at=4)
    assert run(with_flags(requests[1], config=None))["losses"] == pytest.approx(run(requests[0])["losses"], rel=1e-4)


def test_plan_splits_long_rows_and_experts_where_that_pays(tmp_path):
    sizes = SIZES | {"num_hidden_layers": 8, "max_position_embeddings": 1 << 17}
    Qwen3MoeConfig(**sizes, num_experts=64, num_experts_per_tok=4).save_pretrained(tmp_path)
    common = "--device=cuda", "--ranks=16", "--tp=1", "--stage=3", "--recompute=none"
    long = plan(tmp_path, *common, "--memory=20GB", "--seq-len=131072", "--batch-size=2", "--ep=1")
    assert long["config"]["sequence_parallel_size"] == long["sequence_size"] > 1
    short = plan(tmp_path, *common, "--memory=20GB", "--seq-len=512", "--batch-size=16")
    assert short["config"]["expert_parallel"] == {"enabled": True, "autoep_size": short["expert_size"]}
    for planned in long, short:
        assert load_config(planned["config"], 16).train_batch_size == planned["batch_size"]
