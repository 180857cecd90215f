"""The files through which a launcher and its ranks talk. They lie in a private folder, so they can be pickles."""

import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_HEADER_BYTES = 8


class Mailbox:
    """Messages from one writer, in order. Unlike a pipe it never blocks, and it outlives a writer that is killed."""

    def __init__(self, scratch: Path, name: str | int) -> None:
        self._path, self._offset = scratch / f"mailbox-{name}", 0

    def send(self, message: Any) -> None:
        body = pickle.dumps(message)
        with self._path.open("ab") as file:
            file.write(len(body).to_bytes(_HEADER_BYTES) + body)

    def receive(self) -> Iterator[Any]:
        """The whole messages that have come since the last call."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
                body = file.read(size := int.from_bytes(header))
                if len(body) < size:
                    return
                self._offset = file.tell()
                yield pickle.loads(body)
