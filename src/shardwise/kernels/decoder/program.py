"""Calls the native decoder. csrc/decoder/decoder.h has the layout of the cache."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import UsageError
from shardwise.kernels import native
from shardwise.kernels.decoder.specs import NetworkSpec, misfit
from shardwise.kernels.decoder.structs import NetworkStruct, Step

CHUNK = 128  # the most tokens in one call
PAGE = 128  # positions whose keys and values lie together
_SLACK = 32  # what attention may read past the end of a page's last values

# Adds up fp32 values over the tensor ranks. Given a channel, native code does, and leaves it only to finish a slow sum.
Sums = tuple[int | None, Callable[[Tensor], None]]


class TokenRun(NamedTuple):
    """New tokens of one sequence."""

    slot: int
    start: int  # the position of the first
    tokens: array[int]  # of the type "q"
    wanted: int  # how many of the last get logits


class Workspace:
    """The activations of a call. One thread uses it at a time."""

    def __init__(self) -> None:
        self.step, self.memory = Step(), torch.empty(0, dtype=torch.float32, device="cpu")


def is_available() -> bool:
    return hasattr(native.library(), "sw_decode")


@functools.cache
def _typed(library: Any) -> Any:
    library.sw_decoder_floats.restype, library.sw_decoder_floats.argtypes = c_int64, [c_void_p, c_int64]
    library.sw_decode.restype, library.sw_decode.argtypes = None, [c_void_p]
    return library


class Program:
    def __init__(self, network: NetworkSpec) -> None:
        if reason := misfit(network):
            raise UsageError(f"The native decoder cannot run this network: {reason}. Check its policy.")
        self.network, self._library = network, _typed(native.library())
        self.token_size = len(network.blocks) * 2 * len(network.heads.keys) * network.heads.size  # in the cache
        self.page_size, self.layer_size = PAGE * self.token_size + _SLACK, PAGE * self.token_size // len(network.blocks)
        self._description = NetworkStruct(network, self.page_size)
        self._address = ctypes.addressof(self._description.struct)
        positions = network.positions
        self._context = 2**62 if positions is None else positions.outputs - network.first_position

    def run(
        self,
        workspace: Workspace,
        pages: Tensor,
        runs: Sequence[TokenRun],
        logits: Tensor,
        row: int,
        sums: Sums | None = None,
        wide_layers: int = 0,
    ) -> int:
        """Fills `logits` from `row` on, and returns 0, or the layer, counted from 1, that was too large for fp16.

        `pages` is [slots, pages, page_size]. In fp16, they are longer by `wide_layers`: so many of the first are fp32.
        """
        table, tokens = self._table(pages, runs, wide_layers)
        width, wanted = self.network.logits, sum(table[3::4])
        if row < 0 or not native.is_plain(logits, torch.float32, max(len(logits), row + wanted) * width):
            raise UsageError(f"The decoder needs contiguous fp32 logits, [{row + wanted} or more, {width}].")
        step, threads = workspace.step, torch.get_num_threads()
        if step.threads != threads or step.network != self._address:
            size = self._library.sw_decoder_floats(self._address, threads)
            workspace.memory = torch.empty(size, dtype=torch.float32, device="cpu")
            step.network, step.threads = self._address, threads
        step.runs, step.run_count, step.tokens = table.buffer_info()[0], len(runs), tokens.buffer_info()[0]
        step.logits, step.half = logits.data_ptr() + 4 * row * width, pages.dtype == torch.float16
        step.workspace, step.is_split, step.channel = workspace.memory.data_ptr(), sums is not None, sums and sums[0]
        step.wide_layers, step.stage, step.overflowed = wide_layers, 0, 0
        while True:
            self._library.sw_decode(ctypes.addressof(step))
            if sums is None or not step.unsummed:
                return step.overflowed
            sums[1](workspace.memory[: step.unsummed])

    def _table(self, pages: Tensor, runs: Sequence[TokenRun], wide_layers: int) -> tuple[array[int], array[int]]:
        (slots, count, _), size = pages.shape, self.page_size + wide_layers * self.layer_size
        dtype = torch.float16 if pages.dtype == torch.float16 else torch.float32
        if wide_layers < 0 or not native.is_plain(pages, dtype, slots * count * size):
            raise UsageError(f"The decoder needs a contiguous fp16 or fp32 cache, [slots, pages, {size}].")
        first, stride = pages.data_ptr(), count * size * pages.itemsize
        table, tokens, room = array("q"), array("q"), min(count * PAGE, self._context)
        for slot, start, own, wanted in runs:
            if not (0 <= slot < slots and 0 <= start < start + len(own) <= room and 0 <= wanted <= len(own)):
                raise UsageError(f"{len(own)} tokens from position {start} of slot {slot} are outside the cache.")
            table.extend((first + slot * stride, start, len(own), wanted))
            tokens.extend(own)
        if not 0 < len(tokens) <= CHUNK:
            raise UsageError(f"The decoder takes 1 to {CHUNK} tokens in a call, not {len(tokens)}.")
        return table, tokens
