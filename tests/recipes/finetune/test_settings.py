import json

import pytest

from shardwise.errors import ConfigError
from shardwise.recipes.finetune.schedule import RateCurve
from shardwise.recipes.finetune.settings import Flags, resolve_settings

TOTAL, MICRO, TURNS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@pytest.fixture
def resolve(tmp_path):
    def resolve(config=None, ranks=2, **flags):
        (tmp_path / "ds.json").write_text(json.dumps(config, indent=1))
        return resolve_settings(Flags(tmp_path / "ds.json" if config else None, **flags), ranks, 256, 50)

    return resolve


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (None, {}, (8, 4, 1)),
        (None, {"ranks": 1}, (8, 4, 2)),
        (None, {"batch_size": 1}, (1, 1, 1)),
        (None, {"batch_size": 9}, (9, 3, 2)),
        (None, {"micro_batch_size": 1}, (8, 1, 4)),
        ({MICRO: 3}, {}, (6, 3, 1)),
        ({MICRO: 3, TURNS: 2}, {"batch_size": 12}, (12, 3, 2)),
        ({TOTAL: 7, TURNS: 2}, {}, (7, 2, 2)),
        ({TOTAL: "auto", MICRO: "auto", TURNS: "auto"}, {"batch_size": 4}, (4, 2, 1)),
    ],
)
def test_batch_sizes(resolve, config, flags, expected):
    settings = resolve(config, **flags)
    assert (settings.batch_size, settings.micro_batch_size, settings.accumulation_steps) == expected


def test_flags_fill_in_what_a_trainer_config_leaves_to_them(resolve):
    config = {
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}},
        "zero_optimization": {"stage": 2},
    }
    settings = resolve(config, lr=0.5, precision="bf16", stage=2)
    assert settings.config["bf16"] == {"enabled": True}
    assert settings.config["optimizer"]["params"] == {"lr": 0.5}
    assert settings.config["scheduler"]["params"] == {
        "warmup_max_lr": 0.5,
        "total_num_steps": 50,
        "warmup_num_steps": 5,
    }
    assert (settings.parsed.stage, settings.schedule) == (2, None)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"zero_optimization": {"stage": 2}}, {"stage": 0}),
        ({TOTAL: 4}, {"batch_size": 8}),
        ({MICRO: 2}, {"micro_batch_size": 1}),
        ({MICRO: 2, TURNS: 2}, {"batch_size": 4}),
        ({"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, {"lr": 0.2}),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.1}}}, {"lr": 0.2}),
        ({"scheduler": {"type": "OneCycle"}}, {"lr": 0.2}),
        ({"fp16": {"enabled": True}}, {"precision": "fp32"}),
        ({"bf16": {"enabled": False}}, {"precision": "bf16"}),
    ],
)
def test_a_flag_that_contradicts_the_file_is_refused(resolve, config, flags):
    flag = "--" + next(iter(flags)).replace("_", "-")
    with pytest.raises(ConfigError, match=f"{flag} .* contradicts .*ds.json"):
        resolve(config, **flags)


AUTOTP, TP = {"tensor_parallel": {"autotp_size": 2}}, {"tensor_parallel": {"tp": {"tp_size": 2}}}


@pytest.mark.parametrize(
    ("config", "tp"), [({}, 2), (AUTOTP, None), (TP, 2), ({"tensor_parallel": {"autotp_size": 0}}, 2)], ids=str
)
def test_the_batch_goes_by_data_ranks(resolve, config, tp):
    settings = resolve(config | {MICRO: 5}, ranks=6, tp=tp)
    assert (settings.parsed.tensor_size, settings.batch_size, settings.config[TOTAL]) == (2, 15, 15)


@pytest.mark.parametrize(
    ("config", "tp", "words"),
    [
        (None, 2, "--tp 2 does not divide the 3 ranks.*--ranks 4"),
        (TP, None, r"tp_size = 2 in .*ds.json does not divide"),
        (AUTOTP, 3, "--tp 3 contradicts tensor_parallel.autotp_size = 2"),
        (TP, 1, "--tp 1 contradicts"),
        ({"tensor_parallel": {"autotp_size": "two"}}, None, "whole number"),
        ({"tensor_parallel": 3}, 3, "must be an object"),
    ],
)
def test_a_tensor_size_that_cannot_be_is_refused(resolve, config, tp, words):
    with pytest.raises(ConfigError, match=words):
        resolve(config, ranks=3, tp=tp)


def test_a_fault_in_the_file_keeps_its_line(resolve):
    with pytest.raises(ConfigError, match=r"ds\.json, line 3: unknown key 'zero_optimization\.stag'"):
        resolve({"zero_optimization": {"stag": 2}})


@pytest.mark.parametrize("lr", [0.0, -1.0, float("nan"), float("inf")])
def test_a_rate_that_cannot_train_is_refused(resolve, lr):
    with pytest.raises(ConfigError, match="--lr"):
        resolve(lr=lr)


def test_the_default_schedule_warms_up_and_ends_at_a_tenth():
    shares = [RateCurve().share(step, 21) for step in (0, 1, 2, 11, 20)]
    assert shares == pytest.approx([1 / 3, 2 / 3, 1, 0.55, 0.1])
    assert RateCurve().share(0, 1) == 1


@pytest.mark.parametrize(
    ("config", "ranks", "expected"),
    [
        ({TOTAL: 12, MICRO: 3, TURNS: 2}, 1, (1, 4)),
        ({TOTAL: 12, MICRO: 3, TURNS: 2}, 5, (1, 1)),
        ({MICRO: 3, TURNS: 2}, 3, (1, 2)),
        ({MICRO: 3, "tensor_parallel": {"autotp_size": 4}}, 6, (2, 2)),
        ({TOTAL: 12, "zero_optimization": {"mics_shard_size": 4}}, 6, (1, 1)),
    ],
)
def test_a_resume_fits_the_file_to_its_ranks_and_says_so(tmp_path, config, ranks, expected):
    (tmp_path / "ds.json").write_text(json.dumps(config))
    settings = resolve_settings(Flags(tmp_path / "ds.json"), ranks, 256, 50, saved_batch=12)
    assert (settings.batch_size, settings.parsed.tensor_size, settings.accumulation_steps) == (12, *expected)
    assert settings.notes


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        (RateCurve("linear", 0), [1, 0.775, 0.55, 0.325, 0.1]),
        (RateCurve("constant", 0.5), [0.25, 0.5, 0.75, 1, 1]),
        (RateCurve("cosine", 2), [1 / 3, 2 / 3, 1, 0.55, 0.1]),
    ],
)
def test_the_flags_shape_the_schedule(schedule, shares):
    assert [schedule.share(step, 5) for step in range(5)] == pytest.approx(shares)


@pytest.mark.parametrize("warmup", [-1, 1.5, float("inf"), float("nan")])
def test_a_bad_warm_up_is_refused(warmup):
    with pytest.raises(ConfigError, match="--warmup is"):
        RateCurve(warmup=warmup)


def test_the_flags_for_the_update_fill_in_the_file_and_must_agree_with_it(resolve):
    file = {"optimizer": {"type": "SGD", "params": {"weight_decay": 0.1}}}
    settings = resolve(file, optimizer="sgd", weight_decay=0.1, schedule=RateCurve("linear"))
    assert (settings.parsed.optimizer.type, settings.schedule) == ("SGD", RateCurve("linear"))
    for flags in {"optimizer": "Lion"}, {"weight_decay": 0.2}:
        with pytest.raises(ConfigError, match="contradicts optimizer"):
            resolve(file, **flags)
    with pytest.raises(ConfigError, match="--warmup 3 contradicts the scheduler"):
        resolve({"scheduler": {"type": "WarmupLR"}}, schedule=RateCurve(warmup=3))
