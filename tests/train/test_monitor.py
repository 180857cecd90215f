import csv
import re
from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardwise.train.trackers import trackers
from tests.support.models import MLP, batches, loss_of, seeded, vector_batch
from tests.support.ranks import run_ranks
from tests.support.training import Run, rows_of

RUN = Run(MLP, batches(vector_batch, steps=4), accumulation=2)


def train(config):
    engine = (run := replace(RUN, config=config)).engine(2)
    for step in range(4):
        run.step(engine, step)
    engine.monitor.write_events([("Mine/score", 7, 48)])
    engine.destroy()


def test_the_monitors_get_deepspeeds_tags_by_samples_and_keep_an_earlier_run(tmp_path):
    block = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    for _ in range(2):
        run_ranks(2, train, {"tensorboard": block, "csv_monitor": block, "wall_clock_breakdown": True})
    board = EventAccumulator(str(tmp_path / "job/tensorboard"), purge_orphaned_data=False).Reload()
    losses, rates = (board.Scalars(f"Train/Samples/{name}") for name in ("train_loss", "lr"))
    first = sum(loss_of(seeded(MLP)(**rows_of(RUN.batches[0], part, 4))).item() for part in (0, 2)) / 2  # rank 0's
    assert ([point.step for point in losses], losses[0].value) == ([0, 12, 24, 36] * 2, pytest.approx(first))
    assert [(point.step, point.value) for point in rates[:4]] == [(n, pytest.approx(0.01)) for n in (12, 24, 36, 48)]
    assert all(board.Scalars(f"Train/Samples/elapsed_time_ms_{each}")[0].value > 0 for each in ("forward", "step"))
    with (tmp_path / "job/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert float(rows[0]["Train/Samples/train_loss"]) == pytest.approx(first)
    assert [row["Mine/score"] for row in rows if row["step"] == "48"] == ["7.0"] * 2


@pytest.mark.parametrize(("every", "steps"), [(2, ["2", "4"]), (float("inf"), []), (None, [])])
def test_a_line_every_so_many_steps(capsys, tmp_path, monkeypatch, every, steps):
    monkeypatch.chdir(tmp_path)
    train({"steps_per_print": every, "tensorboard": {"enabled": False}})
    assert re.findall(r"step=(\d+), skipped=0, lr=\[0.01\], loss=\d", capsys.readouterr().err) == steps
    assert not list(tmp_path.iterdir())


def test_wandb_is_told_its_place_and_a_missing_client_stops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    config, made = (
        {
            "wandb": {"enabled": True, "team": "us", "project": "p"},
            "comet": {"api_key": "secret"},
            "hf_token": "secret",
        },
        [],
    )
    with monkeypatch.context() as patch:
        patch.setattr(trackers.RemoteTracker, "__init__", lambda self, *given: made.append(given) or 1 / 0)
        train(config)
    assert made[0][-1] == {"project": "p", "group": None, "entity": "us"}
    assert "secret" not in repr(made)
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    train(config)
    assert "pip install wandb" in caplog.text
