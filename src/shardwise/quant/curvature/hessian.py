"""The Hessian of the global batch's loss, as the estimators use it: a block's operator, and probes of all blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from shardwise.kernels import wide_dtype
from shardwise.quant.curvature.graph import GradientGraph, walk
from shardwise.quant.curvature.modes import without_hooks
from shardwise.quant.curvature.weights import Holder, LogicalParam

# fp16 has room for neither extreme: a direction's elements are about a weight's size, and the loss is scaled up.
_ELEMENT = 2.0**-7
_FP16_SCALES = (2.0**15, 2.0**11, 2.0**7, 2.0**3, 2.0**-1)


def uses_fp16(holder: Holder, losses: Sequence[Tensor]) -> bool:
    """Collective. Whether any rank's graph does."""
    nodes: Iterable[Any] = walk([loss.grad_fn for loss in losses], set())
    in_fp16 = any(each.dtype == torch.float16 for node in nodes for each in node._input_metadata)
    return bool(holder.reduce(torch.tensor(float(in_fp16), device="cpu")))


class Hessian:
    """Of the sum of `factor * loss`, averaged over the data ranks. A context manager, and all of it is collective."""

    def __init__(
        self,
        holder: Holder,
        losses: Sequence[tuple[Tensor, float]],
        blocks: Iterable[Sequence[LogicalParam]],
        seed: int = 0,
    ) -> None:
        self.holder, self._losses, self._seed = holder, losses, seed
        self._weights = list(dict.fromkeys(weight for block in blocks for weight in block))
        self._scales: Sequence[float] = (1.0,)
        self._level = 0  # of the scale that last gave a finite result
        self._graph: tuple[float, GradientGraph] | None = None
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        if uses_fp16(self.holder, [loss for loss, _ in self._losses]):
            self._scales = _FP16_SCALES
        self._undo.enter_context(without_hooks([weight.param for weight in self._weights]))
        self._undo.callback(self._drop_graph)
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()

    def block(self, weights: Sequence[LogicalParam]) -> Operator:
        return Operator(self.holder, weights, self._seed, self._product)

    def probe(self, weights: Collection[LogicalParam], index: int) -> dict[LogicalParam, float]:
        """For random signs z over these weights, each one's part of z'Hz. Its expectation is that weight's trace."""

        def direction(weight: LogicalParam, dtype: torch.dtype) -> Tensor:
            return signs(weight, self._seed, index, _ELEMENT, dtype)

        def attempt(graph: GradientGraph) -> Tensor:
            sums = {weight: torch.zeros((), dtype=torch.float64, device=weight.param.device) for weight in weights}

            def take(weight: LogicalParam, term: Tensor) -> None:
                sums[weight] += weight.dot(direction(weight, wide_dtype(term.dtype)), term.to_dense())

            graph.multiply(weights, lambda weight: direction(weight, weight.param.dtype), take)
            return self.holder.reduce(torch.stack([each.cpu() for each in sums.values()]))

        values = self._unscaled(attempt, lambda result: bool(result.isfinite().all())).tolist()
        return {weight: value / _ELEMENT**2 for weight, value in zip(weights, values, strict=True)}

    def _product(self, operator: Operator, vector: Tensor) -> Tensor:
        stretch = 2.0 ** round(math.log2(_ELEMENT * math.sqrt(operator.size)))  # `vector` has length 1
        parts = operator.parts(vector)

        def attempt(graph: GradientGraph) -> Tensor:
            result = torch.zeros_like(vector)
            sums = operator.parts(result)

            def take(weight: LogicalParam, term: Tensor) -> None:
                sums[weight] += term.to_dense().to(result.device)

            graph.multiply(parts, lambda w: (parts[w] * stretch).to(w.param.device, w.param.dtype), take)
            self.holder.average(result, sums)
            return result

        return self._unscaled(attempt, lambda result: math.isfinite(operator.dot(result, vector))).div_(stretch)

    def _unscaled(self, attempt: Callable[[GradientGraph], Tensor], is_finite: Callable[[Tensor], bool]) -> Tensor:
        """After an overflow it tries smaller scales. If none helps the scale was not the cause, and it stays."""
        for level in range(self._level, len(self._scales)):
            result = attempt(self._graph_at(self._scales[level])).div_(self._scales[level])
            if len(self._scales) == 1 or is_finite(result):
                self._level = level
                break
        return result

    def _graph_at(self, scale: float) -> GradientGraph:
        if self._graph is None or self._graph[0] != scale:
            self._drop_graph()
            with torch.enable_grad(), self.holder.saving():
                self._graph = scale, GradientGraph(self._weights)
                for loss, factor in self._losses:
                    self._graph[1].add(loss, factor * scale)
        return self._graph[1]

    def _drop_graph(self) -> None:
        if self._graph is not None:
            self._graph[1].close()
            self._graph = None


class Operator:
    """A diagonal block of the Hessian. Its vectors are flat: this rank's tensor-parallel cuts, back to back."""

    def __init__(
        self,
        holder: Holder,
        weights: Collection[LogicalParam],
        seed: int,
        product: Callable[[Operator, Tensor], Tensor],
    ) -> None:
        self._holder, self._weights, self._seed, self._product = holder, weights, seed, product
        self.size = sum(math.prod(weight.logical_shape) for weight in weights)

    def __call__(self, vector: Tensor) -> Tensor:
        return self._product(self, vector)

    def start(self) -> Tensor:
        params = [weight.param for weight in self._weights]
        dtype = functools.reduce(torch.promote_types, (param.dtype for param in params), torch.float32)
        parts = [start_vector(weight, self._seed).reshape(-1) for weight in self._weights]
        return torch.cat(parts).to(params[0].device, dtype)

    def parts(self, vector: Tensor) -> dict[LogicalParam, Tensor]:
        flat = vector.split([weight.param.numel() for weight in self._weights])
        return {weight: part.view(weight.param.shape) for weight, part in zip(self._weights, flat, strict=True)}

    def dot(self, left: Tensor, right: Tensor) -> float:
        lefts, rights = self.parts(left), self.parts(right)
        shares = torch.stack([each.spread * each.dot(lefts[each], rights[each]) for each in self._weights])
        return float(self._holder.reduce(shares.sum()))


def _generator(weight: LogicalParam, seed: int, purpose: object) -> np.random.Generator:
    return np.random.default_rng(xxhash.xxh3_128_intdigest(f"{seed} {purpose} {weight.name}".encode()))


def start_vector(weight: LogicalParam, seed: int) -> Tensor:
    """Normal, since signs alone can be exactly orthogonal to an eigenvector."""
    values = _generator(weight, seed, "start").standard_normal(math.prod(weight.logical_shape), dtype=np.float32)
    return weight.local_of(torch.from_numpy(values).view(weight.logical_shape))


def signs(weight: LogicalParam, seed: int, probe: int, size: float, dtype: torch.dtype) -> Tensor:
    """`size` or `-size` in each element. Cheap enough to make again each time, so no probe is ever held whole."""
    count, device = math.prod(weight.logical_shape), weight.param.device
    words = _generator(weight, seed, probe).bit_generator.random_raw(-(-count // 64))
    codes = torch.from_numpy(words.view(np.uint8)).to(device).int()
    values = (_signs_of_bytes(device) * size).to(dtype).index_select(0, codes)
    return weight.local_of(values.view(-1)[:count].view(weight.logical_shape))


@functools.cache
def _signs_of_bytes(device: torch.device) -> Tensor:
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    return bits.double() * 2 - 1
