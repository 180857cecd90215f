"""A rank that waits long says for whom, well before the time-out."""

import logging
import logging.handlers
import os
import queue
import signal
import sys

import psutil
import pytest
import torch

import shardwise as sw
from shardwise.comm import get_mesh, reminder
from shardwise.launch.events import ignore
from shardwise.launch.notes import warnings_as_notes
from shardwise.layout import SHARD
from tests.launch.running import free_port
from tests.support.ranks import context, started
from tests.support.turns import extra
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def join(rank, size, port, **variables):
    reminder.PATIENCE_SECONDS = 0.3
    os.environ.update(variables, RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=port, CUDA_VISIBLE_DEVICES="")
    sw.init_distributed()


def stop_one(rank, port, victim, variables, said, where):
    join(rank, 3, port, **variables)
    mesh = get_mesh()
    pid = mesh.share(os.getpid())[victim]
    if rank == victim:
        os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    logging.getLogger("shardwise").addHandler(logging.handlers.QueueHandler(said))
    mesh.barrier("a step") if where == "agreeing" else mesh.transport(SHARD).stack(torch.ones(3))


def messages(said):
    while True:
        try:
            yield said.get(timeout=60).getMessage()
        except queue.Empty:
            pytest.fail("no reminder came")


@pytest.mark.parametrize(
    ("transport", "victim", "where"),
    [
        ("auto", 1, "agreeing"),
        ("torch", 0, "moving data"),
        extra("auto", 2, "moving data"),
        extra("torch", 1, "agreeing"),
    ],
)
def test_the_first_reminder_names_a_stopped_rank(transport, victim, where):
    """Rank 0 also serves the store."""
    said, port, variables = context.Queue(), free_port(), {"SHARDWISE_TRANSPORT": transport}
    with started(stop_one, [(rank, port, victim, variables, said, where) for rank in range(3)]):
        assert f"s for rank {victim}, which a signal or a debugger has stopped" in next(messages(said))


def test_a_stopped_rank_on_another_host_is_named_too():
    said, port = context.Queue(), free_port()
    with started(stop_one, [(rank, port, 1, {"GROUP_RANK": str(rank)}, said, "agreeing") for rank in range(3)]):
        message = next(messages(said))
    assert "rank 1" in message.partition(" s for ")[2]
    assert "engine.barrier()" in message


def test_a_roll_call_tells_who_waits_from_who_stands_still(monkeypatch, caplog):
    """Rank 1 was stopped in the middle of a wait, and rank 2 waits as rank 0 does."""

    class Store:
        def set(self, key, value):
            self.own = value

        def multi_get(self, keys):
            return [self.own, "an old beat", self.own]

    monkeypatch.setattr(reminder, "PATIENCE_SECONDS", 0.06)
    with reminder.Reminder(Store(), 0, 3, lambda rank: False):
        wait_until(lambda: caplog.text)
    assert "Rank 0 has waited over 0.06 s for rank 1. If" in caplog.text


def stop_rank_0_of_a_command(rank, port, log):
    sys.stderr = log.open("a")
    join(rank, 2, port)
    get_mesh().barrier("the start")
    with warnings_as_notes(ignore):
        os.kill(os.getpid(), signal.SIGSTOP) if rank == 0 else get_mesh().barrier("a step")


def test_a_command_shows_the_reminder_when_rank_0_cannot(tmp_path):
    port, log = free_port(), tmp_path / "log"
    log.touch()
    with started(stop_rank_0_of_a_command, [(rank, port, log) for rank in range(2)]):
        wait_until(lambda: "for rank 0, which a signal" in log.read_text())


def wait_for_nobody(port, said):
    logging.getLogger("shardwise").addHandler(logging.handlers.QueueHandler(said))
    join(0, 2, port)


def test_a_rank_that_nobody_joins_says_where_it_waits():
    said, port = context.Queue(), free_port()
    with started(wait_for_nobody, [(port, said)]):
        assert f"all 2 ranks to join at 127.0.0.1:{port}" in next(messages(said))
