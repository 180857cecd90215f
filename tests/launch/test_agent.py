"""Agents on threads of this process stand for hosts, and shells for their ranks. So no case waits for an import."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardwise.launch.agent import agent as agent_module
from shardwise.launch.agent import rendezvous
from shardwise.launch.agent.agent import Agent
from shardwise.launch.agent.orders import Orders, Outcome
from tests.launch.running import free_port
from tests.support.waiting import wait_until

ENDLESS = "touch up-$RANK; sleep 600"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a host for each of `counts`, and returns the agents with their outcomes to come."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(agent_module, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(rendezvous, "_LINGER_SECONDS", 60)  # however busy the machine is
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # an elastic agent would leave it set
    agents = []

    def start(script, *counts, timeout=60, **settings):
        port = int(free_port())
        for number, count in enumerate(counts):
            place = {"host": "abc"[number], "host_number": number, "hosts": len(counts), "master_port": port}
            agents.append(Agent(Orders("job", ["sh", "-c", script], {}, count, timeout, **place, **settings)))
        return agents, [threads.submit(agent.run) for agent in agents]

    with ThreadPoolExecutor(3) as threads:
        yield start
        for agent in agents:
            agent.stop(signal.SIGKILL)


def test_ranks_get_torchruns_variables_and_the_users_own_stay(start, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    names = "$LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $WORLD_SIZE $TORCHELASTIC_USE_AGENT_STORE $OMP_NUM_THREADS"
    _, outcomes = start(f"echo {names} > $RANK", 1, 2)
    assert [outcome.result() for outcome in outcomes] == [Outcome(0)] * 2
    assert [Path(rank).read_text() for rank in "012"] == ["0 1 0 3 True 5\n", "0 2 1 3 True 5\n", "1 2 1 3 True 5\n"]


def test_every_host_learns_the_cause_and_a_rank_that_had_to_be_killed_is_not_it(start):
    script = f"if [ $RANK != 2 ]; then [ $RANK = 0 ] || trap '' TERM; {ENDLESS}; fi; "
    _, outcomes = start(f"{script} until [ -e up-1 ]; do sleep 0.05; done; exit 1", 1, 2, grace_seconds=0.1)
    assert {outcome.result().message for outcome in outcomes} == {"rank 2 on b exited with status 1."}


def test_a_silent_host_is_named(start, monkeypatch):
    monkeypatch.setattr(rendezvous, "_LINGER_SECONDS", 0)
    watch = Agent._watch
    monkeypatch.setattr(
        Agent, "_watch", lambda self, *rest: Outcome(1) if self._orders.host_number else watch(self, *rest)
    )
    _, (first, _) = start(ENDLESS, 1, 1, timeout=0.3)
    assert first.result() == Outcome(1, "b has been silent for 0.3 s (SHARDWISE_HOST_TIMEOUT).")


@pytest.mark.parametrize(("status", "starts"), [(1, "0\n1\n2\n"), (2, "0\n"), (0, "0\n")])
def test_restarts_are_limited_and_a_mistake_gets_none(start, status, starts):
    _, (outcome,) = start(
        f"echo $TORCHELASTIC_RESTART_COUNT >> starts; exit {status}", 1, elastic=[1, 1], max_restarts=2
    )
    assert (outcome.result().status, Path("starts").read_text()) == (status, starts)


def test_a_stop_reaches_the_ranks_once_and_gets_no_restart(start):
    script = f"trap 'echo saved >> log; exit 1' TERM; ({ENDLESS}) & wait"
    (agent,), (outcome,) = start(script, 1, elastic=[1, 1], max_restarts=2)
    wait_until(lambda: os.path.exists("up-0"))
    assert agent.stop(signal.SIGTERM)
    agent.stop(signal.SIGKILL)
    assert outcome.result() == Outcome(143, "the ranks on a were stopped by SIGTERM.")
    assert (Path("log").read_text(), agent.stop(signal.SIGTERM)) == ("saved\n", False)
