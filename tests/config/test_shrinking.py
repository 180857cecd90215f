"""What a config means to an elastic job that has lost ranks."""

import json
import os
from dataclasses import replace

import pytest

import shardwise as sw
from shardwise import ConfigError
from shardwise.config import load_config
from tests.recipes.finetune.test_resume import make_request, run
from tests.support import models
from tests.support.ranks import run_ranks

TOTAL, MICRO, TURNS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"


@pytest.fixture
def elastic(monkeypatch):
    """With no restart counted, as when the first host was lost or one never came."""
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")


@pytest.mark.parametrize(
    ("keys", "ranks", "expected"),
    [
        ({MICRO: 2, TURNS: 3}, 4, (2, 3)),
        ({MICRO: 2, TURNS: 3}, 3, (2, 4)),
        ({TURNS: 3}, 4, (2, 3)),
        ({TURNS: 3}, 3, (2, 4)),
        ({TURNS: 3}, 2, (4, 3)),
    ],
)
def test_the_global_batch_stays_and_a_change_of_the_accumulation_is_told(elastic, keys, ranks, expected):
    config = load_config({TOTAL: 24, **keys}, ranks)
    assert (config.train_batch_size, config.micro_batch_size, config.accumulation_steps) == (24, *expected)
    assert any(TURNS in hint for hint in config.hints) == (expected[1] != 3)


@pytest.mark.parametrize("keys", [{MICRO: 2, TURNS: 3}, {TURNS: 3}, {}])
@pytest.mark.parametrize("ranks", [5, 25])
def test_a_global_batch_that_the_ranks_cannot_share_is_refused(elastic, keys, ranks):
    with pytest.raises(ConfigError, match="should be a multiple of"):
        load_config({TOTAL: 24, **keys}, ranks)


def test_shard_groups_grow_to_divide_the_ranks(elastic, monkeypatch):
    keys = {MICRO: 1, "zero_optimization": {"stage": 3, "mics_shard_size": 4}}
    assert [load_config(keys, ranks).shard_size for ranks in (12, 10, 6, 3)] == [4, 5, 6, 3]
    assert "groups of 5" in load_config(keys, 10).hints[0]
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "0")
    with pytest.raises(ConfigError, match="does not divide 10"):
        load_config(keys, 10)


@pytest.mark.parametrize("keys", [{MICRO: 3}, {TOTAL: 6, MICRO: 3, TURNS: 1}])
def test_the_train_command_keeps_its_batch(elastic, keys, tmp_path):
    request = replace(make_request(tmp_path, "llama", keys, {}, batch_size=None), steps=3)
    run(request, 2, stop_at=1)
    resumed = run(request, 1)
    (tmp_path / "ds.json").write_text(json.dumps({TOTAL: 6}))
    whole = run(replace(request, out=tmp_path / "unbroken"))
    assert resumed["resumed_from"] == 1
    assert resumed["losses"] == pytest.approx(whole["losses"], abs=1e-5)


def resume_with_two_rows_a_rank(folder, **keys):
    config = {MICRO: 2, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}, **keys}
    os.environ["TORCHELASTIC_MAX_RESTARTS"] = "3"
    engine, *_ = sw.initialize(model=models.seeded(models.MLP), config=config)
    try:
        engine.load_checkpoint(folder)
    except ConfigError as error:
        return engine.global_steps, str(error)
    if not engine.global_steps:
        engine.backward(engine(**models.batches(models.vector_batch, 1, 2)[0]))
        engine.step()
        engine.save_checkpoint(folder)
    return engine.global_steps, engine.train_batch_size()


def test_a_saved_global_batch_is_kept_or_the_resume_is_refused(tmp_path):
    assert run_ranks(3, resume_with_two_rows_a_rank, tmp_path) == [(1, 6)] * 3
    assert run_ranks(1, resume_with_two_rows_a_rank, tmp_path) == [(1, 6)]
    for steps, message in run_ranks(2, resume_with_two_rows_a_rank, tmp_path):
        assert steps == 0
        assert "cannot keep its global batch of 6" in message
    assert run_ranks(2, resume_with_two_rows_a_rank, tmp_path, **{TOTAL: 4}) == [(1, 4)] * 2
    assert run_ranks(2, resume_with_two_rows_a_rank, tmp_path, **{TOTAL: 6, MICRO: 3}) == [(1, 6)] * 2
