"""Experts that are modules in a list, which the model's own code calls one after another.

That code runs twice. The first time, each expert only notes its input. Then the tokens travel, all at once, and the
second time each expert returns what came back.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ModelError
from shardwise.layout import Cut, Part
from shardwise.parallel.agreement import GPU_CALLS_COMPARED
from shardwise.parallel.cuts import HasCut
from shardwise.parallel.experts.exchange import Exchange
from shardwise.parallel.trials import is_tried_alone, try_out
from shardwise.torch_internals import parameters_of, tensors_in, tree_map_only


class ListedExperts:
    def __init__(self, module: nn.Module, experts: Sequence[nn.Module], exchange: Exchange) -> None:
        """`module` is the one whose call runs them."""
        self.module, self._experts, self.exchange = module, experts, exchange
        self._answer: Callable[[int, Tensor], Tensor] | None = None
        self._cuts, self._calls = dict[int, Cut](), 0
        for rank, span in enumerate(exchange.spans):
            for name, param in (item for expert in experts[span] for item in expert.named_parameters()):
                if not param.dim() or id(param) in self._cuts:
                    raise self._refusal(f"their {name} is a single number, or is shared between them")
                self._cuts[id(param)] = Cut(0, (Part(len(param)),), owner=rank)
        if any(expert.state_dict().keys() - dict(expert.named_parameters()).keys() for expert in experts):
            raise self._refusal("they have buffers, or weights that are tied")

    def cuts(self) -> Iterator[tuple[Tensor, Cut]]:
        return ((param, self._cuts[id(param)]) for expert in self._experts for param in expert.parameters())

    def forwards(self) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
        yield self.module, self._run
        for index, expert in enumerate(self._experts):
            yield expert, functools.partial(self._call, index)

    def _call(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._answer is None:
            return forward(*args, **kwargs)
        given = [*args, *kwargs.values()]
        if len(given) != 1 or not isinstance(given[0], Tensor) or not given[0].is_floating_point():
            raise self._refusal("they are called with more than their tokens")
        return self._answer(index, given[0])

    @torch.compiler.disable
    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_tried_alone():
            return self._answering(lambda _, tokens: tokens.clone(), forward, *args, **kwargs)
        like = next(each for each in tensors_in((args, kwargs)) if each.is_floating_point())
        asked: list[list[Tensor]] = [[] for _ in self._experts]
        blank = functools.cache(lambda width, dtype: self._blank(like.new_empty(0, width, dtype=dtype)))

        def note(index: int, tokens: Tensor) -> Tensor:
            asked[index].append(tokens)
            shape = blank(tokens.shape[-1], tokens.dtype)
            return shape.new_zeros(*tokens.shape[:-1], shape.shape[-1])

        copies = tree_map_only(Tensor, Tensor.clone, (args, kwargs))  # it may edit its arguments
        run = functools.partial(self._answering, note, forward, *copies[0], **copies[1])
        try_out(list(self.module.modules()), like.device, run)
        results = self._through_experts(asked, like)
        parts = iter(results.split([tokens.shape[:-1].numel() for calls in asked for tokens in calls] or [0]))
        answers = [[(tokens.detach(), next(parts)) for tokens in calls] for calls in asked]
        self._calls += 1

        def answer(index: int, tokens: Tensor) -> Tensor:
            noted, result = answers[index].pop(0) if answers[index] else (None, results)
            if noted is None or noted.shape != tokens.shape or not self._may_be_equal(noted, tokens):
                raise self._refusal("what one of them is given depends on another's output, or on an earlier call")
            return result.view(*tokens.shape[:-1], result.shape[-1]).clone()

        output = self._answering(answer, forward, *args, **kwargs)
        if not results.requires_grad or any(asked):
            return output
        # A rank that called no expert must still take part in the backward pass.
        return tree_map_only(Tensor, lambda each: each + results.sum() if each.is_floating_point() else each, output)

    def _answering(self, answer: Callable[[int, Tensor], Tensor], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._answer = answer
        try:
            return forward(*args, **kwargs)
        finally:
            self._answer = None

    def _through_experts(self, asked: list[list[Tensor]], like: Tensor) -> Tensor:
        tokens = [each.flatten(0, -2) if each.dim() > 1 else each[None] for calls in asked for each in calls]
        rows = torch.cat(tokens) if tokens else like.flatten(0, -2)[:0]
        counts = [sum(each.shape[:-1].numel() for each in calls) if calls else -1 for calls in asked]
        route = self.exchange.route(
            torch.tensor(counts, device=like.device), len(rows), self.module.training, [rows.requires_grad]
        )
        rows, own = route.dispatch(rows), self._experts[self.exchange.own]
        parts = zip(own, rows.split(route.counts), route.called, strict=True)
        results = [self._compute(expert, part) for expert, part, is_called in parts if is_called]
        if not results:  # the empty tensors stay in the graph, though no expert gets a gradient
            trains = torch.is_grad_enabled() and any(each.requires_grad for each in own[0].parameters())
            results = [(blank := self._blank(rows)).requires_grad_(trains) + rows.sum().to(blank.dtype)]
        return route.combine(torch.cat(results))

    def _blank(self, rows: Tensor) -> Tensor:
        """What an expert returns for no token."""
        expert, answer, self._answer = self._experts[self.exchange.own.start], self._answer, None
        try:
            with torch.no_grad():
                return try_out(list(expert.modules()), rows.device, lambda: self._compute(expert, rows))
        finally:
            self._answer = answer

    def _compute(self, expert: nn.Module, rows: Tensor) -> Tensor:
        with ExitStack() as undo:
            for held in map(parameters_of, expert.modules()):
                for name, param in held.items():
                    if isinstance(param, HasCut) and id(param) in self._cuts:
                        undo.callback(held.__setitem__, name, param)
                        held[name] = param.cut_for(self._cuts[id(param)])
            result = expert.forward(rows)  # its hooks see the tokens of the rank that called it
        if isinstance(result, tuple) and self.exchange.name.endswith("deepspeed_experts"):  # whose layer drops the rest
            result = result[0]
        if not isinstance(result, Tensor) or result.dim() != 2 or len(result) != len(rows):
            raise self._refusal("they do not return one row for each token")
        return result

    def _may_be_equal(self, noted: Tensor, tokens: Tensor) -> bool:
        if not tokens.is_cpu and self._calls > GPU_CALLS_COMPARED:
            return True
        return torch.allclose(noted, tokens.detach(), rtol=8 * torch.finfo(tokens.dtype).eps, equal_nan=True)

    def _refusal(self, cause: str) -> ModelError:
        return ModelError(
            f"Cannot split the experts in {self.exchange.name}: {cause}. Train without expert parallelism."
        )
