"""Run a job on local ranks, started and watched by torchrun's process manager."""

import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext

from shardwise.errors import ConfigError
from shardwise.launch.events import Job, Progress, Report
from shardwise.launch.failure import JobFailed
from shardwise.launch.mailbox import Mailbox
from shardwise.launch.signals import before_abrupt_exit
from shardwise.launch.stopping import Interrupted, stop_request

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
_SECONDS_TO_STOP = 3
_DISMISSAL = signal.SIGUSR2  # ends a rank at once, unlike SIGTERM, and cannot be mistaken for the system's SIGKILL


class _Ranks(SubprocessContext):
    def close(self, death_sig: signal.Signals | None = None, timeout: int = _SECONDS_TO_STOP) -> None:
        super().close(_DISMISSAL, timeout)

    def send_signal(self, number: int) -> None:
        for handler in self.subprocess_handlers.values():
            handler.proc.send_signal(number)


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
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # it would tell each failure again
    store = _open_store()
    command = ("-P", "-m", "shardwise.launch.worker", str(scratch), str(os.getpid()))
    processes = _Ranks(
        name="shardwise",
        entrypoint=sys.executable,
        args=dict.fromkeys(range(ranks), command),
        envs={rank: rank_environment(rank, ranks, store.port) for rank in range(ranks)},
        logs_specs=DefaultLogsSpecs(log_dir=str(scratch / "logs")),
    )
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"  # the command handles the others itself
    # The ranks know whether they have something to save, so a signal is theirs to act on.
    with stop_request.deferred(), before_abrupt_exit(processes.close):
        try:
            processes.start()
            return _supervise(processes, scratch, report)
        finally:
            processes.close()


def _supervise(processes: _Ranks, scratch: Path, report: Report) -> dict[str, Any]:
    inbox, result, outcome, passed_on = Mailbox(scratch, 0), None, None, False
    while outcome is None:
        time.sleep(_POLL_SECONDS)
        if stop_request.number and not passed_on:
            processes.send_signal(signal.SIGTERM)  # SIGINT would get a traceback from a rank that is still starting
            passed_on = True
        outcome = processes.wait(0)
        for message in inbox.receive():
            if isinstance(message, dict):
                result = message
            else:
                report(message)
    if outcome.failures:
        raise _first_cause({rank: failure.exitcode for rank, failure in outcome.failures.items()}, scratch)
    if result is None:
        raise JobFailed("rank 0 exited before it had finished.")
    return result


def rank_environment(rank: int, ranks: int, port: int) -> dict[str, str]:
    """What torchrun would set, and a share of the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # torch counts physical cores, and a second thread on one core does not help a matrix product.
    threads = max(1, min(cores, torch.get_num_threads()) // ranks)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GROUP_RANK": "0",
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }


def _open_store() -> TCPStore:
    """Given a bound socket, the store listens on loopback only, and nobody can take the port first."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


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
