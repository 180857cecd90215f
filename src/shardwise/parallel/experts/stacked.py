"""Experts whose weights are stacked, as transformers keeps them, with any LoRA adapters that PEFT has put on them."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.layout import Cut, Part
from shardwise.nn.packed_base import packing_of
from shardwise.parallel.cuts import HasCut
from shardwise.parallel.experts.exchange import Exchange, Order
from shardwise.parallel.experts.grouped import grouped_linear
from shardwise.parallel.experts.packed import packed_grouped_linear
from shardwise.parallel.trials import is_tried_alone
from shardwise.policy.stacks import MATRICES, between_products, is_routed
from shardwise.torch_internals import parameters_of


class _Update(NamedTuple):
    """Adds `scale * left @ right` to a stack of matrices."""

    name: str
    left: Tensor
    right: Tensor
    scale: float


def _factors(wrapper: Any, name: str) -> tuple[Tensor, Tensor, float]:
    """PEFT casts them to the dtype of the stack, which for a packed one is that of bytes."""
    if not wrapper.get_param().is_floating_point():
        wrapper = copy.copy(wrapper)
        vars(wrapper)["get_param"] = lambda: wrapper.lora_A[name].weight
    return wrapper.get_delta_factors(name)


class StackedExperts:
    def __init__(self, module: Any, exchange: Exchange, adapters: Sequence[nn.Module]) -> None:
        """`adapters` are PEFT's wrappers of the module."""
        self.module, self.exchange, self._adapters = module, exchange, adapters
        self._cut, self._updates = Cut(0, (Part(exchange.experts),)), list[_Update]()

    def cuts(self) -> Iterator[tuple[Tensor, Cut]]:
        names = {*MATRICES, *(f"{name}_bias" for name in MATRICES)}
        return (
            (each, self._cut) for name, each in parameters_of(self.module).items() if name in names and each is not None
        )

    def forwards(self) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
        """What stands in for the `forward` of some modules. Each is given that first."""
        yield self.module, self._run if is_routed(self.module) else self._run_unrouted
        for wrapper in self._adapters:
            yield wrapper, functools.partial(self._run_adapted, wrapper)

    @torch.compiler.disable
    def _run_adapted(self, wrapper: Any, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """PEFT would add its update to the whole stack, and take the whole stack's gradient."""
        if (
            wrapper.disable_adapters
            or wrapper.merged
            or wrapper.parameter_name not in MATRICES
            or "adapter_names" in kwargs
        ):
            return forward(*args, **kwargs)
        before, active = self._updates, (name for name in wrapper.active_adapters if name in wrapper.lora_A)
        self._updates = [
            *before,
            *(_Update(wrapper.parameter_name, *_factors(wrapper, name)) for name in active),
        ]
        try:
            return wrapper.base_layer(*args, **kwargs)
        finally:
            self._updates = before

    @torch.compiler.disable
    def _run(self, _: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        if is_tried_alone():
            return hidden_states.clone()
        given = [*routing, *named.values()]
        (chosen,), (weights,) = ([each for each in given if each.is_floating_point() == kind] for kind in (False, True))
        choices, tokens = chosen.shape[-1], hidden_states.flatten(0, -2)
        order = Order(chosen := chosen.flatten())
        counts = chosen.new_zeros(self.exchange.experts).index_add_(0, chosen, torch.ones_like(chosen))
        results = order.unsort(self._through_experts(order.sort(tokens, choices), counts))
        mixed = (results.unflatten(0, (len(tokens), choices)) * weights.reshape(-1, choices, 1)).sum(1)
        return mixed.to(hidden_states.dtype).view(*hidden_states.shape[:-1], results.shape[-1])

    @torch.compiler.disable
    def _run_unrouted(self, _: Any, hidden_states: Tensor) -> Tensor:
        if is_tried_alone():
            return hidden_states.clone()
        is_chosen = hidden_states.ne(0).any(1)
        places = is_chosen.nonzero()[:, 0]
        results = self._through_experts(hidden_states[places], is_chosen.view(self.exchange.experts, -1).sum(1))
        return results.new_zeros(hidden_states.shape).index_copy(0, places, results)

    def _through_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        module, own = self.module, self.exchange.own
        first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        names = [first, "down_proj", *([f"{first}_bias", "down_proj_bias"] if vars(module).get("has_bias") else [])]
        weights = {name: self._own_part(getattr(module, name)) for name in names}
        route = self.exchange.route(
            counts, len(rows), module.training, [each.requires_grad for each in (rows, *weights.values())]
        )
        rows, transposed = route.dispatch(rows), getattr(module, "is_transposed", True)

        @functools.cache
        def experts() -> Tensor:
            """That of each row, among this rank's."""
            repeats = torch.tensor(route.counts, device="cpu").to(rows.device, non_blocking=True)
            return torch.repeat_interleave(repeats, output_size=len(rows))

        def project(name: str, inputs: Tensor) -> Tensor:
            if (packing := packing_of(getattr(module, name))) is None:
                outputs = grouped_linear(inputs, weights[name], route.counts, transposed)
            else:
                outputs = packed_grouped_linear(inputs, weights[name], route.counts, packing)
            for update in (each for each in self._updates if each.name == name):
                narrow = inputs
                for factor in (update.left, update.right) if transposed else (update.right, update.left):
                    narrow = grouped_linear(
                        narrow, factor[own].to(outputs.dtype).contiguous(), route.counts, transposed
                    )
                outputs = outputs.add(narrow, alpha=update.scale)
            bias = weights.get(f"{name}_bias")
            return outputs if bias is None else outputs + bias.index_select(0, experts()).to(outputs.dtype)

        results = project("down_proj", between_products(module, project(first, rows)))
        if vars(module).get("has_post_expert_norm"):
            results = module._apply_post_expert_norm(results, experts() + own.start)
        return route.combine(results)

    def _own_part(self, weight: Tensor) -> Tensor:
        stored = weight.cut_for(self._cut) if isinstance(weight, HasCut) else None
        if stored is not None:
            return stored
        own = self.exchange.own
        return weight if len(weight) == own.stop - own.start else weight[own]
