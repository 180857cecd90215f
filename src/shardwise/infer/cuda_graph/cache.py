"""The memory that graphs read and write, which never moves. It is pooled, so its graphs serve later calls too."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.infer.cuda_graph.capture import Step
from shardwise.infer.cuda_graph.shapes import StepShapes
from shardwise.infer.decoding import KVCache

SMALLEST_BUCKET = 256
_MOST_SPARE = 4


def bucket(length: int) -> int:
    return max(SMALLEST_BUCKET, 1 << (length - 1).bit_length())


@contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """Buffers and graphs outlive a call, so they must not depend on the modes of its caller."""
    on_device = torch.cuda.device(device.index if device.type == "cuda" else -1)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False), on_device:
        yield


class _ModelsCache:
    """Transformers' static cache has one length for all rows. This one writes each row at its own places.

    It has only `update`, so that a model that would ask for one length fails, and is declined.
    """

    def __init__(self, states: Tensor, places: Tensor, width: int) -> None:
        self._states, self._places, self._width = states, places[:, None, :, None], width

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        pairs = zip(self._states[layer], (keys, values), strict=True)
        return tuple(held.scatter_(2, self._places.expand_as(new), new)[:, :, : self._width] for held, new in pairs)


class Buffers:
    """For `slots` sequences of up to `room` tokens. What lies past a sequence's end is zero: a mask hides no NaN."""

    def __init__(self, model: Any, shapes: StepShapes, slots: int, room: int) -> None:
        self._model, self._shapes, self.slots, self.room = model, shapes, slots, room
        # Every slot takes part in every replay. An idle one writes to the place after its last.
        shape = shapes.layers, 2, slots, shapes.kv_heads, room + 1, shapes.head_size
        self.states = torch.zeros(shape, dtype=shapes.dtype, device=shapes.device)
        self._inputs = torch.zeros(3, slots, 1, dtype=torch.int64, device=shapes.device)
        self.graphs: dict[int, Step] = {}  # by how many places they attend to

    def clear(self, slot: int, start: int) -> None:
        with plain_mode(self.states.device):
            self.states[:, :, slot, :, start:] = 0

    def load(self, tokens: dict[int, tuple[int, int]]) -> None:
        """Sets the inputs of `decode`: a token and its position for each slot that is not idle."""
        rows = [(*tokens[at], tokens[at][1]) if at in tokens else (0, 0, self.room) for at in range(self.slots)]
        self._inputs.copy_(torch.tensor(list(zip(*rows, strict=True)), device="cpu")[..., None])

    def decode(self, width: int) -> Tensor:
        """[slots, vocabulary]. This is what is captured."""
        tokens, positions, places = self._inputs
        return self._forward(self.states, tokens, positions, places, width, 1)[:, 0]

    def extend(self, slot: int, start: int, tokens: list[int], wanted: int) -> Tensor:
        """The logits of the last `wanted` of one slot's new tokens."""
        device, end = self.states.device, start + len(tokens)
        ids, positions = torch.tensor([tokens], device=device), torch.arange(start, end, device=device)[None]
        return self._forward(self.states[:, :, slot : slot + 1], ids, positions, positions, end, wanted)[0]

    def _forward(self, states: Tensor, ids: Tensor, positions: Tensor, places: Tensor, width: int, last: int) -> Tensor:
        ages = positions[:, None, :, None] - torch.arange(width, device=ids.device)
        hidden = ages < 0 if self._shapes.window is None else (ages < 0) | (ages >= self._shapes.window)
        mask = states.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(states.dtype).min)
        cache = _ModelsCache(states, places, width)
        options = {"use_cache": True, "return_dict": True, "logits_to_keep": last}
        output = self._model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, **options)
        return output.logits[:, -last:]


class BufferPool:
    """Keeps the buffers that were given back last."""

    def __init__(self, model: Any, shapes: StepShapes) -> None:
        self._model, self._shapes = model, shapes
        self.spare: deque[Buffers] = deque(maxlen=_MOST_SPARE)  # no lock: a finalizer appends, at any moment

    def acquire(self, slots: int, capacity: int) -> Buffers:
        with plain_mode(self._shapes.device):
            if (buffers := self._take(slots, bucket(capacity))) is not None:
                buffers.states.zero_()
                return buffers
            try:
                return Buffers(self._model, self._shapes, slots, bucket(capacity))
            except torch.OutOfMemoryError:
                if not self.spare:
                    raise UsageError(
                        f"The GPU has no room to cache {slots} sequence(s) of {bucket(capacity)} tokens. Ask for "
                        "fewer tokens or sequences, or leave out enable_cuda_graph."
                    ) from None
        self.spare.clear()
        return self.acquire(slots, capacity)

    def _take(self, slots: int, room: int) -> Buffers | None:
        for buffers in sorted(self.spare.copy(), key=lambda each: each.room):
            if buffers.slots == slots and buffers.room >= room:
                try:
                    self.spare.remove(buffers)
                except (ValueError, IndexError):  # another thread was faster
                    continue
                return buffers
        return None


class GraphCache(KVCache):
    def __init__(self, pool: BufferPool, slots: int, capacity: int) -> None:
        super().__init__(slots, capacity)
        self.pool = pool
        self._hold(pool.acquire(slots, capacity))

    def truncate(self, slot: int, length: int = 0) -> None:
        with self.lock:
            super().truncate(slot, length)
            self.buffers.clear(slot, length)

    def _reserve(self, capacity: int) -> None:
        if capacity > self.buffers.room:
            larger, used = self.pool.acquire(len(self.lengths), capacity), max(self.lengths)
            with plain_mode(larger.states.device):
                larger.states[..., :used, :] = self.buffers.states[..., :used, :]
            self._release.detach()  # the larger buffers can do all that these could
            self._hold(larger)

    def _hold(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self._release: Any = weakref.finalize(self, self.pool.spare.append, buffers)
