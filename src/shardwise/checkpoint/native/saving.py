"""One rank's part in a save, at once or on a thread of its own.

The mesh's collectives belong to the training thread, so the ranks report to rank 0 through the job's store.
"""

import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from typing import Any

import torch

from shardwise.checkpoint.folder import logger
from shardwise.checkpoint.native.manifest import Manifest
from shardwise.checkpoint.native.publication import Publication
from shardwise.checkpoint.native.rankfile import FileRecord
from shardwise.checkpoint.native.writer import write_tensors
from shardwise.comm.peers import Peers
from shardwise.comm.world import timeout_seconds
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.storage.remote import RemotePath

_LONGEST_NAP = 0.02


@dataclass(eq=False)
class Save:
    """A failure is not raised but kept in `failure`, for the caller to raise on all ranks."""

    publication: Publication
    rank: int
    peers: Peers | None  # None for a single rank
    tensors: dict[str, torch.Tensor]
    manifest: Manifest | None  # rank 0's alone
    keep_last: int | None
    runs: frozenset[str] = frozenset()  # whose checkpoints it may prune
    spared: frozenset[str] = frozenset()  # and which tags it may not
    # If set, on every rank, the publication has not begun. Rank 0 calls these to begin it, and before it commits.
    begin: Callable[[], None] | None = None
    confirm: Callable[[], None] | None = None
    finish_copy: Callable[[], dict[str, torch.Tensor]] = dict  # gives the rest of the tensors
    failure: str | None = None  # once set it stays, so a save that was given up on is never published late
    written: threading.Event = field(default_factory=threading.Event)  # set once `tensors` are no longer read
    _timeout: float = field(default_factory=timeout_seconds)
    _thread: threading.Thread | None = None
    _exit_hook: Any = None

    @property
    def done(self) -> bool:
        return self._thread is None or not self._thread.is_alive()

    def start(self) -> None:
        # A daemon, so that a dead disk cannot hold the exit up for ever; the hook waits for it. Unlike `atexit`,
        # this kind of hook also runs in a child of multiprocessing, and not in a forked data worker.
        self._thread = threading.Thread(target=self._run_and_log, name="shardwise-save", daemon=True)
        self._thread.start()
        if isinstance(self.publication.root, RemotePath):
            _finish_before_pools_close(self)
        self._exit_hook = Finalize(None, self._at_exit, exitpriority=-100)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join(2 * self._timeout)  # rank 0 writes, and then waits for the others
            if self._thread.is_alive():
                self.failure = f"Rank {self.rank} is still writing after {2 * self._timeout:g} s. {_SLOW}"

    def dismiss(self) -> None:
        """The outcome has been passed on, so the exit need not."""
        if self._exit_hook is not None:
            self._exit_hook.cancel()

    def run(self) -> None:
        report: dict[str, Any] = {"failure": f"Rank {self.rank} was interrupted."}
        try:
            report = self._write()
        finally:
            self.tensors, self.failure = {}, self.failure or report.get("failure")
            self.written.set()
            if self.manifest is None:
                self._send(self._key(self.rank), report)
        if self.manifest is not None:
            self._publish(self.manifest, report)

    def message(self, failure: str) -> str:
        return f"Saving {self.publication.folder} failed. {failure}"

    def _write(self) -> dict[str, Any]:
        outcome: dict[str, Any] = {}
        try:
            self.tensors, self.finish_copy = self.tensors | self.finish_copy(), dict
            if self.manifest is not None:
                if self.begin is not None:
                    self.begin()
                self.publication.recover()
        except Exception as error:
            outcome = {"failure": self._describe(error)}
        try:
            if self.begin is not None:
                outcome = self._await_beginning(outcome)
            folder, save_id = self.publication.folder, self.publication.save_id
            return outcome or {"file": write_tensors(folder, self.rank, save_id, self.tensors)}
        except Exception as error:
            return {"failure": self._describe(error)}

    def _await_beginning(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """No rank writes before rank 0's note, by which a later save finds what a killed one left."""
        if self.manifest is None:
            first = self._receive(0, f"{self._key(self.rank)}/begun", time.monotonic() + self._timeout)
            return outcome or first
        for rank in self._others:
            self._send(f"{self._key(rank)}/begun", outcome)
        return outcome

    @property
    def _others(self) -> range:
        return range(1, self.peers.size if self.peers else 1)

    def _publish(self, manifest: Manifest, own: dict[str, Any]) -> None:
        try:
            deadline = time.monotonic() + self._timeout
            reports = [own, *(self._receive(rank, self._key(rank), deadline) for rank in self._others)]
            self.failure = self.failure or next(filter(None, (report.get("failure") for report in reports)), None)
            if self.failure is None:
                manifest.files = [FileRecord(*report["file"]) for report in reports]
                if self.confirm is not None:
                    self.confirm()
                self.publication.publish(manifest)
        except Exception as error:
            self.failure = self.failure or self._describe(error)
        if self.failure is not None:
            self.publication.abandon()
        elif self.keep_last is not None:
            self.publication.prune(manifest, self.runs, self.keep_last, self.spared)

    def _send(self, key: str, report: dict[str, Any]) -> None:
        assert self.peers is not None
        try:
            self.peers.store.set(key, json.dumps(report))
            self.peers.store.check([key])  # `set` does not wait for the store to have it
        except RuntimeError as error:
            self.failure = self.failure or f"Rank {self.rank} cannot reach the job's store ({error})."

    def _receive(self, rank: int, key: str, deadline: float) -> dict[str, Any]:
        assert self.peers is not None
        store, nap = self.peers.store, _LONGEST_NAP / 64
        while True:
            ended = self.peers.has_ended(rank)  # asked first, since a rank may report and then exit
            if store.check([key]):
                report = json.loads(store.get(key))
                store.delete_key(key)
                return report
            if ended:
                raise CheckpointError(f"Rank {rank} exited or was killed before it had written its file.")
            if time.monotonic() > deadline:
                waited = f"Rank {self.rank} waited {self._timeout:g} s"
                raise CheckpointError(f"{waited} for rank {rank} to write its file. {_SLOW}")
            time.sleep(nap := min(2 * nap, _LONGEST_NAP))

    def _key(self, rank: int) -> str:
        return f"save/{self.publication.save_id}/{rank}"

    def _describe(self, error: Exception) -> str:
        text = str(error) if isinstance(error, ShardwiseError) else f"{type(error).__name__}: {error}"
        return text if self.peers is None else f"On rank {self.rank}: {text}"

    def _run_and_log(self) -> None:
        self.run()
        if self.failure is not None:  # the next engine call may be long in coming
            logger.error("%s", self.message(self.failure))

    def _at_exit(self) -> None:
        self.join()
        if self.failure is not None:
            with suppress(OSError, ValueError):
                print(f"CheckpointError: {self.message(self.failure)}", file=sys.stderr, flush=True)
                sys.stdout.flush()
            os._exit(1)  # by now no exception can change the exit status


def _finish_before_pools_close(save: Save) -> None:
    """A store's client needs threads, and at exit Python refuses new work for them before it runs any public hook."""
    import concurrent.futures.thread  # noqa: F401  (its own hook must be the earlier, since the last runs first)

    def finish(reference: "weakref.ref[Save]") -> None:
        if (alive := reference()) is not None:
            alive.join()

    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(finish, weakref.ref(save))  # type: ignore[attr-defined]


_SLOW = "If the disk is only slow, raise SHARDWISE_TIMEOUT (in seconds)."
