"""Runs steps of a model through the native decoder, after checking their arguments."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError, UsageError
from shardwise.formats import Format
from shardwise.infer.cpu_decoder.cache import PagedCache
from shardwise.infer.cpu_decoder.reading import Reading, read_model
from shardwise.infer.decoding import FOREIGN_CACHE, Declined, Decoder
from shardwise.infer.group import ServingGroup
from shardwise.kernels.decoder.program import CHUNK, Program, TokenRun
from shardwise.policy import Policy

_PLACES = (0.011, 0.23, 0.007, 0.41, 0.09, 0.019)  # of the tokens, as shares of the vocabulary
# How far the logits may differ, as a share of their spread. Both sides round, and many layers amplify that.
_IN_FP32, _WITH_FP16_CACHE, _WITH_COARSE_ACTIVATIONS = 2e-3, 0.02, 0.15
_COARSE_BITS = 4  # up to here, products round their activations to 8 bits


class FusedDecoder(Decoder):
    """Threads may step at once, each on its own cache. The ranks of a tensor-parallel group make the same calls."""

    path = "fused"

    def __init__(self, reading: Reading, group: ServingGroup | None) -> None:
        self.vocabulary, self.context = reading.vocabulary, reading.context
        self.cache_dtype = torch.float32 if reading.formats == {torch.float32} else torch.float16
        self._program, self._head_cut, self._group = Program(reading.network), reading.head_cut, group

    @classmethod
    def build(
        cls, model: nn.Module, policy: Policy | None = None, group: ServingGroup | None = None
    ) -> FusedDecoder | str:
        group = group if group is not None and group.size > 1 else None
        decoder: FusedDecoder | str
        try:
            reading = read_model(model, policy, group)
            decoder = cls(reading, group)
        except Declined as reason:
            decoder = str(reason)
        decoder = _agreed(decoder, group)
        return decoder if isinstance(decoder, str) else _agreed(decoder._compared_with(model, reading), group)

    def new_cache(self, slots: int, capacity: int, dtype: torch.dtype | None = None) -> PagedCache:
        if dtype not in (None, torch.float32, torch.float16):
            raise ConfigError(f"A cache is torch.float32 or torch.float16, not {dtype!r}.")
        return PagedCache(self._program, slots, capacity, dtype or self.cache_dtype)

    def step(self, cache: PagedCache, slots: Sequence[int], tokens: Sequence[Any], all_logits: bool = False) -> Tensor:
        if self._group is None:
            return self._step(cache, slots, tokens, all_logits)
        with self._group.together("a step of the fused decoder"):
            logits = self._step(cache, slots, tokens, all_logits)
            return logits if self._head_cut is None else self._group.all_gather(logits, self._head_cut, 1)

    def _step(self, cache: PagedCache, slots: Sequence[int], tokens: Sequence[Any], all_logits: bool) -> Tensor:
        if not isinstance(cache, PagedCache) or cache.program is not self._program:
            raise UsageError(FOREIGN_CACHE)
        with cache.lock:
            runs = self._checked_runs(cache, slots, tokens, all_logits)
            if self._group is not None and not self._group.same(zlib.crc32(repr((runs, cache.dtype)).encode())):
                raise UsageError(
                    "The ranks of a tensor-parallel group gave the decoder different tokens or caches. They hold one "
                    "model between them: give them the same prompts and settings."
                )
            rows = sum(run.wanted for run in runs)
            logits = torch.empty(rows, self._program.network.logits, dtype=torch.float32, device="cpu")
            while layer := self._run(cache, runs, logits):
                cache.widen(first_alone=layer == 1 and self._group is None)
            lengths = list(cache.lengths)
            for run in runs:
                lengths[run.slot] += len(run.tokens)
            cache.lengths = tuple(lengths)
            return logits

    def _run(self, cache: PagedCache, runs: list[TokenRun], logits: Tensor) -> int:
        """0, unless a key, a value or a score was too large for fp16, on any rank. On one, its layer from 1 on."""
        row, group = 0, self._group
        for chunk in _chunks(runs):
            if group is None:
                layer = self._program.run(cache.workspace, cache.pages, chunk, logits, row, None, cache.wide_layers)
            else:
                with group.native_sums() as sums:
                    layer = self._program.run(cache.workspace, cache.pages, chunk, logits, row, sums)
                layer = int(not group.same(not layer) or bool(layer))
            if layer:
                return layer
            row += sum(run.wanted for run in chunk)
        return 0

    def _compared_with(self, model: nn.Module, reading: Reading) -> FusedDecoder | str:
        try:
            tokens, expected = reference_logits(model, reading, self._group)
            cache = self.new_cache(1, len(tokens))
            compare(self.step(cache, [0], [tokens], all_logits=True), expected, reading)
        except Declined as reason:
            return str(reason)
        self.cache_dtype = cache.dtype
        return self


def _agreed(decoder: FusedDecoder | str, group: ServingGroup | None) -> FusedDecoder | str:
    """The first reason that any rank has."""
    if group is None:
        return decoder
    group.barrier("building the fused decoder")
    return next(filter(None, group.share(decoder if isinstance(decoder, str) else None)), decoder)


def _chunks(runs: list[TokenRun]) -> Iterator[list[TokenRun]]:
    """Cuts a step into native calls of at most `CHUNK` tokens."""
    chunk: list[TokenRun] = []
    room = CHUNK
    for slot, start, tokens, wanted in runs:
        done = 0
        while done < len(tokens):
            count = min(room, len(tokens) - done)
            later = len(tokens) - done - count
            chunk.append(TokenRun(slot, start + done, tokens[done : done + count], min(count, max(0, wanted - later))))
            done, room = done + count, room - count
            if not room:
                yield chunk
                chunk, room = [], CHUNK
    if chunk:
        yield chunk


def reference_logits(model: nn.Module, reading: Reading, group: ServingGroup | None) -> tuple[list[int], Tensor]:
    """A few tokens and the model's logits for them, which must be exactly its output layer's, with their divisor.

    A policy or a subclass may not tell all that a model does, so a new decoder is compared with the model itself.
    """
    tokens = [(int(place * reading.vocabulary) + index) % reading.vocabulary for index, place in enumerate(_PLACES)]
    tokens, thread = tokens[: reading.context], threading.get_ident()
    products: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Tensor) -> None:
        if threading.get_ident() == thread:
            products.append(output.clone())

    together = nullcontext() if group is None else group.together("trying the model")
    try:
        with together, reading.head.register_forward_hook(keep), torch.no_grad(), torch.autocast("cpu", enabled=False):
            output = model(torch.tensor([tokens], device="cpu"))
    except Exception as error:
        if group is not None:
            raise
        raise Declined(f"a call with token ids alone raises {type(error).__name__}: {error}") from None
    logits = output[0] if isinstance(output, tuple) and not hasattr(output, "logits") else output
    logits = getattr(logits, "logits", logits)
    if not isinstance(logits, Tensor) or len(products) != 1 or logits.shape[:-1] != (1, len(tokens)):
        raise Declined("it does not return logits for each token")
    if not logits.isfinite().all():
        raise Declined("its logits are not finite")
    if not torch.equal(logits, (products[0] / reading.logits_divisor).to(logits.dtype)):
        raise Declined("it changes its logits after the output layer")
    return tokens, logits[0]


def compare(ours: Tensor, expected: Tensor, reading: Reading) -> None:
    limit = _IN_FP32 if reading.formats == {torch.float32} else _WITH_FP16_CACHE
    if expected.dtype != torch.float32 or any(map(_is_coarse, reading.formats)):
        limit = _WITH_COARSE_ACTIVATIONS
    error = float(torch.stack([_error(*rows) for rows in zip(ours, expected, strict=True)]).quantile(0.5))
    if not error <= limit:
        raise Declined(f"it computes something that its policy does not describe (logits differ by {error:.1%})")


def _is_coarse(format: Format | torch.dtype) -> bool:
    return format.bits <= _COARSE_BITS if isinstance(format, Format) else format != torch.float32


def _error(ours: Tensor, expected: Tensor) -> Tensor:
    """Leaves out what rounding the logits themselves explains: some models add a thousand to all of them."""
    rounding = torch.finfo(expected.dtype).eps / 2 * expected.float().abs().mean()
    expected = expected.float()
    return ((ours - expected).std(correction=0) - rounding).clamp(min=0) / expected.std(correction=0).clamp(min=1e-30)
