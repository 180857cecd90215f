"""What a tensor-parallel rank holds of a packed matrix. No group is split, so the values are the same at any size."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.errors import ModelError
from shardwise.formats import Format, Packed, check_reach, round_into
from shardwise.kernels.matrices import FLOATS
from shardwise.kernels.rounding import quantize
from shardwise.layout import Box, Cut, Piece
from shardwise.materialize import Source
from shardwise.nn.quantized_weight import Span
from shardwise.quant.targets import Target

_BLOCK = 1 << 19  # values that are in floats at a time

Reader = Callable[[Box], Tensor]  # gives a box of the weight, as its layer stores it


@dataclass(frozen=True)
class Window:
    target: Target
    format: Format
    rows: tuple[Span, ...]  # of the whole matrix; here they lie back to back
    height: int  # with a vocabulary's padding
    columns: tuple[Span, ...]  # whole groups
    own: tuple[Span, ...] | None  # this rank's inputs among those columns, unless all are

    @classmethod
    def of(cls, target: Target, format: Format, cut: Cut | None = None, ranks: int = 1, rank: int = 0) -> Window:
        outputs, inputs = target.shape
        if cut is None:
            return cls(target, format, ((0, outputs),), outputs, ((0, inputs),), None)
        spans = tuple((start, stop) for start, stop, _ in cut.spans(ranks, rank) if start < stop)
        if target.experts:  # a rank holds whole ones
            each = outputs // target.experts
            rows = tuple((start * each, stop * each) for start, stop in spans)
            return cls(target, format, rows, _length(rows), ((0, inputs),), None)
        if cut.dim == target.transposed:
            return cls(target, format, spans, cut.local_size(ranks, rank), ((0, inputs),), None)
        return cls(target, format, ((0, outputs),), outputs, *_whole_groups(spans, format.group_size, inputs))

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, _length(self.columns)

    @property
    def experts(self) -> int:
        return self.target.experts * self.height // self.target.shape[0]

    @property
    def is_one_box(self) -> bool:
        return len(self.rows) == len(self.columns) == 1 and _length(self.rows) == self.height

    def view(self, whole: Packed) -> Packed:
        """If it `is_one_box`."""
        return whole.rows(*self.rows[0]).columns(*self.columns[0])

    def copy(self, whole: Packed, out: Packed) -> None:
        for rows, columns, part in self._parts(out):
            source = whole.rows(*rows).columns(*columns)
            for tensor, values in zip(part.tensors().values(), source.tensors().values(), strict=True):
                tensor.copy_(values)

    def quantize(self, read: Reader, out: Packed) -> None:
        step, reaches = self._rows_at_once(out.device), []
        for (first, end), (left, right), part in self._parts(out):
            for start, stop, box in self._boxes(first, end, left, right, step):
                block, rows = self.target.as_matrix(read(box)), part.rows(start - first, stop - first)
                with self._naming():
                    if block.is_cpu:
                        quantize(block, self.format, rows)
                    else:  # the host waits for the device once, at the end
                        reaches.append(round_into(block.detach(), rows))
        with self._naming():
            check_reach(reaches, self.format)

    def _boxes(self, start: int, end: int, left: int, right: int, step: int) -> Iterator[tuple[int, int, Box]]:
        """Runs of at most `step` rows, each within one expert, and where they lie in the parameter."""
        target = self.target
        order, height = -1 if target.transposed else 1, target.shape[0] // max(1, target.experts)
        while start < end:
            expert, row = divmod(start, height)
            count = min(end - start, step, height - row)
            low, high = (row, left)[::order], (row + count, right)[::order]
            yield start, start + count, Box((expert, *low), (expert + 1, *high)) if target.experts else Box(low, high)
            start += count

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            raise ModelError(f"{self.target.name}: {error}") from None

    def quantize_tensor(self, whole: Tensor, out: Packed) -> None:
        self.quantize(lambda box: whole[box.slices], out)

    def quantize_from(self, source: Source, out: Packed) -> None:
        name = self.target.name
        dtype = stored if (stored := source.stored_dtype(name)) in FLOATS else torch.float32
        scratch = _scratch(
            min(self._rows_at_once(out.device), self.target.shape[0]) * max(1, self.shape[1]), dtype, out.device
        )

        def read(box: Box) -> Tensor:
            source.fill(name, [Piece(box, Box.whole(box.shape))], block := scratch[: box.numel].view(box.shape))
            return block

        self.quantize(read, out)

    def _rows_at_once(self, device: torch.device) -> int:
        return max(1, (_BLOCK if device.type == "cpu" else 16 * _BLOCK) // max(1, self.shape[1]))

    def _parts(self, out: Packed) -> Iterator[tuple[Span, Span, Packed]]:
        """Each box of the whole matrix, with its place in `out`. Clears the padding."""
        for tensor in out.rows(_length(self.rows), self.height).tensors().values():
            tensor.zero_()
        for rows, local_rows in _back_to_back(self.rows):
            for columns, local_columns in _back_to_back(self.columns):
                yield rows, columns, out.rows(*local_rows).columns(*local_columns)


def _scratch(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host it bypasses malloc, which would keep many such blocks after they are freed."""
    if device.type != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype)


def _length(spans: tuple[Span, ...]) -> int:
    return sum(stop - start for start, stop in spans)


def _back_to_back(spans: tuple[Span, ...]) -> Iterator[tuple[Span, Span]]:
    end = 0
    for start, stop in spans:
        yield (start, stop), (end, end := end + stop - start)


def _whole_groups(spans: tuple[Span, ...], size: int, inputs: int) -> tuple[tuple[Span, ...], tuple[Span, ...] | None]:
    """The runs of groups that ascending `spans` touch, and where the spans lie in them."""
    runs: list[Span] = []
    own = []
    for start, stop in spans:
        left, right = start // size * size, min(inputs, -(-stop // size) * size)
        if runs and left <= runs[-1][1]:
            left = runs.pop()[0]
        shift = _length(tuple(runs)) - left
        runs.append((left, right))
        own.append((start + shift, stop + shift))
    return tuple(runs), None if _length(tuple(runs)) == _length(spans) else tuple(own)
