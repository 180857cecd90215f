"""The one way in which a model's files reach their folder: written aside, put on the disk, and only then renamed.

A failure before the renames leaves the folder as it was. Whose model may be replaced is for `destination` to say.
"""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from shardwise.errors import ConfigError
from shardwise.storage.durable import sync, writing

# A reader starts from one of these, so a folder without them is no model.
ENTRIES = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json", "quantized_config.json")
_FORMER_STAGINGS = (".export-in-progress", ".quantize-in-progress")


@contextmanager
def staged(folder: Path, name: str = "shardwise") -> Iterator[Path]:
    """An empty hidden folder inside `folder`, which one writer of `name` has at a time. A failure leaves nothing."""
    staging, is_new = folder / f".{name}-in-progress", not os.path.lexists(folder)
    with writing(folder), ExitStack() as stack:
        staging.mkdir(parents=True, exist_ok=True)
        stack.callback(os.close, descriptor := os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
        is_ours = True
        with suppress(OSError):  # the file system has no such locks
            is_ours = lock_descriptor(descriptor, blocking=False)  # on the folder itself, so that no file stays
        if not (is_ours and os.path.samestat(os.fstat(descriptor), staging.stat())):
            raise ConfigError(f"Another command is writing to {folder}. Wait for it, or choose another.")
        try:
            for leftover in (Path("."), *(folder.absolute() / each for each in _FORMER_STAGINGS)):  # of a killed writer
                shutil.rmtree(leftover, ignore_errors=True, dir_fd=descriptor)  # "." is emptied, and stays
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            with suppress(OSError):
                if is_new:
                    folder.rmdir()  # if it is still empty
        sync(folder)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Gives the place to write one file, or one new folder, which then appears at `path` in one step."""
    with staged(path.parent, path.name) as staging:
        yield (draft := staging / path.name)
        for each in (*draft.rglob("*"), draft):
            sync(each)
        draft.replace(path)


def publish(staging: Path, folder: Path, stale: Collection[str] = (), commit: Callable[[], None] | None = None) -> None:
    """Moves the files of `staging` into `folder`, where the `stale` ones go and all others stay.

    Entries go first and come last, so no reader sees a mixture. `commit` is called before anything is moved, to record
    whose the files are: whatever a killed writer leaves is then still known to be that writer's.
    """
    new = sorted(files_in(staging), key=_is_entry)
    for name in new:
        sync(staging / name)
    if commit is not None:
        commit()
    withdraw(folder, (name for name in stale if name not in new or _is_entry(name)))
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)  # a process that has mapped the old weights keeps them
    for parent in {(folder / name).parent for name in new}:
        sync(parent)


def withdraw(folder: Path, names: Iterable[str]) -> None:
    for name in sorted(names, key=_is_entry, reverse=True):
        (folder / name).unlink(missing_ok=True)
    sync(folder)


def write_record(path: Path, text: str, draft: Path) -> None:
    """Replaces a small file in one step, by way of `draft`."""
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _is_entry(name: str) -> bool:
    return Path(name).name in ENTRIES or name.endswith(".index.json")
