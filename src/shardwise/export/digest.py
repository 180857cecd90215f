"""Which model a quantized file was made from, so that another model's file is not replaced by mistake."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash
from torch import nn

from shardwise.formats import row_blocks
from shardwise.layout import Box
from shardwise.materialize import Source

GGUF_KEY = "shardwise.origin"
_GGUF_START = 1024  # bytes; the key is among the first, and parsing a large vocabulary takes many seconds


def origin_of(model: nn.Module, weights: Source | None = None, advance: Callable[[int], None] | None = None) -> str:
    """A hash of all the parameters, whatever dtype holds their values. With `weights`, the model may be on meta.

    `advance` counts the values that are done.
    """
    digest = xxhash.xxh3_128()
    for name, param in model.named_parameters():
        digest.update(ascii((name, tuple(param.shape))).encode())
        boxes = [Box.whole(param.shape)]
        if param.dim() == 2:
            blocks = row_blocks(len(param), param.shape[1] // 8, torch.device("cpu"))
            boxes = [Box((start, 0), (stop, param.shape[1])) for start, stop in blocks]
        for box in boxes if param.numel() else ():
            part = param.detach()[box.slices] if weights is None else weights.read(name, box, torch.float32)
            digest.update(part.to("cpu", torch.float32).contiguous().flatten().numpy().data)
        if advance is not None:
            advance(param.numel())
    return digest.hexdigest()


def origin_of_gguf(path: Path) -> str | None:
    """None for a file that does not say, such as another program's."""
    if not path.is_file():
        return None
    with path.open("rb") as file:  # between a key and its text lie a type and a length
        found = re.search(re.escape(GGUF_KEY.encode()) + rb".{12}([0-9a-f]{32})", file.read(_GGUF_START), re.DOTALL)
    return None if found is None else found[1].decode()
