"""Steps of one token for each sequence are replayed from a graph. Longer ones run eagerly, over the same cache."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.infer.cuda_graph.cache import BufferPool, Buffers, GraphCache, bucket, plain_mode
from shardwise.infer.cuda_graph.capture import capture
from shardwise.infer.cuda_graph.shapes import StepShapes, read_shapes
from shardwise.infer.decoding import FOREIGN_CACHE, Declined, Decoder
from shardwise.infer.group import ServingGroup
from shardwise.kernels.decoder.program import TokenRun
from shardwise.policy import Policy

CHUNK = 1024  # tokens of a prompt at a time, which bounds the size of their mask
_IN_FP32, _IN_16_BITS = 2e-3, 0.15  # how far logits may be from a plain call's, as a share of their spread


class GraphedDecoder(Decoder):
    """No graph is used before a replay of it has matched the eager step. After a `fault`, all steps are eager."""

    path = "graph"

    def __init__(self, model: nn.Module, shapes: StepShapes) -> None:
        self.vocabulary, self.context = shapes.vocabulary, shapes.context
        self._shapes, self._pool = shapes, BufferPool(model, shapes)
        # A graph must not read freed memory if the model lets go of a weight or an adapter during a generation.
        self._held: list[Any] = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
        self._held += [vars(module).get("updates") for module in model.modules()]

    @classmethod
    def build(
        cls, model: nn.Module, policy: Policy | None = None, group: ServingGroup | None = None
    ) -> GraphedDecoder | str:
        if group is not None and group.size > 1:
            return "CUDA graphs do not cover tensor parallelism"
        try:
            decoder = cls(model, read_shapes(model, policy))
            decoder._compare_with(model)
        except Exception as error:
            return _reason(error)
        return decoder

    def new_cache(self, slots: int, capacity: int) -> GraphCache:
        return GraphCache(self._pool, slots, capacity)

    def step(self, cache: GraphCache, slots: Sequence[int], tokens: Sequence[Any], all_logits: bool = False) -> Tensor:
        if not isinstance(cache, GraphCache) or cache.pool is not self._pool:
            raise UsageError(FOREIGN_CACHE)
        with cache.lock, plain_mode(self._shapes.device):
            runs = self._checked_runs(cache, slots, tokens, all_logits)
            try:
                logits = self._run(cache.buffers, runs).to("cpu", torch.float32)
            except BaseException:
                for run in runs:
                    cache.buffers.clear(run.slot, run.start)
                raise
            ends = {run.slot: run.start + len(run.tokens) for run in runs}
            cache.lengths = tuple(ends.get(slot, length) for slot, length in enumerate(cache.lengths))
            return logits

    def _run(self, buffers: Buffers, runs: list[TokenRun]) -> Tensor:
        if not runs:
            return torch.empty(0, self.vocabulary)
        if all(len(run.tokens) == 1 for run in runs):
            return self._decode(buffers, runs)[[run.slot for run in runs]]
        rows = []
        for slot, start, tokens, wanted in runs:
            for done in range(0, len(tokens), CHUNK):
                chunk = list(tokens[done : done + CHUNK])
                logits = buffers.extend(slot, start + done, chunk, min(wanted, len(chunk)))
                if wanted > 1 or done + CHUNK >= len(tokens):
                    rows.append(logits)
        return torch.cat(rows)

    def _decode(self, buffers: Buffers, runs: list[TokenRun]) -> Tensor:
        width = bucket(max(run.start for run in runs) + 1)
        inputs = {run.slot: (run.tokens[0], run.start) for run in runs}
        if self.fault is None and width not in buffers.graphs:
            try:
                return self._capture(buffers, width, inputs)
            except Exception as error:
                self.fault = _reason(error)
                logging.getLogger("shardwise").warning("Decoding goes on without CUDA graphs: %s.", self.fault)
        buffers.load(inputs)
        return buffers.graphs[width]() if self.fault is None else buffers.decode(width)

    def _capture(self, buffers: Buffers, width: int, inputs: dict[int, tuple[int, int]]) -> Tensor:
        """Captures with all slots idle and checks on the real inputs, so a value that was baked in shows."""
        buffers.load({})
        replay = capture(partial(buffers.decode, width), self._shapes.device)
        buffers.load(inputs)
        replayed = replay()[list(inputs)].double()
        logits = buffers.decode(width)
        expected = logits[list(inputs)].double()
        # Both run the same kernels. Only a library's choice of algorithm, which may go by the stream, can differ.
        limit = max(1e-4, 4 * torch.finfo(self._shapes.dtype).eps) * expected.std(-1, correction=0, keepdim=True)
        if not ((replayed - expected).abs() <= limit).all():
            raise Declined("a replay of its CUDA graph differs from the eager step")
        buffers.graphs[width] = replay
        return logits

    def _compare_with(self, model: nn.Module) -> None:
        """Unequal prompts and then replays, against the model's plain call."""
        texts = [[(977 * place + 131 * row + 5) % self.vocabulary for place in range(7 - row)] for row in (0, 1)]
        cache, shapes = self.new_cache(2, 7), self._shapes
        self.step(cache, [0, 1], [text[:-3] for text in texts])
        steps = [self.step(cache, [0, 1], [[text[place]] for text in texts]) for place in (-3, -2, -1)]
        if self.fault is not None:
            raise Declined(self.fault)
        for text, ours in zip(texts, torch.stack(steps, 1), strict=True):
            with plain_mode(shapes.device):
                expected = model(input_ids=torch.tensor([text], device=shapes.device), return_dict=True).logits
            expected, precision = expected[0, -3:].to("cpu", torch.float32), torch.finfo(shapes.dtype)
            allowed = expected.std(-1) * (_IN_FP32 if precision.bits >= 32 else _IN_16_BITS)
            if not ((ours - expected).std(-1) <= allowed + precision.eps * expected.abs().mean(-1)).all():
                raise Declined("it computes something that its policy does not describe")


def _reason(error: Exception) -> str:
    if isinstance(error, Declined):
        return str(error)
    return f"its step cannot be captured ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
