"""Each key takes effect with DeepSpeed's meaning, is a hint, or is refused."""

import json
import re
from pathlib import Path
from typing import Any

import pytest

from shardwise.config import Component, Config, Fp16Settings, load_config
from shardwise.config.schema import ExpertSettings, Offload, Reporting, StepSettings, effective_keys
from shardwise.errors import ConfigError

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
MANUAL = Path(__file__).parents[2] / "docs" / "configuration.md"


def load(keys: dict[str, Any]) -> Config:
    return load_config({"train_batch_size": 8, **keys}, ranks=2)


def nested(key: str, value: Any) -> dict[str, Any]:
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def changes(config: Config) -> dict[str, Any]:
    defaults = vars(load({}))
    return {name: value for name, value in vars(config).items() if name != "raw" and value != defaults[name]}


def test_defaults() -> None:
    assert vars(load({})) == {
        "raw": {"train_batch_size": 8},
        "train_batch_size": 8,
        "micro_batch_size": 4,
        "accumulation_steps": 1,
        "managed_accumulation": True,
        "drop_last": False,
        "stage": 0,
        "tensor_size": 1,
        "sequence_size": 1,
        "batches_are_cut": None,
        "expert_size": 1,
        "experts": ExpertSettings(),
        "shard_size": 2,
        "offload_optimizer": Offload(device="none", nvme_path=None, pin_memory=True),
        "offload_param": Offload(device="none", nvme_path=None, pin_memory=True),
        "gather_16bit_on_save": False,
        "clip_norm": 1.0,
        "precision": None,
        "fp16": Fp16Settings(
            loss_scale=0,
            initial_scale_power=16,
            loss_scale_window=1000,
            hysteresis=2,
            consecutive_hysteresis=False,
            min_loss_scale=1,
            auto_cast=False,
        ),
        "autocast_dtype": None,
        "accumulate_in_fp32": False,
        "communicate_in_fp32": True,
        "sum_gradients": False,
        "optimizer": None,
        "scheduler": None,
        "allow_untested_optimizer": False,
        "moq": None,
        "hybrid_engine": None,
        "reporting": Reporting(),
        "step": StepSettings(),
        "hints": (),
    }


@pytest.mark.parametrize(
    ("given", "resolved"),
    [
        ((24, 4, 2), (24, 4, 2)),
        ((24, 4, None), (24, 4, 2)),
        ((24, None, 2), (24, 4, 2)),
        ((None, 4, 2), (24, 4, 2)),
        ((24, None, None), (24, 8, 1)),
        ((None, 4, None), (12, 4, 1)),
        (("auto", 4, "auto"), (12, 4, 1)),
        ((2.4e1, "4", None), (24, 4, 2)),
    ],
)
def test_any_two_batch_keys_give_the_third(given: tuple[Any, ...], resolved: tuple[int, ...]) -> None:
    config = load_config({key: value for key, value in zip(BATCH_KEYS, given, strict=True) if value}, ranks=3)
    assert (config.train_batch_size, config.micro_batch_size, config.accumulation_steps) == resolved


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((48, 4, 2), r"is 48, but .* 4 x .* 2 x 3 data-parallel rank\(s\) is 24"),
        ((8, None, None), "multiple of 3"),
        ((6, 4, None), "multiple of 12"),
        ((9, None, 2), "multiple of 6"),
        ((None, None, 2), "no batch size"),
        (("auto", "auto", "auto"), "no batch size"),
        ((0, None, None), "greater than 0"),
        ((None, 1.5, None), "valid integer"),
        ((None, True, None), "should be a number"),
    ],
)
def test_impossible_batch_sizes(given: tuple[Any, ...], message: str) -> None:
    with pytest.raises(ConfigError, match=message):
        load_config(dict(zip(BATCH_KEYS, given, strict=True)), ranks=3)


@pytest.mark.parametrize(
    ("key", "value", "effect"),
    [
        ("zero_optimization.stage", 3, {"stage": 3}),
        ("zero_optimization", True, {"stage": 1}),
        ("zero_optimization.gather_16bit_weights_on_model_save", True, {"gather_16bit_on_save": True}),
        ("zero_optimization.stage3_gather_16bit_weights_on_model_save", True, {"gather_16bit_on_save": True}),
        ("zero_optimization.stage3_gather_fp16_weights_on_model_save", True, {"gather_16bit_on_save": True}),
        ("zero_optimization.offload_optimizer.device", "CPU", {"offload_optimizer": Offload(device="cpu")}),
        ("zero_optimization.offload_param.device", None, {}),
        ("zero_optimization.cpu_offload", True, {"offload_optimizer": Offload(device="cpu")}),
        ("zero_optimization.mics_shard_size", 1, {"shard_size": 1}),
        ("zero_optimization.mics_shard_size", 4, {}),
        ("gradient_clipping", 0, {"clip_norm": 0.0}),
        ("gradient_clipping", "auto", {}),
        ("bf16.enabled", True, {"precision": "bf16"}),
        ("bfloat16.enabled", True, {"precision": "bf16"}),
        ("bf16.enabled", "auto", {}),
        ("fp16.enabled", True, {"precision": "fp16", "fp16": Fp16Settings(enabled=True)}),
        ("fp16.loss_scale", 128, {"fp16": Fp16Settings(loss_scale=128)}),
        ("torch_autocast.enabled", True, {"autocast_dtype": "bf16"}),
        ("torch_autocast", {"enabled": True, "dtype": "torch.float16"}, {"autocast_dtype": "fp16"}),
        ("torch_autocast.dtype", "float16", {}),
        ("data_types.grad_accum_dtype", "fp32", {"accumulate_in_fp32": True}),
        ("communication_data_type", "float32", {}),
        ("gradient_allreduce_op", "sum", {"sum_gradients": True}),
        ("zero_allow_untested_optimizer", True, {"allow_untested_optimizer": True}),
        ("dataloader_drop_last", True, {"drop_last": True}),
        ("managed_gradient_accumulation", False, {"managed_accumulation": False}),
        ("scheduler.type", "WarmupLR", {"scheduler": Component(type="WarmupLR")}),
    ],
)
def test_a_key_has_its_effect_and_no_other(key: str, value: Any, effect: dict[str, Any]) -> None:
    assert changes(load(nested(key, value))) == effect


def test_numbers_and_switches_given_as_text() -> None:
    params = {"lr": "1e-3", "betas": ["0.9", 0.95], "amsgrad": "False", "eps": "auto"}
    optimizer = load({"optimizer": {"type": " Adam ", "params": params}}).optimizer
    assert optimizer.type == "Adam"
    assert optimizer.params == {"lr": 0.001, "betas": [0.9, 0.95], "amsgrad": False, "eps": "auto"}


def test_hints_are_listed_and_change_nothing() -> None:
    config = load(
        {
            "_comment": "from a tutorial",
            "zero_optimization": {"overlap_comm": True, "stage3_prefetch_bucket_size": "auto"},
            "zero_optimization.reduce_bucket_size": 4096,
            "comet": {"enabled": True},
        }
    )
    zero = [f"zero_optimization.{key}" for key in ("overlap_comm", "stage3_prefetch_bucket_size", "reduce_bucket_size")]
    assert changes(config) == {"hints": ("_comment", *zero, "comet")}


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"xyzzy": 1}, "xyzzy (unknown)"),
        ({7: 1}, "7 (unknown)"),
        (
            {"offload_optimizer": {"device": "cpu"}},
            "offload_optimizer (unknown, but like zero_optimization.offload_opt",
        ),
        ({"zero_optimization": {"cpu_offload_param": True}}, "zero_optimization.cpu_offload_param (only stage 3"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "zero_optimization.zero_quantized_gradients"),
        ({"bf16": {"bf16_optimizer_states": True}}, "bf16.bf16_optimizer_states"),
        ({"compile": {"deepcompile": True}}, "compile"),
        ({"autotuning": {"enabled": True}}, "autotuning"),
    ],
    ids=str,
)
def test_what_would_change_no_result_is_reported_and_not_refused(keys, hint) -> None:
    (told,) = (found := changes(load(keys))).pop("hints")
    assert (told[: len(hint)], found) == (hint, {})


@pytest.mark.parametrize("key", ["tensor_parallel.autotp_size", "tensor_parallel.tp.tp_size"])
def test_tensor_parallel_ranks_share_a_batch(key: str) -> None:
    config = load_config({"train_batch_size": 12, **nested(key, 2)}, ranks=6)
    assert (config.tensor_size, config.micro_batch_size, config.hints) == (2, 4, ())
    with pytest.raises(ConfigError, match=f"'{key}' is 4, which does not divide 6"):
        load_config({"train_batch_size": 12, **nested(key, 4)}, ranks=6)


def test_two_tensor_parallel_sizes_must_agree() -> None:
    assert load({"tensor_parallel": {"autotp_size": 2, "tp": {"tp_size": 1}}}).tensor_size == 2
    with pytest.raises(ConfigError, match="differ"):
        load_config({"train_batch_size": 12, "tensor_parallel": {"autotp_size": 2, "tp": {"tp_size": 3}}}, ranks=6)


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("zero_optimization.zenflow", None, {}),
        ("pipeline", {"stages": 1}, {"stages": 2}),
        ("amp", {"enabled": "auto", "opt_level": "auto"}, {"enable": True}),
        ("data_efficiency", {"enabled": False}, {"enabled": True}),
        ("checkpoint.use_node_local_storage", False, True),
    ],
)
def test_a_missing_feature_is_refused_only_when_on(key: str, off: Any, on: Any) -> None:
    assert changes(load(nested(key, off))) == {"hints": (key,)}
    with pytest.raises(ConfigError, match=rf"'{key}' asks for .* does not support\. \w+"):
        load(nested(key, on))


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("zero_optimisation", "zero_optimization"),
        ("gradient_cliping", "gradient_clipping"),
        ("FP16", "fp16"),
        ("zero_optimization.stgae", "zero_optimization.stage"),
        ("zero_optimization.offload_optimizer.devise", "zero_optimization.offload_optimizer.device"),
        ("bf16.enable", "bf16.enabled"),
        ("stage", "zero_optimization.stage"),
        ("zero_optimization.gradient_clipping", "gradient_clipping"),
    ],
)
def test_a_misspelt_or_misplaced_key_gets_the_right_one(wrong: str, right: str) -> None:
    with pytest.raises(ConfigError, match=rf"unknown key '{wrong}'\. Did you mean '{right}'\?"):
        load(nested(wrong, 1))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fp16": {"xyzzy": 1}}, "unknown key 'fp16.xyzzy'. Remove it"),
        ({"gradient_clip": 1}, "Did you mean 'gradient_clipping'"),
        ({"stage": 3}, "Did you mean 'zero_optimization.stage'"),
        ({"zero_optimization": {"stage": 4}}, "'zero_optimization.stage' is 4"),
        ({"zero_optimization": 3}, 'must be a block such as {"stage": ...}'),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "Set 'nvme_path'"),
        ({"bf16": True}, 'must be a block such as {"enabled": ...}'),
        ({"checkpoint": "run"}, "'checkpoint' must be a block"),
        ({"gradient_clipping": -1}, "'gradient_clipping' is -1"),
        ({"gradient_clipping": float("nan")}, "finite"),
        ({"gradient_clipping": None}, "'gradient_clipping' is None"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "both enabled"),
        ({"bf16": {"enabled": True}, "bfloat16": {"enabled": False}}, "'bfloat16.enabled' contradicts 'bf16.enabled'"),
        ({"bf16": {"enabled": True}, "communication_data_type": "fp16"}, "set it to bf16 or fp32"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "the bf16 block is not enabled"),
        ({"optimizer": {"type": "Adam", "lr": 0.1}}, "go under 'optimizer.params'"),
        ({"optimizer": {"type": "Adam", "params": [0.1]}}, "'optimizer.params' is [0.1]"),
        ({"optimizer": {"type": "Adam", "params": {"max_grad_norm": 1}}}, "'gradient_clipping' instead"),
    ],
)
def test_wrong_values(keys: dict[str, Any], message: str) -> None:
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(keys)


def test_the_models_own_16_bit_type_is_accepted() -> None:
    keys = {"bf16": {"enabled": True}, "communication_data_type": "bf16", "data_types": {"grad_accum_dtype": "bf16"}}
    assert changes(load(keys)) == {"precision": "bf16", "communicate_in_fp32": False}


def test_the_manual_has_every_effective_key_and_a_valid_example() -> None:
    manual = MANUAL.read_text()
    assert [key for key in effective_keys() if f"`{key}`" not in manual] == []
    assert load_config(json.loads(manual.split("```json")[1].split("```")[0]), ranks=2).stage == 3
