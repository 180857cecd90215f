"""The values that a model's own initialization gives its meta tensors."""

import logging
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwise.comm.world import launcher_number
from shardwise.errors import ModelError
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.model_tensors import ModelTensor
from shardwise.materialize.recording.on_device import OnDevice
from shardwise.materialize.recording.replay import (
    MetaView,
    Step,
    allocates_only,
    is_dense_meta,
    is_recorded,
    replay,
    seeds_for,
    steps_behind,
)
from shardwise.materialize.report import listing
from shardwise.materialize.twin import twin_tensors
from shardwise.policy.tree import dotted
from shardwise.torch_internals import buffers_of, parameters_of, tree_leaves, version_of


class InitialValues:
    """Holds no tensor of the model's, so it does not matter what becomes of them."""

    def __init__(
        self, model: nn.Module, entries: Sequence[ModelTensor], needed: Sequence[ModelTensor], seed: int
    ) -> None:
        views = {entry.name: MetaView.of(entry.tensor) for entry in entries if is_dense_meta(entry.tensor)}
        for entry in needed:
            if entry.tensor.grad_fn is not None and not is_recorded(entry.tensor):
                views[entry.name] = _zeros_like(entry.tensor)  # a hook derives it before each forward: weight_norm
        unknown = [entry for entry in entries if entry.name in views and steps_behind(views[entry.name]) is None]
        late: dict[str, MetaView] = {}
        if lost := set(unknown).intersection(needed):
            late = _run_transformers_init(model)
            views |= {entry.name: late[name] for entry in unknown for name in entry.names[::-1] if name in late}
        self._views = views
        self._plans = {name: steps for name, view in views.items() if (steps := steps_behind(view)) is not None}
        self._seeds = seeds_for(self._plans, seed)
        self._check(needed)
        _refuse_edited(model, [entry for entry in needed if entry in lost and late.keys() & entry.names])

    def value(self, name: str, blank: float = 0.0) -> torch.Tensor:
        try:
            return replay(self._views[name], self._plans[name], self._seeds, blank)
        except (RuntimeError, IndexError, ValueError) as error:  # meta checks shapes, but not values or CPU support
            raise ModelError(f"The initialization of {name} failed: {error}. Fix it, or pass weights=.") from error

    def is_random(self, name: str) -> bool:
        return any(step.draws or step.generator_state is not None for step in self._plans[name])

    def fingerprint(self, name: str) -> int:
        """Of the constants behind a tensor. Ranks differ in them if they drew from NumPy with seeds of their own."""
        digest = 0
        for step in self._plans.get(name, ()):
            for leaf in tree_leaves((step.args, step.kwargs, step.generator_state)):
                if isinstance(leaf, torch.Tensor):
                    data = leaf.resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data
                    digest = zlib.crc32(data, digest)
                elif isinstance(leaf, int | float | complex):
                    digest = zlib.crc32(repr(leaf).encode(), digest)
        return digest

    def made_from(self, names: Sequence[str], others: Sequence[str]) -> list[str]:
        """Those of `names` that were computed from the values of any of the `others`."""
        theirs = {self._views[other].history for other in others if other in self._views}
        return [name for name in names if any(v.history in theirs for step in self._plans[name] for v in step.reads)]

    def _check(self, needed: Sequence[ModelTensor]) -> None:
        if sparse := [entry.name for entry in needed if entry.tensor.layout != torch.strided]:
            raise ModelError(f"Sparse tensors cannot be replayed. Create {listing(sparse)} with device='cpu'.")
        if unknown := [entry.name for entry in needed if entry.name not in self._plans]:
            raise ModelError(
                f"The values of {listing(unknown)} are unknown: they reached the meta device unrecorded. "
                "Build the whole model, with any adapters, in this process and under shardwise.OnDevice(dtype) "
                "instead of torch.device('meta'); or pass weights= that hold them."
            )
        if unset := [entry.name for entry in needed if entry.is_parameter and self._is_unset(entry.name)]:
            raise ModelError(
                f"The model allocates {listing(unset)} without initializing all of the values. "
                "Call a torch.nn.init function on each in the constructor, or pass weights=."
            )

    def _is_unset(self, name: str) -> bool:
        steps: list[Step] = self._plans[name]
        if not any(map(allocates_only, steps)):
            return False
        return len(steps) == 1 or bool(self.value(name, blank=math.nan).isnan().any())


def _refuse_edited(model: nn.Module, entries: Sequence[ModelTensor]) -> None:
    """These reached meta unrecorded, and `_init_weights` is to fill them. An edit has left only a higher version."""
    if not entries:
        return
    ran_init = any(vars(module).get("_is_hf_initialized") for module in model.modules())
    twins = twin_tensors(model, {entry.name for entry in entries}, torch.float32, ran_init)

    def writes_of_constructor(name: str) -> int:
        if name in twins:
            return version_of(twins[name])
        layer = model.get_submodule(name.rpartition(".")[0])
        return hasattr(layer, "reset_parameters") + (getattr(layer, "padding_idx", None) is not None) + ran_init

    if edited := [entry.name for entry in entries if version_of(entry.tensor) > writes_of_constructor(entry.name)]:
        raise ModelError(
            f"{listing(edited)} changed on the meta device, where values are not kept. Build the model and make "
            "the edits under shardwise.OnDevice(dtype) instead of torch.device('meta'), which records them."
        )
    if any(entry.is_parameter for entry in entries) and launcher_number("RANK", 0) == 0:
        logging.getLogger("shardwise").warning(
            "%s reached the meta device unrecorded, so transformers' _init_weights fills them. If your own code "
            "gave them values, build the model under shardwise.OnDevice(dtype), which keeps those.",
            listing([entry.name for entry in entries if entry.is_parameter]),
        )


def _zeros_like(tensor: torch.Tensor) -> MetaView:
    with OnDevice(None):
        return MetaView.of(torch.zeros(tensor.shape, dtype=tensor.dtype))


def _run_transformers_init(model: nn.Module) -> dict[str, MetaView]:
    """Record `_init_weights` for a model that was built on meta without `OnDevice`, and leave the model as it was."""
    roots: dict[str, Any] = {
        prefix: module
        for prefix, module in model.named_modules()
        if is_transformers_model(module) and not any(map(is_recorded, module.parameters()))
    }
    if not roots:
        return {}
    borrowed = {dotted(prefix, name) for prefix, root in roots.items() for name in root.all_tied_weights_keys}
    with _stand_ins(model), OnDevice(None):
        for root in reversed(roots.values()):  # inner models first, as in a real build
            root.initialize_weights()
        return {
            name: MetaView.of(tensor)
            for prefix, root in roots.items()
            for name, tensor in _own_tensors(root, prefix, {"torch", "transformers", _package(root)})
            if name not in borrowed
        }


def _own_tensors(module: nn.Module, prefix: str, packages: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Layers from other packages came later and have their own initialization: half of a LoRA adapter is zero."""
    if _package(module) in packages:
        for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
            if tensor is not None and is_dense_meta(tensor):
                yield dotted(prefix, name), tensor
        for name, child in module.named_children():
            yield from _own_tensors(child, dotted(prefix, name), packages)


def _package(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


@contextmanager
def _stand_ins(model: nn.Module) -> Iterator[None]:
    """Fresh meta tensors throughout. They are untied, because a real build ties after it has initialized."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, _ in saved:
            held = vars(module)
            held.pop("_is_hf_initialized", None)
            held["_buffers"] = {name: _stand_in(buffer) for name, buffer in buffers_of(module).items()}
            held["_parameters"] = {name: _stand_in(parameter) for name, parameter in parameters_of(module).items()}
        yield
    finally:
        for module, before in saved:
            vars(module).clear()
            vars(module).update(before)


def _stand_in(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta
