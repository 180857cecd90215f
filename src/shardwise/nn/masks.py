"""In place of transformers' dense mask for a long packed or windowed row: one that knows the documents' bounds.

`scaled_dot_product_attention` goes by those. Any other use gets the dense mask, so no model needs to know.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.nn.documents import document_attention, has_kernel
from shardwise.nn.modes import is_plain_pass
from shardwise.nn.placeholder import needs_no_values
from shardwise.torch_internals import DESCRIBING_METHODS, make_subclass, plain_subclasses, tree_map_only

LONGEST_DENSE = 256  # tokens in a row; up to here, a dense mask is small
# The parts of transformers' masks that leave each query one stretch of keys, which ends at the query itself.
_CAUSAL, _WINDOW = "causal_mask_function", "sliding_window_overlay"
_STRETCHES = {_CAUSAL, _WINDOW, "chunked_overlay", "packed_sequence_mask_function"}
_COMBINING = {"and_masks": "mask_functions", "remap_positions_for_packed_sequence": "mask_function"}


class DocumentMask(Tensor):
    bounds: Tensor
    window: int | None

    @classmethod
    def of(cls, starts: Tensor, window: int | None) -> DocumentMask:
        """`starts` is [rows, length], and true at the first token of each document."""
        rows, length = starts.shape
        mask = make_subclass(cls, starts.new_zeros(()).expand(rows, 1, length, length))
        mask.bounds = functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        mask.window = window
        return mask

    def dense(self) -> Tensor:
        with plain_subclasses():
            rows, _, length, _ = self.shape
        places = torch.arange(rows * length, device=self.bounds.device, dtype=torch.int32).view(rows, 1, length, 1)
        first = self.bounds[torch.searchsorted(self.bounds, places, right=True) - 1]
        if self.window is not None:
            first = torch.maximum(first, places - self.window + 1)
        return (places.mT <= places) & (places.mT >= first)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        if func in DESCRIBING_METHODS or needs_no_values(func):
            with plain_subclasses():
                return func(*args, **kwargs)
        args, kwargs = tree_map_only(DocumentMask, DocumentMask.dense, (args, kwargs))
        return func(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: DocumentMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **options: Any,
) -> Tensor:
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (each.to(torch.get_autocast_dtype(query.device.type)) for each in (query, key, value))
    if query.dim() == 4 and query.shape == key.shape and not dropout_p and not is_causal and has_kernel(query, value):
        return document_attention(query, key, value, attn_mask.bounds, attn_mask.window, scale)
    dense = attn_mask.dense()
    return functional.scaled_dot_product_attention(
        query, key, value, dense, dropout_p, is_causal, scale=scale, **options
    )


def document_masks() -> AbstractContextManager[None]:
    """Around a forward pass of a model that may be transformers'."""
    return making_masks(_make_mask)


@contextmanager
def making_masks(make: Callable[..., Tensor | None]) -> Iterator[None]:
    """`make` takes transformers' own function for the masks of `sdpa`, and then its arguments."""
    utilities = sys.modules.get("transformers.masking_utils")
    if utilities is None or is_plain_pass():
        yield
        return
    registry = utilities.ALL_MASK_ATTENTION_FUNCTIONS
    usual = registry["sdpa"]
    registry["sdpa"] = partial(make, usual)
    try:
        yield
    finally:
        del registry["sdpa"]
        if registry["sdpa"] is not usual:
            registry["sdpa"] = usual


def _make_mask(usual: Callable[..., Tensor | None], *args: Any, **given: Any) -> Tensor | None:
    length, function = given.get("q_length", 0), given.get("mask_function")
    offsets = [given.get(key) for key in ("q_offset", "kv_offset")]  # a static cache gives tensors
    is_whole_row = length == given.get("kv_length") and all(type(each) is int and not each for each in offsets)
    is_whole_row = is_whole_row and given.get("attention_mask") is None
    if args or function is None or not is_whole_row or length <= LONGEST_DENSE or is_plain_pass():
        return usual(*args, **given)
    parts = list(_parts_of(function))
    names = {name for name, _ in parts}
    has_no_mask = given.get("allow_is_causal_skip") and length < (given.get("local_size") or torch.inf)
    if _CAUSAL not in names or not names <= _STRETCHES or has_no_mask:
        return usual(**given)
    rows, places = (torch.arange(size, device=given["device"]) for size in (given["batch_size"], length))
    follows = function(rows[:, None], places[:1], places[None, 1:], places[None, :-1]).expand(len(rows), -1)
    window = min((cells["sliding_window"] for name, cells in parts if name == _WINDOW), default=None)
    return DocumentMask.of(functional.pad(~follows, (1, 0), value=True), window)


def _parts_of(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Each with the variables that it closes over. One that transformers did not make has no name."""
    is_theirs = inspect.isfunction(function) and function.__module__ == "transformers.masking_utils"
    name = function.__qualname__.partition(".")[0] if is_theirs else ""
    cells = inspect.getclosurevars(function).nonlocals if is_theirs else {}
    if name not in _COMBINING:
        yield name, cells
        return
    inner = cells[_COMBINING[name]]
    for part in inner if isinstance(inner, tuple) else (inner,):
        yield from _parts_of(part)
