"""Which checkpoint a run resumes from, when DeepSpeed has saved into its folder."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from shardwise import CheckpointError
from shardwise.checkpoint.opening import open_checkpoint
from tests.checkpoint.deepspeed.synthetic import MODEL_FILE, TAG, Net, Trained
from tests.checkpoint.deepspeed.test_resuming import engine_for
from tests.checkpoint.support import logged


def save_theirs(folder, step):
    Trained(entries={"global_steps": step}).zero2(folder, 1)
    (folder / TAG).rename(folder / f"theirs{step}")
    (folder / "latest").write_text(f"theirs{step}")


def save_ours(folder, step):
    engine = engine_for(Net)
    engine.global_steps = step
    engine.save_checkpoint(folder, f"ours{step}")


def resumed_from(folder):
    with logged() as warnings:
        path, _ = engine_for(Net).load_checkpoint(folder)
    assert any("the newest sound checkpoint" in warning for warning in warnings)
    return Path(path).name


def test_past_a_damaged_one_the_highest_step_of_either_format_is_taken(tmp_path):
    for save, step in [(save_ours, 1), (save_theirs, 2), (save_ours, 3), (save_theirs, 4), (save_theirs, 5)]:
        save(tmp_path, step)
    with pytest.raises(CheckpointError, match=r"ours3, ours1\. DeepSpeed's tags .* theirs2, theirs4, theirs5"):
        open_checkpoint(tmp_path, "mistyped")
    (tmp_path / "theirs5" / MODEL_FILE).unlink()
    assert resumed_from(tmp_path) == "theirs4"
    (tmp_path / "latest").unlink()
    for tag in ("theirs4", "ours3", "theirs2", "ours1"):
        assert resumed_from(tmp_path) == tag
        shutil.rmtree(tmp_path / tag)


def test_deepspeeds_tags_with_no_latest_are_no_fresh_start(tmp_path):
    save_theirs(tmp_path, 2)
    (tmp_path / "latest").unlink()
    with pytest.raises(CheckpointError, match=r"no `latest` file.*Give one of these tags: theirs2"):
        engine_for(Net).load_checkpoint(tmp_path)


def test_of_a_tag_that_both_saved_into_the_later_save_is_read(tmp_path):
    def step_in_a_copy():
        shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile, dirs_exist_ok=True)
        with open_checkpoint(tmp_path / "copy") as checkpoint:
            return checkpoint.run.global_steps

    for step in (7, 5):
        engine_for(Net).save_checkpoint(tmp_path / "run", TAG, overwrite=True)
        assert step_in_a_copy() == 0
        Trained(entries={"global_steps": step}).zero2(tmp_path / "run", 1)
        assert step_in_a_copy() == step


@pytest.mark.parametrize("cause", ["Permission denied", "Git LFS pointer"])
def test_what_is_no_damage_is_not_passed_over(cause, tmp_path, monkeypatch):
    save_ours(tmp_path, 1)
    save_theirs(tmp_path, 2)
    path, real = tmp_path / "theirs2" / MODEL_FILE, Path.open

    def refusing(self, *args, **kwargs):
        if self == path:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return real(self, *args, **kwargs)

    if cause == "Permission denied":
        monkeypatch.setattr(Path, "open", refusing)
    else:
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match=cause):
        engine_for(Net).load_checkpoint(tmp_path)
