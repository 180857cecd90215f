"""Finds out which rank a failed wait was lost to, and why."""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any

import psutil

from shardwise.comm.network import Lifeline
from shardwise.comm.reminder import Reminder, name_ranks
from shardwise.config.environment import host_timeout_seconds
from shardwise.errors import RankError

_ROLL_CALL_SECONDS = 2.0
_WITNESS = "-"  # the note of a rank that only saw another one fail


def _host_identity() -> str:
    """Equal for processes that see each other's process ids, share a network, and are one node to their launcher.

    No one of these is enough: containers share a kernel, and copies of a virtual machine even the id of its boot.
    """
    facts = [socket.gethostname(), os.environ.get("GROUP_RANK", "")]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        facts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
    return " ".join(facts)


class Peers:
    """The other processes of the job. Ranks leave notes in the job's store, which works when collectives do not."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self.store = store
        self._broken: str | None = None
        self._host = _host_identity()
        self.waiting = Reminder(store, rank, size, self._is_stopped)
        store.set(f"process/{rank}", json.dumps([self._host, os.getpid()]))
        self._processes = [json.loads(entry) for entry in store.multi_get([f"process/{r}" for r in range(size)])]
        self._first_ranks = {host: rank for rank, (host, _) in reversed(list(enumerate(self._processes)))}
        self._listener: socket.socket | None = None
        self._lifelines: dict[int, Lifeline] = {}
        self._outer_excepthook = sys.excepthook
        sys.excepthook = self._report_uncaught

    def pid(self, rank: int) -> int:
        return self._processes[rank][1]

    def host_of(self, rank: int) -> int:
        """A host is known by its first rank."""
        return self._first_ranks[self._processes[rank][0]]

    def offer_lifeline(self, address: str) -> None:
        """Lets rank 0, which waits for all ranks' files outside any collective, tell whether this one lives."""
        if self._listener is None and self.host_of(self.rank) != 0:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with suppress(OSError):
                self._listener = socket.create_server((address, 0), family=family)  # it accepts and reads nothing
                self.store.set(f"lifeline/{self.rank}", json.dumps(self._listener.getsockname()[:2]))

    def has_ended(self, rank: int) -> bool:
        """False also where this rank cannot tell."""
        if self.host_of(rank) != self.host_of(self.rank):
            if self.rank == 0 and rank not in self._lifelines and self.store.check([f"lifeline/{rank}"]):
                host, port = json.loads(self.store.get(f"lifeline/{rank}"))
                self._lifelines[rank] = Lifeline(host, port, host_timeout_seconds())
            return rank in self._lifelines and self._lifelines[rank].broken
        return self._has_ended_here(rank)

    def _has_ended_here(self, rank: int) -> bool:
        return self._state_of(rank) in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)

    def _is_stopped(self, rank: int) -> bool:
        return self._state_of(rank) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def _state_of(self, rank: int) -> str | None:
        """Of a process on this host."""
        try:
            return psutil.Process(self.pid(rank)).status() if self.host_of(rank) == self.host_of(self.rank) else None
        except psutil.Error as error:
            return psutil.STATUS_DEAD if isinstance(error, psutil.NoSuchProcess) else None

    def has_given_up(self, rank: int) -> bool:
        with suppress(RuntimeError):
            return bool(self.store.check([f"note/{rank}"]))
        return False

    @property
    def broken(self) -> bool:
        return self._broken is not None

    def mark_broken(self, message: str) -> None:
        self._broken = message

    def give_up(self, error: BaseException) -> None:
        """This rank can no longer take part in collectives. Leaves the cause where the others will look."""
        if self.broken:
            return
        cause = f"{type(error).__name__}: {error}"[:2000]
        self.mark_broken(f"The job cannot go on: rank {self.rank} raised {cause}")
        with suppress(RuntimeError):
            self.store.set(f"note/{self.rank}", cause.encode(errors="replace"))
            self.store.check([f"note/{self.rank}"])  # `set` does not wait for the store to have it

    def check_unbroken(self) -> None:
        if self._broken is not None:
            raise RankError(self._broken)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Turns a failure of the process group into an error that names the rank."""
        self.check_unbroken()
        try:
            with self.waiting:
                yield
        except RuntimeError as error:
            text = str(error).lower()  # "connection timed out" is the system's word for a silent host
            raise self.lost(
                timed_out="timed out" in text.replace("connection timed out", ""), detail=str(error)
            ) from error

    def lost(self, late: int | None = None, timed_out: bool = False, detail: str = "") -> RankError:
        """The error for a wait that cannot end. Every later collective call raises it again."""
        notes: dict[int, str] = {}
        # The store may have died with the rank that served it, and must not hold this one up.
        roll_call = threading.Thread(target=self._call_roll, args=(notes,), daemon=True)
        roll_call.start()
        roll_call.join(_ROLL_CALL_SECONDS + 1)
        notes = dict(notes)
        silent = [rank for rank in range(self.size) if rank != self.rank and rank not in notes]
        if causes := [f"rank {rank} raised {note}" for rank, note in sorted(notes.items()) if note != _WITNESS]:
            message = f"The job cannot go on: {causes[0]}"
        elif ended := [rank for rank in silent if self._has_ended_here(rank)]:
            message = (
                f"The job cannot go on: {name_ranks(ended)} exited or was killed while rank {self.rank} waited for "
                "it. See that rank's output; if there is none, the system may have run out of memory."
            )
        elif timed_out or late is not None:
            message = (
                f"Rank {self.rank} waited {self.timeout:g} s for {name_ranks(silent or [late or 0])}. Every rank must "
                "make the same calls on an engine, and at stage 3 reading a weight is such a call. If that rank is "
                "only slow, raise SHARDWISE_TIMEOUT (in seconds)."
            )
        else:
            message = f"Rank {self.rank} lost its connection, and {name_ranks(silent) or 'the network'} does not "
            message += f"answer. See the output there. ({detail})"
        self.mark_broken(message)
        return RankError(message)

    def _call_roll(self, notes: dict[int, str]) -> None:
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        with suppress(RuntimeError):
            self.store.set(f"note/{self.rank}", _WITNESS)
            while time.monotonic() < deadline:
                ended = [rank for rank in range(self.size) if self._has_ended_here(rank)]
                for rank in range(self.size):
                    if rank not in notes and self.store.check([f"note/{rank}"]):
                        notes[rank] = self.store.get(f"note/{rank}").decode()
                if ended or len(notes) == self.size or set(notes.values()) != {_WITNESS}:
                    return
                time.sleep(0.05)

    def _report_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self.give_up(error)
        self._outer_excepthook(kind, error, trace)
