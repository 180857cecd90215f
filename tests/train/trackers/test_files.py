"""The choice of trackers, and those that write files in the run's folder."""

import csv
import math
import shutil
import sys
from contextlib import closing

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shardwise.errors import ConfigError
from shardwise.train.trackers import Trackers, check_trackers
from shardwise.train.trackers.board import BoardTracker
from tests.recipes.runs import board_steps


def files(folder, done=0):
    return closing(Trackers(["tensorboard", "csv"], folder, "run", {}, done))


def table(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return list(csv.reader(file))


def test_names_in_any_case_and_in_lists():
    assert check_trackers(["TensorBoard, CSV,", "csv"]) == ("tensorboard", "csv")
    assert check_trackers(["None"]) == check_trackers([]) == ()


@pytest.mark.parametrize(("names", "words"), [(["comet"], "Choose from tensorboard, csv"), (["csv,none"], "alone")])
def test_bad_names(names, words):
    with pytest.raises(ConfigError, match=words):
        check_trackers(names)


@pytest.mark.parametrize(("name", "package"), [("wandb", "wandb"), ("mlflow", "mlflow-skinny")])
def test_a_missing_client_is_not_a_folder_of_its_name(tmp_path, monkeypatch, name, package):
    (tmp_path / name).mkdir()
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ConfigError, match=f"pip install {package}$"):
        check_trackers([name])


def test_checking_imports_no_client(tmp_path, monkeypatch):
    (tmp_path / "wandb.py").write_text("raise SystemExit")
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert check_trackers(["WandB"]) == ("wandb",)


def test_a_step_is_one_row_and_later_tags_get_columns(tmp_path):
    with files(tmp_path) as trackers:
        trackers.log(1, {"train/loss": 0.1, "train/norm": None})
        trackers.log(2, {"train/loss": 2})
        trackers.log(2, {"eval/loss, all": 2.5})
        trackers.log(3, {"train/loss": math.nan})
        assert len(table(tmp_path)) == 4
    with files(tmp_path, 3) as trackers:
        trackers.log(3, {"eval/loss, all": 3.5})
        trackers.log(4, {"lr": 1e-9, "train/loss": 4})
    assert table(tmp_path) == [
        ["step", "train/loss", "eval/loss, all", "lr"],
        ["1", "0.1", "", ""],
        ["2", "2.0", "2.5", ""],
        ["3", "", "3.5", ""],
        ["4", "4.0", "", "1e-09"],
    ]
    points = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("eval/loss, all")
    assert [(point.step, point.value) for point in points] == [(2, 2.5), (3, 3.5)]


@pytest.mark.parametrize("done", [0, 2, 3])
def test_the_files_go_on_from_a_torn_end(tmp_path, done):
    with files(tmp_path) as trackers:
        for step in range(1, 5):
            trackers.log(step, {"train/loss": math.inf if step == 1 else step})
    for path in (tmp_path / "metrics.csv", *tmp_path.glob("tensorboard/*")):
        path.write_bytes(path.read_bytes()[:-3])
    with files(tmp_path, done) as trackers:
        for step in range(done + 1, 6):
            trackers.log(step, {"train/loss": -step})
    losses = ["", "2.0", "3.0"][:done] + [f"-{step}.0" for step in range(done + 1, 6)]
    assert table(tmp_path)[1:] == [[str(step), loss] for step, loss in enumerate(losses, 1)]
    assert board_steps(tmp_path) == list(range(2 if done else 1, 6))


def test_a_running_tensorboard_forgets_just_what_was_cut(tmp_path):
    with files(tmp_path) as trackers:
        for step in range(1, 5):
            trackers.log(step, {"train/loss": step})
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    with files(tmp_path, 2) as trackers:
        trackers.log(2, {"eval/loss": 0})
        trackers.log(3, {"train/loss": -3})
    assert [point.value for point in board.Reload().Scalars("train/loss")] == [1, 2, -3]


def test_removed_files_are_begun_again(tmp_path, caplog):
    with files(tmp_path) as trackers:
        trackers.log(1, {"train/loss": 1})
        shutil.rmtree(tmp_path / "tensorboard")
        (tmp_path / "metrics.csv").unlink()
        trackers.log(2, {"train/loss": 2})
    assert (table(tmp_path), board_steps(tmp_path)) == ([["step", "train/loss"], ["2", "2.0"]], [2])
    assert ["was removed" in text for text in caplog.messages] == [True, True]


def test_anothers_table_is_left_alone(tmp_path, caplog):
    (tmp_path / "metrics.csv").write_text("mine\n")
    with files(tmp_path) as trackers:
        trackers.log(1, {"train/loss": 1})
    assert (table(tmp_path), board_steps(tmp_path)) == ([["mine"]], [1])
    assert ["left alone" in text for text in caplog.messages] == [True]


def test_a_tracker_that_raises_is_said_once_and_spares_the_others(tmp_path, caplog, monkeypatch):
    for call in ("log", "close"):
        monkeypatch.setattr(BoardTracker, call, lambda *_: 1 / 0)
    with files(tmp_path) as trackers:
        trackers.log(1, {"a": 1})
        trackers.log(2, {"a": 2})
    assert len(table(tmp_path)) == 3
    assert caplog.messages == ["Warning: the tracker tensorboard failed: division by zero. Training goes on."]
