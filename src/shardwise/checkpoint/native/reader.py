"""Reads a checkpoint of our own format. A rank's file is opened only when a read needs it."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch

from shardwise.checkpoint.contents import (
    Checkpoint,
    DamageError,
    ExportStep,
    HuggingFaceModel,
    Key,
    OptimizerGroup,
    RankState,
    RunState,
    SavedAdapter,
)
from shardwise.checkpoint.native.manifest import MANIFEST, box_name, read_manifest
from shardwise.checkpoint.native.planning import locate
from shardwise.checkpoint.native.rankfile import RankFile
from shardwise.checkpoint.native.rankobject import RankObject
from shardwise.checkpoint.native.values import decode
from shardwise.layout import Box, Shape
from shardwise.storage import TensorSpec
from shardwise.storage.location import Location
from shardwise.storage.remote import RemotePath

_OPEN_FILES = 128  # well below the usual limit of 1,024 descriptors


class NativeCheckpoint(Checkpoint):
    def __init__(self, path: Location) -> None:
        self.path, self.manifest = path, read_manifest(path)
        self.tensors = {key: entry.stored for key, entry in self.manifest.tensors.items()}
        self.saved_at, self.format = self.manifest.saved_at, f"shardwise {self.manifest.version}"
        self._files: dict[int, RankFile] = {}
        try:
            self.run = self._read_run()
        except BaseException:
            self.close()
            raise

    def read_box(self, key: Key, shape: Shape, box: Box, out: torch.Tensor) -> None:
        stored, layout = self.manifest.tensors[key]
        if shape != stored.shape:  # flat: take the box's rows whole, which lie back to back
            rows, width = (box.start[0], box.stop[0]) if shape else (0, 1), math.prod(shape[1:])
            flat = torch.empty((rows[1] - rows[0]) * width, dtype=stored.dtype, device="cpu")
            self.read_box(key, stored.shape, Box((rows[0] * width,), (rows[1] * width,)), flat)
            out.copy_(flat.view(-1, *shape[1:])[(slice(None), *box.slices[1:])].reshape(out.shape))
            return
        for rank, held, wanted in locate(layout, box):
            file, name = self._file(rank), box_name(key, held)
            file.expect(name, TensorSpec(held.shape, stored.dtype))
            target = out[wanted.carried(box, Box.whole(box.shape)).slices]
            file.read_into(name, wanted.carried(held, Box.whole(held.shape)), target)

    def verify(self, progress: Callable[[int, int], None] | None = None) -> None:
        total, done = sum(record.size for record in self.manifest.files), 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress is not None:
                progress(done, total)

        self.close()  # the headers too must come from the disk
        for rank, record in enumerate(self.manifest.files):
            file, end = self._file(rank), done + record.size
            for key, (stored, layout) in self.manifest.tensors.items():
                for held in (piece.logical for piece in layout.pieces(rank) if piece.primary):
                    file.expect(box_name(key, held), TensorSpec(held.shape, stored.dtype))
            file.verify(advance)
            advance(end - done)

    def check_share(self, rank: int, ranks: int) -> None:
        """The ranks' own states are all that a load on another mesh would leave unread."""
        for saved_rank in range(rank, len(self.manifest.files), ranks):
            self._file(saved_rank).verify(prefix="rank/")

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def rank_state(self, rank: int) -> RankState:
        holder = rank % len(self.manifest.files)
        with _decoding(self.path / self.manifest.files[holder].name):
            content = json.loads(self._attachment(holder, f"rank/{rank}").numpy().tobytes())
            return _build(RankState, decode(content, lambda name: self._attachment(holder, name)))

    def _read_run(self) -> RunState:
        with _decoding(self.path / MANIFEST):
            run = _build(RunState, decode(self.manifest.run, lambda name: self._attachment(0, name)))
            run.groups = [_build(OptimizerGroup, group) for group in run.groups]
            run.adapters = {name: _build(SavedAdapter, each) for name, each in dict(run.adapters).items()}
            if run.huggingface is not None:
                run.huggingface = _build(HuggingFaceModel, run.huggingface)
                run.huggingface.export = [_build(ExportStep, step) for step in run.huggingface.export]
        run.ranks = _RankStates(self)
        return run

    def _attachment(self, rank: int, name: str) -> torch.Tensor:
        self._file(rank).expect(name)
        return self._file(rank).read(name)

    def _file(self, rank: int) -> RankFile:
        if rank not in self._files:
            if len(self._files) == _OPEN_FILES:
                self._files.popitem()[1].close()  # reads sweep the ranks in order, so the oldest are needed first
            kind = RankObject if isinstance(self.path, RemotePath) else RankFile
            self._files[rank] = kind(self.path, self.manifest.files[rank], self.manifest.chunk_bytes)
        return self._files[rank]


class _RankStates(Sequence[RankState]):
    def __init__(self, checkpoint: NativeCheckpoint) -> None:
        self._checkpoint = checkpoint

    def __len__(self) -> int:
        return self._checkpoint.manifest.rank_states

    def __getitem__(self, index: Any) -> Any:
        ranks = range(len(self))[index]
        read = self._checkpoint.rank_state
        return [read(rank) for rank in ranks] if isinstance(ranks, range) else read(ranks)


def _build(cls: Any, content: Any) -> Any:
    """Ignores members that a later release has added."""
    return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})


@contextmanager
def _decoding(path: Location) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise DamageError.of(path, f"it holds a value that cannot be decoded ({error})") from error
