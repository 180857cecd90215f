"""In training, a split layer's weights are whole to the script. The layer swaps in this rank's cuts as it computes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.comm.functional import scatter
from shardwise.errors import UsageError
from shardwise.layout import Cut
from shardwise.torch_internals import parameters_of


class HasCut:
    """A parameter of which this rank stores only a cut."""

    def cut_for(self, cut: Cut) -> Tensor | None:
        """That cut, with the parameter's gradient. None if it is stored another way."""
        raise NotImplementedError


class UsesCuts(nn.Module):
    cuts: dict[str, Cut]  # by the parameter's name
    group: Group
    holds_cuts = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.holds_cuts:
            return super().forward(*args, **kwargs)
        with using_cuts(self):
            return super().forward(*args, **kwargs)


class ReadsCuts(nn.Module):
    """A module whose code reads the cut weights of some modules in it, and need not call them."""

    reads: tuple[str, ...]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inner = (self.get_submodule(name) for name in self.reads)
        if not (waiting := [each for each in inner if isinstance(each, UsesCuts) and not each.holds_cuts]):
            return super().forward(*args, **kwargs)
        with holding_cuts(waiting):
            return super().forward(*args, **kwargs)


@contextmanager
def using_cuts(module: nn.Module) -> Iterator[None]:
    """In this block the module's own weights are what it computes with. Any other module is left as it is."""
    wholes = _swap_in(module) if isinstance(module, UsesCuts) else {}
    try:
        yield
    finally:
        parameters_of(module).update(wholes)


@contextmanager
def holding_cuts(modules: Iterable[nn.Module]) -> Iterator[None]:
    """The same for all layers of a block at once, so that its compiled code has no swap in it."""
    with ExitStack() as stack:
        for module in modules:
            if isinstance(module, UsesCuts):
                stack.enter_context(using_cuts(module))
                vars(module)["holds_cuts"] = True
                stack.callback(vars(module).pop, "holds_cuts")
        yield


@torch.compiler.disable
def _swap_in(module: UsesCuts) -> dict[str, Any]:
    wholes = {name: parameters_of(module)[name] for name in module.cuts}
    cuts: dict[str, Any] = {name: _cut_of(wholes[name], cut, module.group) for name, cut in module.cuts.items()}
    parameters_of(module).update(cuts)
    return wholes


def _cut_of(weight: Tensor | None, cut: Cut, group: Group) -> Tensor | None:
    if weight is None:
        return None
    if isinstance(weight, HasCut) and (stored := weight.cut_for(cut)) is not None:
        return stored
    # A plain tensor: in a copy of the model, or put there by `functional_call`.
    if weight.dim() <= cut.dim or weight.shape[cut.dim] != cut.size:
        raise UsageError(
            f"A weight of a tensor-parallel layer was replaced by one of shape {tuple(weight.shape)}, but the layer is "
            f"split for {cut.size} in dimension {cut.dim}. Change the model before initialize."
        )
    local = scatter(weight.movedim(cut.dim, -1), cut, group)
    padding = cut.local_size(group.size, group.rank) - local.shape[-1]
    return nn.functional.pad(local, (0, padding)).movedim(-1, cut.dim).contiguous()
