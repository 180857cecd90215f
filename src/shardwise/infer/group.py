"""The ranks that serve one copy of a model. They tell each other of failures, and never wait for other groups."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardwise.comm import Group, Mesh
from shardwise.comm.lockstep import Lockstep
from shardwise.errors import RankError
from shardwise.layout import TENSOR

_FAILED = (1 << 40) - 1
_TRANSPORT_LOCK = threading.RLock()  # all split models of a process talk through the same channel


class ServingGroup(Group):
    def __init__(self, mesh: Mesh) -> None:
        super().__init__(mesh.transport(TENSOR), mesh.partners)
        self._lock = _TRANSPORT_LOCK if self.size > 1 else threading.RLock()
        self._among_partners = Lockstep(mesh.partners.host, None)
        self._failure: str | None = None

    def same(self, digest: int) -> bool:
        """Every collective starts here, so this is where a rank learns that it would wait for one that has failed."""
        if super().same(digest):
            return True
        for rank, failure in enumerate(self.share(self._failure)):
            if failure is not None:
                raise RankError(f"On tensor rank {rank}, {failure}")
        return False

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value. The ranks must have agreed first, as in `same`."""
        return self._among_partners.share(value)

    def barrier(self, label: str) -> None:
        if not self.same(zlib.crc32(label.encode(errors="replace"))):
            raise RankError(
                f"The ranks of a tensor-parallel group made different calls: this one is at {label}, and another is "
                "not. Make the same calls, with the same arguments, on all ranks of a group."
            )

    @contextmanager
    def together(self, label: str) -> Iterator[None]:
        """One thread at a time. If a rank raises, the others raise a `RankError` with the cause, and all can go on."""
        with self._lock:
            if self.size == 1:
                yield
                return
            self.barrier(label)
            try:
                yield
            except Exception as error:
                if not isinstance(error, RankError) and not getattr(error, "raised_on_all_ranks", False):
                    self._announce(f"{label} failed with {type(error).__name__}: {error}")
                    error.raised_on_all_ranks = True  # type: ignore[attr-defined]
                raise
            self.barrier(f"the end of {label}")

    def _announce(self, failure: str) -> None:
        self._failure = failure
        try:
            with suppress(RankError):
                self.same(_FAILED)
        finally:
            self._failure = None


@contextmanager
def ending_on_error(streamer: Any) -> Iterator[None]:
    """If these are nested, only the innermost ends the stream."""
    try:
        yield
    except Exception as error:
        if streamer is not None and not getattr(error, "has_ended_stream", False):
            error.has_ended_stream = True  # type: ignore[attr-defined]
            with suppress(Exception):  # the streamer may be what failed
                streamer.end()
        raise
