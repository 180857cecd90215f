"""The processes of one host's ranks. Each leads a process group, so a signal also reaches what it has started."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from subprocess import Popen, TimeoutExpired

import torch

from shardwise.launch.agent import starter
from shardwise.launch.agent.orders import LOCAL_RANK, Orders

SECONDS_TO_END = 3.0


class RankProcesses:
    """Any thread may signal or kill them. If this process dies, they are killed and `scratch` is removed."""

    def __init__(self, orders: Orders, scratch: str) -> None:
        self._orders, self._scratch, self._lock = orders, scratch, threading.RLock()
        self._processes: dict[int, Popen[bytes]] = {}  # by rank, as is the next
        self._exit_codes: dict[int, int] = {}
        self._leash: int | None = None  # open while they may live

    @property
    def failures(self) -> dict[int, int]:
        """Exit codes, in the order in which the ranks were seen to end. Those that `kill` ended are not among them."""
        return {rank: code for rank, code in self._exit_codes.items() if code}

    def start(self, first_rank: int, variables: dict[str, str]) -> None:
        orders = self._orders
        if orders.cores is None:
            cores, variables = [], {"OMP_NUM_THREADS": str(threads_for_each(orders.ranks))} | variables
        else:
            cores = orders.cores or sorted(os.sched_getaffinity(0))
        with self._lock:
            self._exit_codes, (leash, self._leash) = {}, os.pipe()
            start = [sys.executable, "-I", "-S", starter.__file__, str(leash), self._scratch]
            start += " ".join(map(str, cores)), orders.rank_logs or ""
            try:
                for local, rank in enumerate(range(first_rank, first_rank + orders.ranks)):
                    command = [f"--local_rank={local}" if word == LOCAL_RANK else word for word in orders.command]
                    own = variables | {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local)}
                    self._processes[rank] = Popen(start + command, env=own, pass_fds=[leash], start_new_session=True)
            finally:
                os.close(leash)

    def poll(self) -> bool:
        """Whether all have exited."""
        with self._lock:
            self._exit_codes |= {rank: p.returncode for rank, p in self._processes.items() if p.poll() is not None}
            return len(self._exit_codes) == self._orders.ranks

    def send_signal(self, number: int) -> bool:
        """Whether there are any."""
        with self._lock:
            for process in self._processes.values():
                with suppress(OSError):
                    os.killpg(process.pid, number)
            return bool(self._processes)

    def dismiss(self, seconds: float) -> None:
        """Asks them to end, and kills what is left after `seconds`."""
        deadline = time.monotonic() + seconds
        if not self.poll() and self.send_signal(self._orders.dismissal):
            while not self.poll() and time.monotonic() < deadline:
                time.sleep(0.01)
        self.kill()

    def kill(self) -> None:
        with self._lock:
            self.send_signal(signal.SIGKILL)  # and so their guards, which would otherwise remove `scratch`
            deadline = time.monotonic() + SECONDS_TO_END  # a process that is stuck in a driver does not die
            for process in self._processes.values():
                with suppress(TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
            if self._leash is not None:
                os.close(self._leash)
            self._processes, self._leash = {}, None


def threads_for_each(ranks: int) -> int:
    """torch counts physical cores, and a second thread on one core does not help a matrix product."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, torch.get_num_threads()) // ranks)
