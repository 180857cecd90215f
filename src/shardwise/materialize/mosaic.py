"""A tensor that is pieced together from boxes of stored tensors, without reading them.

Given these in place of tensors, a conversion that only stacks, joins and splits shows where every box comes from.
So a rank that holds two of a layer's 64 stacked experts reads those two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwise.layout import Box, Shape
from shardwise.storage import Tensors


@dataclass(frozen=True, slots=True)
class _Tile:
    key: str
    stored: Box  # in the stored tensor, with a dimension of length one for each that stacking added
    placed: Box  # in the mosaic
    added: tuple[bool, ...]  # for each dimension, whether stacking added it


@dataclass(frozen=True, slots=True)
class Mosaic:
    shape: Shape
    tiles: tuple[_Tile, ...]

    @classmethod
    def stored(cls, key: str, shape: Shape) -> Mosaic:
        return cls(shape, (_Tile(key, Box.whole(shape), Box.whole(shape), (False,) * len(shape)),))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operation = {torch.cat: _cat, torch.stack: _stack, torch.chunk: _chunk, torch.split: _split}.get(func)
        return NotImplemented if operation is None else operation(*args, **(kwargs or {}))  # type: ignore[operator]

    def contiguous(self) -> Mosaic:
        return self

    def read_into(self, files: Tensors, box: Box, out: torch.Tensor) -> None:
        for tile in self._cropped(box).tiles:
            kept = [dim for dim, added in enumerate(tile.added) if not added]
            stored = Box(tuple(tile.stored.start[dim] for dim in kept), tuple(tile.stored.stop[dim] for dim in kept))
            part = out[tile.placed.slices][tuple(0 if added else slice(None) for added in tile.added)]
            files.read_into(tile.key, stored, part)

    def _cropped(self, box: Box) -> Mosaic:
        tiles = (
            replace(
                tile, stored=common.carried(tile.placed, tile.stored), placed=common.carried(box, Box.whole(box.shape))
            )
            for tile in self.tiles
            if (common := tile.placed.meet(box)) is not None
        )
        return Mosaic(box.shape, tuple(tiles))


def _inserted(values: tuple[Any, ...], dim: int, value: Any) -> tuple[Any, ...]:
    return (*values[:dim], value, *values[dim:])


def _cat(parts: Sequence[Mosaic], dim: int = 0) -> Mosaic:
    dim %= len(parts[0].shape)
    tiles, end = [], 0
    for part in parts:
        whole = Box.whole(part.shape)
        place = whole.along(dim, end, end + part.shape[dim])
        tiles += [replace(tile, placed=tile.placed.carried(whole, place)) for tile in part.tiles]
        end = place.stop[dim]
    return Mosaic(place.stop, tuple(tiles))


def _stack(parts: Sequence[Mosaic], dim: int = 0) -> Mosaic:
    dim %= len(parts[0].shape) + 1

    def widened(box: Box) -> Box:
        return Box(_inserted(box.start, dim, 0), _inserted(box.stop, dim, 1))

    def layer(part: Mosaic) -> Mosaic:
        tiles = (_Tile(t.key, widened(t.stored), widened(t.placed), _inserted(t.added, dim, True)) for t in part.tiles)
        return Mosaic(_inserted(part.shape, dim, 1), tuple(tiles))

    return _cat([layer(part) for part in parts], dim)


def _split(whole: Mosaic, sizes: int | Sequence[int], dim: int = 0) -> list[Mosaic]:
    dim %= len(whole.shape)
    length = whole.shape[dim]
    starts = list(range(0, length, sizes)) if isinstance(sizes, int) else [sum(sizes[:n]) for n in range(len(sizes))]
    spans = zip(starts, [*starts[1:], length], strict=True)
    return [whole._cropped(Box.whole(whole.shape).along(dim, start, stop)) for start, stop in spans]


def _chunk(whole: Mosaic, chunks: int, dim: int = 0) -> list[Mosaic]:
    return _split(whole, math.ceil(whole.shape[dim] / chunks), dim)
