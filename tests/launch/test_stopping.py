"""Real signals to a real `shardwise train`. Each stopped run must go on to the end of an unbroken one, exactly."""

import json
import math
import os
import signal
import socket
from contextlib import suppress
from functools import partial

import psutil
import pytest

from shardwise.launch import signals
from shardwise.launch.events import ignore
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.settings import Flags
from tests.launch.running import is_gone
from tests.recipes.runs import DROPOUT, board_steps, logged, saved_steps, weights
from tests.recipes.tiny import documents, save_tiny_model, write_records
from tests.support.forks import fork_python
from tests.support.ranks import run_ranks
from tests.support.waiting import wait_until

ENDLESS = 1_000_000
CONSTANT_RATE = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}  # so that --steps changes nothing but the end


def set_echo(seconds):
    """So that the machine's load does not decide whether two signals count as one."""
    signals.ECHO_SECONDS = seconds


class Run:
    def __init__(self, folder):
        self.folder, self.out, self.started = folder, folder / "run", []
        save_tiny_model(folder / "base", "gpt2", **DROPOUT)
        write_records(folder / "a.jsonl", documents(30))
        (folder / "ds.json").write_text(json.dumps(CONSTANT_RATE))
        (folder / "tmp").mkdir()

    def start_python(self, *arguments, ranks=0, echo=math.inf, **environment):
        variables = {"TMPDIR": str(self.folder / "tmp"), "CUDA_VISIBLE_DEVICES": ""} | environment
        self.process = fork_python(*arguments, ranks=ranks, setup=partial(set_echo, echo), **variables)
        self.command = psutil.Process(self.process.pid)
        self.started.append(self.command)

    def start(self, *flags, ranks=0, launcher=(), steps=ENDLESS):
        files = [self.folder / "base", "--data", self.folder / "a.jsonl", "--config", self.folder / "ds.json"]
        run = ["--out", self.out, "--steps", steps, "--seq-len", 24, "--batch-size", 4]
        self.start_python(*launcher, "-m", "shardwise", "train", *files, *run, *flags, ranks=ranks)

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.process.communicate()
        self.ranks = sorted(self.command.children(), key=lambda rank: rank.pid)
        self.started += self.ranks

    def wait_for_step(self, step):
        path = self.out / "metrics.jsonl"
        self.wait_for(lambda: path.exists() and path.read_bytes().count(b"\n") >= step)

    def finish(self):
        self.stdout, self.stderr = self.process.communicate(timeout=120)
        wait_until(lambda: all(map(is_gone, self.started)), 30)
        return self.process.returncode

    def assert_saved_and_told(self):
        step = logged(self.out, "step")[-1]
        assert saved_steps(self.out)[-1] == step
        assert self.stderr.count("Stopped by") == 1
        assert f"Stopped by SIGTERM after step {step:,} of 1,000,000, which is saved in " in self.stderr
        assert "Run the same command again" in self.stderr
        assert not list(self.folder.glob("tmp/shardwise-*"))

    def train_here(self, out, ranks, steps):
        """On ranks that are running already, which is quicker."""
        flags = Flags(self.folder / "ds.json", batch_size=4)
        request = TrainRequest(str(self.folder / "base"), self.folder / "a.jsonl", out, flags, steps, 24)
        job = request.prepare(ranks, self.folder, ignore)
        return job(ignore) if ranks == 1 else run_ranks(ranks, job, ignore)[0]

    def assert_goes_on_exactly(self, ranks):
        saved, steps = saved_steps(self.out)[-1], (self.out / "metrics.jsonl").read_bytes().count(b"\n") + 3
        resumed, whole = (self.train_here(out, ranks, steps) for out in (self.out, self.folder / "unbroken"))
        assert resumed["resumed_from"] == saved
        assert resumed["losses"] == logged(self.out, "loss") == whole["losses"]
        assert weights(self.out) == weights(self.folder / "unbroken")
        assert logged(self.out, "step") == board_steps(self.out) == list(range(1, steps + 1))


@pytest.fixture
def run(tmp_path):
    yield (run := Run(tmp_path))
    for process in run.started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_sigterm_to_every_process_or_to_one_rank_saves_and_stops_all(run):
    run.start("--ranks", 2, ranks=2)
    run.wait_for_step(3)
    os.killpg(run.process.pid, signal.SIGTERM)
    for rank in run.ranks:
        with suppress(psutil.NoSuchProcess):
            rank.terminate()
    assert (run.finish(), run.stdout) == (143, "")
    run.assert_saved_and_told()
    saved = saved_steps(run.out)[-1]
    run.start("--ranks", 2, ranks=2)
    run.wait_for_step(saved + 2)
    run.ranks[1].terminate()
    assert run.finish() == 143
    assert run.stderr.count(f"Resuming from step {saved:,},") == 1
    run.assert_saved_and_told()
    run.assert_goes_on_exactly(2)


def test_a_kill_loses_only_the_steps_since_a_save_and_ctrl_c_loses_none(run):
    run.start("--save-every", 3, "--keep", 3)
    run.wait_for_step(20)
    run.process.kill()
    run.finish()
    saved, reached = saved_steps(run.out), (run.out / "metrics.jsonl").read_bytes().count(b"\n")
    assert saved[-3:] == [saved[-1] - 6, saved[-1] - 3, saved[-1]]
    assert len(saved) <= 4  # the kill may come between a save and its pruning
    with (run.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": ')
    run.start()
    run.wait_for_step(reached + 2)
    next(line for line in run.process.stderr if line.startswith(f"Resuming from step {saved[-1]:,},"))
    run.process.stderr.close()  # as when Ctrl-C ends a `| tee` too
    run.process.send_signal(signal.SIGINT)
    assert run.process.wait(120) == 130
    assert saved_steps(run.out)[-1] == logged(run.out, "step")[-1]
    run.assert_goes_on_exactly(1)


@pytest.mark.exhaustive
def test_sigterm_to_torchrun_saves(run):
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    run.start(launcher=["-m", "torch.distributed.run", "--nproc-per-node", 2, *where], ranks=2)
    run.wait_for_step(3)
    run.process.terminate()
    assert run.finish() != 0
    run.assert_saved_and_told()


def stuck_job(run, action, **environment):
    run.start_python("-m", "tests.launch.jobs", run.folder, action, ranks=0 if "alone" in action else 2, **environment)
    run.wait_for((run.folder / "pids").exists)
    run.process.terminate()


def test_a_second_signal_ends_a_stop_that_hangs(run):
    stuck_job(run, "hang", echo=0)
    next(line for line in run.process.stderr if line == "Saving first.\n")
    assert run.process.poll() is None
    run.process.terminate()
    assert run.finish() == 143
    assert (
        run.stderr == "Stopped by SIGTERM, at once, on a second signal. Checkpoints that were complete are unharmed.\n"
    )
    assert not list(run.folder.glob("tmp/shardwise-*"))


def test_a_stop_that_hangs_ends_when_its_time_is_up(run):
    stuck_job(run, "hang alone", SHARDWISE_STOP_TIMEOUT="0.2")
    assert run.finish() == 143
    assert run.stderr.splitlines()[-1].startswith("Stopped by SIGTERM, by force, as 0.2 s were not enough")
    assert not list(run.folder.glob("tmp/shardwise-*"))


def test_a_signal_while_the_ranks_start_is_no_failure(run):
    run.start_python("-m", "tests.launch.jobs", run.folder, "wait")  # its ranks are new interpreters
    wait_until(lambda: len(run.command.children()) == 2, 300)
    run.started += run.command.children()
    run.process.send_signal(signal.SIGINT)
    assert (run.finish(), run.stderr) == (130, "Starting 2 ranks\nStopped by SIGINT.\n")
