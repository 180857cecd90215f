"""The memory that graphs read and write, which never moves, and the model's forward over it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise.infer.cuda_graph.capture import Step
from shardwise.infer.cuda_graph.outline import Outline

SMALLEST_BUCKET = 256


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

    def __init__(self, model: Any, outline: Outline, slots: int, room: int) -> None:
        self._model, self._outline, self.slots, self.room = model, outline, slots, room
        # Every slot takes part in every replay. An idle one writes to the place after its last.
        shape = outline.layers, 2, slots, outline.kv_heads, room + 1, outline.head_size
        self.states = torch.zeros(shape, dtype=outline.dtype, device=outline.device)
        self._inputs = torch.zeros(3, slots, 1, dtype=torch.int64, device=outline.device)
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
        hidden = ages < 0 if self._outline.window is None else (ages < 0) | (ages >= self._outline.window)
        mask = states.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(states.dtype).min)
        cache = _ModelsCache(states, places, width)
        options = {"use_cache": True, "return_dict": True, "logits_to_keep": last}
        output = self._model(input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, **options)
        return output.logits[:, -last:]
