"""Getting what was written onto the disk, and naming the cause where that fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwise.errors import ModelError, ShardwiseError
from shardwise.storage.location import Location


def sync(path: Location) -> None:
    """For a file, its contents; for a folder, the names in it. An object is durable once it is written."""
    if not isinstance(path, Path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Location, kind: type[ShardwiseError] = ModelError) -> Iterator[None]:
    """Turn the system's refusal into an error with the path and the cause."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise kind(f"Cannot write {path}: {cause}. Free some space or choose another folder.") from error
