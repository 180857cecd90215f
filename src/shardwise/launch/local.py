"""Runs a job on new ranks of this host. The agent runs in this process, which has imported torch already."""

import os
import signal
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import torch

from shardwise.comm.network import interface_with
from shardwise.config.environment import host_timeout_seconds
from shardwise.config.launchers import LOOPBACK
from shardwise.errors import ConfigError
from shardwise.launch.agent.agent import Agent
from shardwise.launch.agent.orders import Orders
from shardwise.launch.agent.processes import SECONDS_TO_END
from shardwise.launch.events import Job, Progress, Report
from shardwise.launch.failure import JobFailed
from shardwise.launch.mailbox import Mailbox
from shardwise.launch.signals import before_abrupt_exit
from shardwise.launch.stopping import Interrupted, stop_request

_DISMISSAL = signal.SIGUSR2  # ends a rank at once, unlike SIGTERM, and cannot be mistaken for the system's SIGKILL


def usable_gpus() -> int:
    return torch.cuda.device_count()


def launch(job: Job, ranks: int, scratch: Path, report: Report) -> dict[str, Any]:
    """Rank 0's result. Raises `JobFailed` with the first cause. However it ends, no rank is left running."""
    if 0 < usable_gpus() < ranks:
        raise ConfigError(
            f"--ranks {ranks} needs a GPU for each rank, and there are {usable_gpus()}. "
            'Lower it, or set CUDA_VISIBLE_DEVICES="" to use the CPU.'
        )
    report(Progress(f"Starting {ranks} ranks"))
    Mailbox(scratch, "job").send(job)
    inbox, results = Mailbox(scratch, 0), list[dict[str, Any]]()

    def relay() -> None:
        if stop_request.number:
            agent.stop(signal.SIGTERM)  # SIGINT would get a traceback from a rank that is still starting
        for message in inbox.receive():
            if isinstance(message, dict):
                results.append(message)
            else:
                report(message)

    agent = Agent(_orders(ranks, scratch), str(scratch), on_poll=relay)
    # The ranks know whether they have something to save, so a signal is theirs to act on.
    with stop_request.deferred(), before_abrupt_exit(agent.ranks.kill):
        outcome = agent.run()
        if agent.ranks.failures and not outcome.apart:  # or it is the agent that failed
            raise _first_cause(agent.ranks.failures, scratch)
        if outcome.apart or not results:
            raise JobFailed(outcome.message or "rank 0 exited before it had finished.")
        return results[0]


def _orders(ranks: int, scratch: Path) -> Orders:
    command = [sys.executable, "-P", "-m", "shardwise.launch.worker", str(scratch)]
    variables = {
        "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", interface_with(LOOPBACK) or "lo"),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    name, timeout = uuid.uuid4().hex, host_timeout_seconds()
    return Orders(name, command, variables, ranks, timeout, dismissal=_DISMISSAL, grace_seconds=SECONDS_TO_END)


def _first_cause(exit_codes: dict[int, int], scratch: Path) -> JobFailed | Interrupted:
    """One failure brings down the other ranks. `exit_codes` is in the order in which they were seen to end."""
    told = {rank: message for rank in exit_codes for message in Mailbox(scratch, f"failure-{rank}").receive()}
    # Of the ranks that said nothing, those that were dismissed after another had failed are not to blame.
    first = next(iter(exit_codes))
    for rank, code in exit_codes.items():
        if rank not in told and code == -signal.SIGTERM:  # it was still starting
            told[rank] = (time.monotonic(), Interrupted(signal.SIGTERM))
        elif rank not in told and (code != -_DISMISSAL or rank == first):
            return JobFailed.from_exit(rank, code)
    causes = [cause for _, cause in sorted(told.values(), key=lambda message: message[0])]
    cause = next((cause for cause in causes if isinstance(cause, Interrupted) or not cause["secondhand"]), causes[0])
    if isinstance(cause, Interrupted):
        return Interrupted(stop_request.number or cause.number, cause.detail)
    return JobFailed(**cause)
