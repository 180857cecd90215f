"""Keeps two jobs from saving into one place, where there is no lock to hold."""

from collections.abc import Callable
from contextlib import suppress

from shardwise.checkpoint.folder import new_save_id
from shardwise.errors import CheckpointError
from shardwise.storage.durable import writing
from shardwise.storage.location import Location

CLAIM = ".claim"


def claim(root: Location) -> Callable[[], None]:
    """Shows that `root` can be written, and returns a check that raises once another job has claimed it.

    The later job wins, so a machine that was lost holds nobody up, and can do no harm if it comes back.
    """
    path, token = root / CLAIM, new_save_id()
    with writing(path, CheckpointError):
        root.mkdir(parents=True, exist_ok=True)
        path.write_text(token, encoding="ascii")

    def check() -> None:
        with suppress(FileNotFoundError):
            if path.read_bytes() == token.encode():
                return
        raise CheckpointError(
            f"Another job has taken over {root}, or it was removed, so this one saves there no more. Give each job a "
            "place of its own."
        )

    check()
    return check
