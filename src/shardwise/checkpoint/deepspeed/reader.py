"""An opened DeepSpeed checkpoint: where each logical tensor lies among its files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shardwise.checkpoint.contents import Checkpoint, DamageError, Key, RunState, StoredSpec
from shardwise.checkpoint.deepspeed.flat import Values
from shardwise.checkpoint.native.rankfile import DAMAGE_ERRNOS
from shardwise.errors import CheckpointError, ModelError
from shardwise.layout import Box, Shape
from shardwise.storage.torchfile import TorchFile


class DeepSpeedCheckpoint(Checkpoint):
    """Starts empty. The modules for the kinds of folder fill it."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path, self.format, self.tensors, self.run = path, "DeepSpeed", {}, RunState()
        self._values: dict[Key, Values] = {}
        self._files: dict[Path, TorchFile] = {}

    def file(self, path: Path) -> TorchFile:
        if path not in self._files:
            self._files[path] = TorchFile(path)
        return self._files[path]

    def add(self, key: Key, shape: Shape, values: Values, flat: bool = False, vocabulary: bool = False) -> None:
        self.tensors[key], self._values[key] = StoredSpec(tuple(shape), values.dtype, flat, vocabulary), values

    def take(self, key: Key) -> tuple[Shape, Values]:
        return self.tensors.pop(key).shape, self._values.pop(key)

    def read_box(self, key: Key, shape: Shape, box: Box, out: torch.Tensor) -> None:
        with as_checkpoint_errors():
            self._values[key].read_box(shape, box, out)

    def verify(self, progress: Callable[[int, int], None] | None = None) -> None:
        done, total = 0, sum(file.size for file in self._files.values())
        with as_checkpoint_errors():
            for file in self._files.values():
                file.verify()
                done += file.size
                if progress is not None:
                    progress(done, total)

    def check_share(self, rank: int, ranks: int) -> None:
        """A checksum spans a whole buffer, of which a rank may need little. So the ranks divide the buffers."""
        with as_checkpoint_errors():
            for index, file in enumerate(self._files.values()):
                file.verify((rank + index) % ranks, ranks)

    def close(self) -> None:
        """No file is kept open."""


@contextmanager
def as_checkpoint_errors() -> Iterator[None]:
    """A sound file that cannot be read here and now, as for its permissions, must not send a run to an older save."""
    try:
        yield
    except ModelError as error:
        cause = error.__cause__
        if isinstance(cause, MemoryError):
            raise CheckpointError("There is not enough memory to read DeepSpeed's checkpoint. Free some.") from error
        damaged = cause.errno in DAMAGE_ERRNOS if isinstance(cause, OSError) else " is damaged: " in str(error)
        raise (DamageError if damaged else CheckpointError)(str(error)) from error


@contextmanager
def interpreting(path: Path) -> Iterator[None]:
    """A sound pickle can still hold anything. Where it is not what DeepSpeed writes, name the file."""
    try:
        with as_checkpoint_errors():
            yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        raise DamageError(
            f"{path} is not as DeepSpeed writes it ({cause}). Restore it, or save it again with a current DeepSpeed."
        ) from error
