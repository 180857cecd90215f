"""Reading an object in few requests, since each costs as much as megabytes do."""

from concurrent.futures import ThreadPoolExecutor

from shardwise.storage.remote.path import RemotePath

_REQUEST_BYTES = 8 << 20
_REQUESTS_AT_ONCE = 8
BATCH_BYTES = _REQUEST_BYTES * _REQUESTS_AT_ONCE


class RangeReader:
    """Reads ahead only while reads follow one another, and by half as much as they have taken so far.

    So a rank that wants a part of each tensor fetches little of the other ranks' parts.
    """

    def __init__(self, path: RemotePath) -> None:
        self._path, self.size = path, int(path.lstat()["size"])
        self._run = range(0)  # the bytes that the last reads took in a row
        self._ahead = memoryview(b"")  # those that follow them

    def close(self) -> None:
        self._ahead = memoryview(b"")

    def read_into(self, offset: int, memory: memoryview) -> None:
        """The range must lie inside the object."""
        skip = offset - self._run.stop
        follows = 0 <= skip <= len(self._ahead)
        at_hand = self._ahead[skip:] if follows else memoryview(b"")
        before = len(self._run) if skip == 0 else 0
        count = min(len(at_hand), len(memory))
        memory[:count], ahead = at_hand[:count], at_hand[count:]
        if count < len(memory):
            ahead = self._fetch(offset + count, memory[count:], min(before // 2, _REQUEST_BYTES))
        self._run, self._ahead = range(offset - before, offset + len(memory)), ahead

    def _fetch(self, offset: int, memory: memoryview, more: int) -> memoryview:
        """Fills `memory`, and returns up to `more` bytes that follow."""

        def fetch(start: int) -> memoryview:
            part = memory[start : start + _REQUEST_BYTES]
            stop = offset + start + len(part) + (more if start + len(part) == len(memory) else 0)
            content = memoryview(self._path.read_range(offset + start, min(stop, self.size)))
            part[:] = content[: len(part)]
            return memoryview(bytes(content[len(part) :]))

        if len(memory) <= _REQUEST_BYTES:
            return fetch(0)
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(fetch, range(0, len(memory), _REQUEST_BYTES)))[-1]
