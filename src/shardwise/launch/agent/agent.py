"""torchrun's agent, which starts and restarts one host's ranks, taught to notice silence and to stop gently."""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousHandler, RendezvousTimeoutError

from shardwise.launch.agent.orders import Orders, Outcome
from shardwise.launch.agent.pulse import Pulse
from shardwise.launch.failure import MISTAKE

_BEAT_SECONDS = 0.5
_SECONDS_TO_STOP = 3  # after a failure there is nothing to save


class HostAgent(LocalElasticAgent):
    def __init__(
        self, orders: Orders, rendezvous: RendezvousHandler, scratch: Path, report: Callable[[str, Any], None]
    ) -> None:
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        for name in logging.root.manager.loggerDict:  # some have levels of their own, and would tell each failure again
            if name.startswith("torch.distributed.elastic"):
                logging.getLogger(name).setLevel(logging.CRITICAL)
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGQUIT"  # the others go to `stop`
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if orders.cores is None:
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(cores, torch.get_num_threads()) // orders.ranks)))
        # The command goes through a file, since torchrun would rewrite each "$" in it.
        (scratch / "orders").write_text(json.dumps(asdict(orders)))
        os.mkfifo(scratch / "leash")
        starter = "-I", "-S", str(Path(__file__).with_name("starter.py"))
        os.environ["SHARDWISE_LAUNCH_FOLDER"] = str(scratch)
        spec = WorkerSpec(
            "default",
            orders.ranks,
            rendezvous,
            entrypoint=sys.executable,
            args=starter,
            max_restarts=orders.max_restarts,
        )
        logs = DefaultLogsSpecs(log_dir=str(scratch / "logs"))
        super().__init__(spec, logs, exit_barrier_timeout=orders.host_timeout)
        self._orders, self._scratch, self._report = orders, scratch, report
        self._leash: int | None = None  # open while this round's ranks may live
        self._lock, self._stopping, self._rounds = threading.Lock(), 0, 0
        self._outcome: Outcome | None = None

    def conclude(self) -> Outcome:
        host = self._orders.host
        try:
            if self.run() is None:
                return Outcome(0, f"{host} stood by, and was not needed.", apart=True)
        except RendezvousTimeoutError:
            return Outcome(1, "too few hosts remain. Bring some back, or lower --min_elastic_nodes, and start again.")
        except (RendezvousError, RuntimeError) as error:
            detail = str(error).partition("\n")[0][:300]
            return Outcome(1, f"{host} lost touch with the first host, or one never came. ({detail})", apart=True)
        if not self._stopping:  # one host's stop leaves an elastic job to the others
            with suppress(RendezvousError, RuntimeError):
                self._worker_group.spec.rdzv_handler.shutdown()
        assert self._outcome is not None
        return self._outcome

    def stop(self, number: int) -> bool:
        """From another thread. Passes a signal on to the ranks, once, and returns whether there are any."""
        with self._lock:
            if not self._stopping:
                self._stopping = number
                self.signal_ranks(number)
            return self._leash is not None

    def signal_ranks(self, number: int) -> None:
        if self._leash is not None and self._pcontext is not None:
            for pid in self._pcontext.pids().values():
                with suppress(OSError):
                    os.killpg(pid, number)

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        if self._stopping:
            raise RuntimeError("it was stopped between two rounds")
        super()._rendezvous(worker_group)

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        orders, number, hosts = self._orders, worker_group.group_rank or 0, worker_group.group_world_size or 1
        self._pulse = Pulse(worker_group.store, orders.host, number, hosts, orders.host_timeout)
        cause, ranks = self._outcome and self._outcome.message, worker_group.workers[0].world_size
        cause = cause or ("a host has joined." if self._rounds else "")
        self._report("round", {"number": self._rounds, "ranks": ranks, "hosts": hosts, "cause": cause})
        os.environ.update(LOCAL_SIZE=str(orders.ranks), CROSS_RANK=str(number), CROSS_SIZE=str(hosts))
        self._rounds, self._outcome, self._beaten_at = self._rounds + 1, None, 0.0
        self._finished: RunResult | None = None
        with self._lock:
            self._leash = os.open(self._scratch / "leash", os.O_RDWR)
            return super()._start_workers(worker_group)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result = self._finished or super()._monitor_workers(worker_group)
        if result.state == WorkerState.SUCCEEDED:
            self._finished = result
        if self._stopping:
            return self._monitor_stop(result)
        if result.state not in (WorkerState.HEALTHY, WorkerState.SUCCEEDED):
            host = self._orders.host
            ends = [Outcome.of_rank(rank, host, failure.exitcode) for rank, failure in result.failures.items()]
            self._outcome = min(ends, key=lambda end: end.doubt, default=Outcome(1, f"a rank on {host} is stuck."))
            with suppress(RuntimeError) if self._orders.elastic is None else nullcontext():  # its store may be gone
                self._outcome = self._pulse.fail(self._outcome)
        elif self._finished or time.monotonic() - self._beaten_at > _BEAT_SECONDS:
            self._beaten_at, self._outcome = time.monotonic(), self._pulse.beat(done=self._finished is not None)
        if self._outcome is None:
            return RunResult(WorkerState.HEALTHY)
        if self._outcome.status == MISTAKE:  # which another attempt would only repeat
            self._remaining_restarts = 0
        return RunResult(WorkerState.FAILED) if self._outcome.status else result

    def _monitor_stop(self, result: RunResult) -> RunResult:
        if result.state == WorkerState.HEALTHY:  # the ranks may be saving, and must not be taken for lost
            with suppress(RuntimeError):
                self._pulse.beat(done=False)
            return result
        message = f"the ranks on {self._orders.host} were stopped by {signal.Signals(self._stopping).name}."
        self._remaining_restarts, self._outcome = 0, Outcome(128 + self._stopping, message)
        return RunResult(WorkerState.FAILED)

    def _record_worker_events(self, result: RunResult) -> None:
        """Nobody listens to them, and each asks a name server for this host's name."""

    def _shutdown(self, death_sig: signal.Signals = signal.SIGTERM, timeout: int = 0) -> None:
        if self._pcontext is not None:
            self._pcontext.close(death_sig, _SECONDS_TO_STOP)
        with self._lock:
            self.signal_ranks(signal.SIGKILL)  # what the ranks themselves have started
            if self._leash is not None:
                os.close(self._leash)
            self._leash = None
