"""Where each of a model's tensors gets its values: from weight files, or from the model's own initialization."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardwise.errors import ModelError, UsageError
from shardwise.formats import Packed
from shardwise.layout import Box, Piece, Shape
from shardwise.materialize.model_tensors import ModelTensor, model_tensors
from shardwise.materialize.pretrained import PretrainedTensors
from shardwise.materialize.recording.initial import InitialValues
from shardwise.materialize.recording.replay import is_dense_meta, unobserved
from shardwise.materialize.report import listing
from shardwise.materialize.spread import Spread, spread_of
from shardwise.policy import Policy
from shardwise.storage import Tensors
from shardwise.torch_internals import plain_subclasses


class Source:
    """Fills any boxes of any tensor, in any order, and gives the same values whatever the boxes.

    No collectives, but for a parameter from `zero.Init`: all ranks fill those one after another, in one order.
    """

    def __init__(
        self, stored: PretrainedTensors | None, initial: InitialValues, provided: set[str], spread: dict[str, Spread]
    ) -> None:
        self._stored, self._provided = stored, provided | spread.keys()
        self._spread, self._taken = spread, dict[str, torch.Tensor]()
        self._initial: InitialValues | None = initial
        # What the load took of transformers' conversion mapping, so that an export can take the same way back.
        self.transforms: list[Any] | None = None if stored is None else stored.transforms
        self.is_quantized = stored is not None and stored.is_quantized
        self.origin: str | None = None  # the hub id or the folder, by which an adapter can name its base
        self.revision: str | None = None  # that hub model's commit
        # Each tied parameter that the files hold twice, with different values, and the new one for the second.
        self.untied = [] if stored is None else stored.untied
        self.unused = [] if stored is None else list(stored.unused)  # keys in the files that the class does not build
        self._extra_state = [] if stored is None else stored.extra_state

    def provides(self, name: str) -> bool:
        """False for a tensor that has real values already and is not in the weights."""
        return name in self._provided

    def fingerprint(self, name: str) -> int:
        """Differs between ranks that would initialize the tensor differently."""
        is_loaded = self._stored is not None and name in self._stored
        return 0 if is_loaded or self._initial is None else self._initial.fingerprint(name)

    def stored_dtype(self, name: str) -> torch.dtype | None:
        return self._stored.spec(name).dtype if self._stored is not None and name in self._stored else None

    def packed(self, name: str) -> tuple[Packed, bool] | None:
        """A tensor that the files hold quantized, as they hold it, and whether that is its transpose."""
        return self._stored.packed(name) if self._stored is not None and name in self._stored else None

    def fill(self, name: str, pieces: Sequence[Piece], out: torch.Tensor) -> None:
        """`out[piece.local.slices] = tensor[piece.logical.slices]` for each piece, in the dtype and device of `out`."""
        if self._initial is None:
            raise UsageError(f"Cannot fill {name}: the source is closed.")
        if name not in self._provided:
            raise UsageError(f"The source has no values for {name}. Ask `provides` first.")
        with unobserved():
            out = out.detach()
            if self._stored is not None and name in self._stored:
                for piece in pieces:
                    self._stored.read_into(name, piece.logical, out[piece.local.slices])
            elif pieces or name in self._spread:
                value = self._take(name) if name in self._spread else self._initial.value(name)
                for piece in pieces:
                    out[piece.local.slices].copy_(value[piece.logical.slices])

    def read(self, name: str, part: Box | Shape, dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
        """A box of the tensor, or given its shape all of it, in new memory."""
        box = part if isinstance(part, Box) else Box.whole(part)
        self.fill(name, [Piece(box, Box.whole(box.shape))], out := torch.empty(box.shape, dtype=dtype, device=device))
        return out

    def restore_extra_state(self) -> None:
        """Once the model's tensors have their values, as in `load_state_dict`."""
        while self._extra_state:
            module, state = self._extra_state.pop(0)
            module.set_extra_state(state)

    def close(self) -> None:
        if self._stored is not None:
            self._stored.close()
        self._stored = self._initial = None
        self._spread, self._taken = {}, {}

    def _take(self, name: str) -> torch.Tensor:
        if name not in self._taken:
            self._taken.clear()
            self._taken[name] = self._spread[name].take(name)
        return self._taken[name]


def source_of(
    model: nn.Module, files: Tensors | None, seed: int, policy: Policy | None, inference: bool = False
) -> Source:
    """The source takes the files over. For `inference`, no weight may come from a random initialization."""
    try:
        with unobserved():
            _check_structure(model_tensors(model))
            stored = None if files is None else PretrainedTensors(model, files, policy, inference)
            entries = model_tensors(model)
            loaded = {entry.name for entry in entries if stored is not None and entry.name in stored}
            needed = [entry for entry in entries if entry.tensor.is_meta and entry.name not in loaded]
        if inference:
            _refuse_empty(needed, stored)
        with plain_subclasses():
            initial = InitialValues(model, entries, needed, seed)
        if inference and (random := [s.name for s in needed if s.saved_names and initial.is_random(s.name)]):
            raise ModelError(f"{listing(random)} would be random, as the checkpoint has none. Give one that has.")
        if stored is not None:
            _refuse_derived(initial, stored, needed)
            stored.adopt_generation_config()
            stored.warn()
    except BaseException:
        if files is not None:
            files.close()
        raise
    spread = {entry.name: found for entry in entries if (found := spread_of(entry.tensor)) is not None}
    unloaded = {name: found for name, found in spread.items() if name not in loaded}
    return Source(stored, initial, loaded | {entry.name for entry in needed}, unloaded)


def _refuse_empty(needed: Sequence[ModelTensor], stored: PretrainedTensors | None) -> None:
    if stored is None:
        if empty := [entry.name for entry in needed if entry.is_parameter]:
            raise ModelError(f"{listing(empty)} are on the meta device and have no values. Give checkpoint=.")
    elif empty := [entry.name for entry in needed if entry.name in stored.base.added]:
        raise ModelError(
            f"The checkpoint has only the base model, and not the adapter's {listing(empty)}. "
            "Give the base model without PEFT's layers, and then call load_adapter."
        )


def _refuse_derived(initial: InitialValues, stored: PretrainedTensors, needed: Sequence[ModelTensor]) -> None:
    added, loaded = set(stored.base.added), [name for name in stored.base.tensors if name in stored]
    if derived := initial.made_from([entry.name for entry in needed if entry.name in added], loaded):
        raise ModelError(
            f"PEFT made {listing(derived)} from the base's weights before those were loaded. "
            "Load the base model with from_pretrained, add the adapter, and name no weights."
        )


def _check_structure(entries: Sequence[ModelTensor]) -> None:
    if lazy := [entry.name for entry in entries if nn.parameter.is_lazy(entry.tensor)]:
        raise ModelError(f"The shapes of {listing(lazy)} are not known yet. Give the lazy layers their input sizes.")
    first_at: dict[object, ModelTensor] = {}
    for entry in entries:
        if entry.is_parameter and is_dense_meta(entry.tensor) and entry.tensor.numel():
            first = first_at.setdefault((entry.tensor.untyped_storage(), entry.tensor.storage_offset()), entry)
            if first is not entry:
                raise ModelError(
                    f"{first.name} and {entry.name} are two parameters over the same memory, which filling "
                    "them would part. Tie them by assigning one Parameter to both modules, or clone one."
                )
