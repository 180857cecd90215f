"""The graph of a loss's gradient, built once and differentiated for any number of Hessian-vector products.

Nothing of the model's size is held. Each term of a weight's derivative is taken off the graph where it appears:
autograd would keep it until the weight's other terms come, for all weights at once. Of a gradient only its place in the
graph is kept, and a direction is asked for only when the pass gets there.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from shardwise.errors import UsageError
from shardwise.quant.curvature.weights import LogicalParam
from shardwise.torch_internals import autocast_off, plain_subclasses

Supply = Callable[[LogicalParam], Tensor]  # the direction's part for a weight
Take = Callable[[LogicalParam, Tensor], None]  # is given terms, whose sum is the weight's part of the result

_SAME_WEIGHT = {"StandForBackward"} | {  # stage 3's gathered weight, views and casts
    f"{name}Backward0"
    for name in (
        *("T", "Transpose", "Permute", "View", "UnsafeView", "ReshapeAlias", "Alias"),
        *("Select", "Slice", "Squeeze", "Unsqueeze", "Expand", "ToCopy"),
    )
}
ONCE_DIFFERENTIABLE = "torch::autograd::Error"  # the node that torch puts behind such a function's gradients


def walk(roots: Iterable[Node | None], seen: set[Node]) -> Iterator[Node]:
    """The nodes behind `roots` that are not yet in `seen`."""
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def lacks_derivative(error: RuntimeError) -> bool:
    text = str(error).lower()
    return ("derivative" in text and "not implemented" in text) or "double backward" in text


@dataclass
class _Pass:
    """What the graph's hooks are to do now. They refer to nothing else, so that they close no cycle."""

    wanted: Collection[LogicalParam] = ()
    supply: Any = None
    take: Any = None


class _Inlet(torch.autograd.Function):
    """A scalar that stands for a gradient's inner product with a direction that is chosen later."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, weight: LogicalParam, current: _Pass) -> Tensor:
        ctx.weight, ctx.current = weight, current
        return gradient.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.current.supply(ctx.weight), None, None


class GradientGraph:
    def __init__(self, weights: Collection[LogicalParam]) -> None:
        with plain_subclasses():  # at stage 3: the parameter, not its gathered value
            self._ends = {weight: get_gradient_edge(weight.param) for weight in weights}
        self._weight_at = {edge.node: weight for weight, edge in self._ends.items()}
        self._current = _Pass()
        self._inlets: dict[LogicalParam, list[Tensor]] = defaultdict(list)
        self._seen: set[Node] = set()
        self._hooks: list[RemovableHandle] = []
        self._uses = Counter[LogicalParam]()

    def add(self, loss: Tensor, factor: float) -> None:
        """Adds `factor` times this loss to the function whose Hessian is meant."""
        if loss.grad_fn is None or not self._ends:
            return
        inlets = []

        def take(weight: LogicalParam, gradient: Tensor) -> None:
            if gradient.requires_grad:
                inlets.append(_Inlet.apply(gradient.to_dense(), weight, self._current))
                self._inlets[weight].append(inlets[-1])

        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        self._divert([loss.grad_fn])
        # With a seed that has a derivative, so must every gradient: that exposes functions that drop theirs.
        seed = torch.full_like(loss, factor, requires_grad=True)
        with self._passing(self._ends, None, take):
            torch.autograd.grad(loss, list(self._ends.values()), seed, create_graph=True, allow_unused=True)
        self._divert([inlet.grad_fn for inlet in inlets])

    def differentiate(self, loss: Tensor, factor: float, take: Take) -> None:
        """In place of `add`, the first derivative alone. `take` gets each weight's whole gradient, once it is whole."""
        if loss.grad_fn is None or not self._ends:
            return
        self._divert([loss.grad_fn])
        sums: dict[LogicalParam, Tensor] = {}

        def collect(weight: LogicalParam, term: Tensor) -> None:
            term = term.to_dense().to(torch.promote_types(term.dtype, torch.float32))
            sums[weight] = sums[weight] + term if weight in sums else term
            self._uses[weight] -= 1
            if not self._uses[weight]:
                take(weight, sums.pop(weight))

        with self._passing(self._ends, None, collect):
            seed = torch.full_like(loss, factor)
            torch.autograd.grad(loss, list(self._ends.values()), seed, retain_graph=True, allow_unused=True)
        for weight, gradient in sums.items():  # some use gave no term
            take(weight, gradient)

    def multiply(self, weights: Collection[LogicalParam], supply: Supply, take: Take) -> None:
        """The Hessian over `weights` times a direction. Only what lies between them and the loss is computed."""
        if inlets := [inlet for weight in weights for inlet in self._inlets.get(weight, ())]:
            with self._passing(set(weights), supply, take):
                ends = [self._ends[weight] for weight in weights]
                torch.autograd.grad(inlets, ends, retain_graph=True, allow_unused=True)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._inlets.clear()
        self._seen.clear()

    @contextmanager
    def _passing(self, wanted: Collection[LogicalParam], supply: Supply | None, take: Take) -> Iterator[None]:
        vars(self._current).update(wanted=wanted, supply=supply, take=take)
        try:
            with autocast_off():
                yield
        except RuntimeError as error:
            if lacks_derivative(error):
                raise _no_second_derivative(f"An operation ({error})") from error
            raise
        finally:
            vars(self._current).update(wanted=(), supply=None, take=None)

    def _divert(self, roots: Sequence[Node | None]) -> None:
        for node in walk(roots, self._seen):
            if self._weight_behind(node) is not None:
                continue
            if isinstance(node, BackwardCFunction):
                self._hooks.append(node.register_hook(functools.partial(_check_differentiable, node.name())))
            edges = {
                index: (GradientEdge(following, number), weight, self._ends[weight])
                for index, (following, number) in enumerate(node.next_functions)
                if following is not None and (weight := self._weight_behind(following)) is not None
            }
            if edges:
                self._uses.update(weight for _, weight, _ in edges.values())
                self._hooks.append(node.register_hook(functools.partial(_take_terms, self._current, edges)))

    def _weight_behind(self, node: Any) -> LogicalParam | None:
        while node is not None and node.name() in _SAME_WEIGHT:
            node = node.next_functions[0][0]
        return self._weight_at.get(node)


def _take_terms(
    current: _Pass, edges: dict[int, tuple[GradientEdge, LogicalParam, GradientEdge]], terms: Any, _: Any
) -> Any:
    for index, (edge, weight, end) in edges.items():
        term = terms[index]
        if term is not None and weight in current.wanted:
            if edge.node is not end.node:  # through the views and casts
                building = torch.is_grad_enabled()
                (term,) = torch.autograd.grad([edge], [end], [term], retain_graph=True, create_graph=building)
            current.take(weight, term)
    return tuple(None if index in edges else term for index, term in enumerate(terms))


def _check_differentiable(name: str, results: Any, arguments: Any) -> None:
    """Autograd would silently take the second derivative of such a custom function for zero."""
    if not torch.is_grad_enabled() or not any(each is not None and each.requires_grad for each in arguments):
        return
    for result in (each for each in results if each is not None):
        barred = result.grad_fn is not None and result.grad_fn.name() == ONCE_DIFFERENTIABLE
        if barred or (not result.requires_grad and result.any()):
            raise _no_second_derivative(f"The custom function {name.removesuffix('Backward')}")


def _no_second_derivative(culprit: str) -> UsageError:
    return UsageError(
        f"{culprit} in this loss has no second derivative, so its curvature cannot be measured. Compute the loss with "
        "ordinary torch operations in place of fused kernels."
    )
