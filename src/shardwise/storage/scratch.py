"""A file for state that does not fit in memory.

It has no name, so no other job can meet it and the system frees it with the process, however that ends. It is read and
written by system calls, not mapped, so a failing disk gives an error and not a signal. It bypasses the page cache.
"""

import errno
import fcntl
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from shardwise.errors import ConfigError, ShardwiseError

BLOCK = 4096  # offsets, lengths and addresses of memory are multiples of this
_LONGEST_CALL = 64 << 20  # also the most that a call leaves in the page cache, where that cannot be bypassed
_MOST_PARTS = 1024  # IOV_MAX
_DIRECT = getattr(os, "O_DIRECT", 0)

Part = tuple[int, memoryview]  # an offset in the file, and the memory to move


def whole_blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class ScratchFile:
    """Several threads may read and write at once. What was never written reads as zeros."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self.size = Path(os.path.expanduser(folder)), 0
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                self._descriptor = os.dup(file.fileno())
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot make a file in {str(self.folder)!r}: {_cause(error)}. Set nvme_path to a folder that you may "
                "write to, on a fast local disk."
            ) from error
        self.close = weakref.finalize(self, os.close, self._descriptor)
        self.close.atexit = False  # a save in the background may still read
        self._direct = False
        with suppress(OSError):
            self._set_direct(bool(_DIRECT))
        self._advise(0, 0, "POSIX_FADV_RANDOM")

    @property
    def in_memory(self) -> bool:
        """Whether the folder is on a tmpfs, the one kind of file system whose files have seals."""
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_GET_SEALS)
        except (OSError, AttributeError):
            return False
        return True

    def reserve(self, size: int) -> None:
        """Grows the file to `size`, and takes that room on the disk now."""
        more = size - self.size
        if more <= 0:
            return
        try:
            disk = os.fstatvfs(self._descriptor)
            if more > disk.f_bavail * disk.f_frsize:  # a failing attempt would first fill the disk for everyone
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._allocate(size)
        except OSError as error:
            raise ShardwiseError(
                f"Cannot reserve {more / 1e6:,.1f} MB for offloaded state in {self.folder}: {_cause(error)}. Free some "
                "space, or set nvme_path to a folder on a larger disk."
            ) from error
        self.size = size

    def read(self, parts: Iterable[Part]) -> None:
        """Parts that adjoin in the file go in one call, which keeps the disk's queue full."""
        for offset, memories in _runs(parts):
            self._transfer("read", os.preadv, offset, memories)

    def write(self, parts: Iterable[Part]) -> None:
        for offset, memories in _runs(parts):
            self._transfer("write", os.pwritev, offset, memories)

    def _allocate(self, size: int) -> None:
        try:
            os.posix_fallocate(self._descriptor, self.size, size - self.size)
        except (OSError, AttributeError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            os.ftruncate(self._descriptor, size)  # here a full disk shows only at the write

    def _transfer(self, verb: str, call: Callable[..., int], offset: int, memories: list[memoryview]) -> None:
        try:
            while memories:
                direct = self._direct
                try:
                    count = call(self._descriptor, memories, offset)
                except OSError as error:
                    if error.errno != errno.EINVAL or not direct:
                        raise
                    self._set_direct(False)  # the file system took the flag, but wants larger blocks
                    continue
                if count == 0:
                    raise OSError(errno.EIO, "the file has been cut short")
                if not direct:
                    if verb == "write":
                        os.fsync(self._descriptor)
                    self._advise(offset, count, "POSIX_FADV_DONTNEED")
                offset, memories = offset + count, _after(memories, count)
        except OSError as error:
            raise ShardwiseError(
                f"Cannot {verb} the offloaded state in {self.folder}: {_cause(error)}. Free some space or set "
                "nvme_path to another disk, and resume from the last checkpoint, which is unharmed."
            ) from error

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | _DIRECT if direct else flags & ~_DIRECT)
        self._direct = direct

    def _advise(self, offset: int, length: int, advice: str) -> None:
        with suppress(OSError, AttributeError):
            os.posix_fadvise(self._descriptor, offset, length, getattr(os, advice))


def _runs(parts: Iterable[Part]) -> Iterator[tuple[int, list[memoryview]]]:
    """For each call, where it starts and the memory that it takes."""
    start = end = 0
    run: list[memoryview] = []
    for offset, memory in sorted(parts, key=lambda part: part[0]):
        for at in range(0, len(memory), _LONGEST_CALL):
            piece = memory[at : at + _LONGEST_CALL]
            if offset + at != end or len(run) == _MOST_PARTS or end - start + len(piece) > _LONGEST_CALL:
                if run:
                    yield start, run
                start, end, run = offset + at, offset + at, []
            run.append(piece)
            end += len(piece)
    if run:
        yield start, run


def _after(memories: list[memoryview], count: int) -> list[memoryview]:
    """What is left once a call has moved `count` bytes."""
    for index, memory in enumerate(memories):
        if count < len(memory):
            return [memory[count:], *memories[index + 1 :]]
        count -= len(memory)
    return []


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
