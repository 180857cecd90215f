"""Real processes: however a job ends, the user gets one message and nothing is left behind."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from shardwise.launch.agent.processes import threads_for_each
from shardwise.launch.mailbox import Mailbox
from tests.launch.running import is_gone
from tests.support.forks import fork_python
from tests.support.waiting import wait_until


class Job:
    def __init__(self, folder, action):
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        variables = {"TMPDIR": str(self.temporary), "CUDA_VISIBLE_DEVICES": ""}
        self.launcher = fork_python("-m", "tests.launch.jobs", folder, action, ranks=2, **variables)
        self.ranks = []

    def finish(self):
        """The exit status, and the lines after the ranks' start."""
        stdout, output = self.launcher.communicate(timeout=60)
        assert not stdout
        wait_until(lambda: all(map(is_gone, self.ranks)), 30)
        was_killed = self.launcher.returncode < 0  # the ranks' guards then clean up, once the ranks are dead
        wait_until(lambda: not list(self.temporary.glob("shardwise-job-*")), 30 if was_killed else 0)
        return self.launcher.returncode, output.partition("Starting 2 ranks\n")[2].splitlines()


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(action="wait"):
        jobs.append(job := Job(tmp_path, action))
        wait_until(lambda: (tmp_path / "pids").exists() or job.launcher.poll() is not None, 300)
        for pid in (tmp_path / "pids").read_text().split():
            with suppress(psutil.NoSuchProcess):
                job.ranks.append(psutil.Process(int(pid)))
        return job

    yield start
    for job in jobs:
        for process in (job.launcher, *job.ranks):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def test_a_rank_that_raises_is_named_with_its_cause(start):
    status, (message, where) = start("raise").finish()
    assert (status, message) == (1, r"Error: rank 1 failed: ZeroDivisionError: [red]no\x1b[2J luck")
    assert "jobs.py" in Path(where.removeprefix("The traceback is in ")).read_text()


def test_a_rank_that_is_killed_is_named(start):
    job = start()
    job.ranks[1].kill()
    status, (message,) = job.finish()
    assert status == 1
    assert message.startswith("Error: rank 1 was killed by SIGKILL.")


def test_ctrl_c_stops_the_ranks_which_listen_on_loopback_only(start):
    job = start()
    sockets = [s for p in (psutil.Process(job.launcher.pid), *job.ranks) for s in p.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    job.launcher.send_signal(signal.SIGINT)
    assert job.finish() == (130, ["Stopped by SIGINT."])


def test_ranks_do_not_outlive_a_launcher_that_is_killed(start):
    job = start()
    job.launcher.kill()
    assert job.finish() == (-signal.SIGKILL, [])


def test_the_cores_are_divided(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert [threads_for_each(ranks) for ranks in (2, 3, 9)] == [4, 2, 1]


def test_a_half_written_message_waits_for_its_end(tmp_path):
    for message in ("one", "two"):
        Mailbox(tmp_path, 0).send(message)
    (file,), inbox = tmp_path.iterdir(), Mailbox(tmp_path, 0)
    whole = file.read_bytes()
    file.write_bytes(whole[:-1])
    assert list(inbox.receive()) == ["one"]
    file.write_bytes(whole)
    assert list(inbox.receive()) == ["two"]
