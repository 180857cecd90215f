"""The logical tensors that a script can reach: how each is gathered from the ranks, and how it takes new values."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.train.gathered import GatherCache
from shardwise.train.gradients import Gradients
from shardwise.train.offload.borrowing import editing
from shardwise.train.offload.residence import Residence
from shardwise.train.offload.traffic import all_gather
from shardwise.train.slots import Slot

_LEAST_FP16 = 2.0**-24


class Source:
    generation = 0  # grows when the tensor that scripts have seen so far ceases to exist

    def __init__(self, slot: Slot, name: str, dtype: torch.dtype, mesh: Mesh, residence: Residence) -> None:
        self.slot, self.name, self.dtype, self._mesh, self._residence = slot, name, dtype, mesh, residence
        self.key = name  # the same on all ranks, and unique in the engine

    @property
    def is_local(self) -> bool:
        """Whether this rank can read it alone."""
        return False

    @property
    def needs_equal_edits(self) -> bool:
        """But for what is whole on each tensor-parallel GPU, since those copies may differ by rounding."""
        return self._mesh.tensor_size == 1 or self.slot.layout.cut is not None or self._mesh.device.type == "cpu"

    def is_ready(self) -> bool:
        """Whether this rank's part can be gathered as it is."""
        return True

    def make_ready(self, label: str) -> None:
        """Collective."""
        self._mesh.sync(label)

    def gather(self) -> Tensor:
        """A new whole tensor. All ranks take part, and have settled that."""
        raise NotImplementedError

    def adopt(self, logical: Tensor) -> None:
        """Takes this rank's part of these values. Not collective."""
        raise NotImplementedError

    def _assemble(self, kept: Tensor) -> Tensor:
        whole = kept.new_empty(self.slot.shape)
        all_gather(self._residence, self._mesh, [self.slot.gather_into(whole, kept.contiguous())]).wait()
        return self.slot.logical_of(whole)


class Weight(Source):
    def __init__(self, slot: Slot, mesh: Mesh, residence: Residence, cache: GatherCache | None) -> None:
        """`cache` is that of stage 3. Below it, only a tensor-parallel weight needs a source."""
        super().__init__(slot, slot.name, slot.dtype, mesh, residence)
        self._cache = cache
        self.entries: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # of state dicts

    @property
    def needs_equal_edits(self) -> bool:
        """Where each row has one owner, each may draw its rows from a random stream of its own."""
        return super().needs_equal_edits and self._mesh.shard_size < self._mesh.world_size

    def gather(self) -> Tensor:
        if self._cache is None:
            return self.slot.logical_of(self.slot.leaf.data)
        self._cache.keep_edits()
        return self._assemble(self.slot.working)

    def adopt(self, logical: Tensor) -> None:
        whole = self.slot.whole_of(logical)
        if self._cache is None:
            self.slot.leaf.data.copy_(whole)
        else:
            self._cache.adopt(self.slot, whole)


class Gradient(Source):
    """Summed over the micro-batches so far, averaged over the ranks, and without the loss scale."""

    def __init__(
        self, slot: Slot, mesh: Mesh, residence: Residence, gradients: Gradients, train: Callable[[list[Slot]], None]
    ) -> None:
        super().__init__(slot, f"the gradient of {slot.name}", slot.dtype, mesh, residence)
        self._gradients, self._train = gradients, train

    def is_ready(self) -> bool:
        return self._gradients.is_summed(self.slot)

    def make_ready(self, label: str) -> None:
        if not self.slot.trained:
            self._train([self.slot])
        self._gradients.finish(label, [self.slot.unit])

    def gather(self) -> Tensor:
        self._gradients.wait()
        return self._shown(self._assemble(self.slot.grad))

    def norm(self) -> Tensor:
        """As `gather`, but only one number travels."""
        return self._shown(self._gradients.norm(self.slot))

    def adopt(self, logical: Tensor) -> None:
        edited, scale = self.slot.kept_of(self.slot.whole_of(logical)), self._gradients.loss_scale
        with editing(self.slot.grad) as kept:  # what was left alone keeps its precision
            stays = self._shown(kept) == edited
            if scale != 1:  # clamping must not hide an overflow from the loss scaler
                stays |= ~kept.isfinite()
            torch.where(stays, kept, edited.to(kept.dtype) * scale, out=kept)

    def scale(self, operation: Callable[[Tensor], Any]) -> None:
        """Applies to this rank's part what multiplies every element by one number."""
        with editing(self.slot.grad) as kept:
            operation(kept)

    def _shown(self, kept: Tensor) -> Tensor:
        scale = self._gradients.loss_scale
        values = kept if scale == 1 else kept / scale
        if self.dtype == torch.float16:  # if a small element showed as 0, an edit that zeroes it would go unseen
            values = values.sign() * values.abs().clamp(min=_LEAST_FP16)
        return values.to(self.dtype)


class State(Source):
    """An entry of the optimizer's state with one element for each of the weight's."""

    def __init__(self, slot: Slot, key: str, number: int, kept: Tensor, mesh: Mesh, residence: Residence) -> None:
        """`number` counts the tensors that have been under this key."""
        super().__init__(slot, f"the optimizer's {key!r} for {slot.name}", kept.dtype, mesh, residence)
        self.key, self.kept = f"{self.name} {number}", kept

    @property
    def is_local(self) -> bool:
        return not self.slot.is_partitioned

    def gather(self) -> Tensor:
        return self.kept.clone().view(self.slot.shape) if self.is_local else self._assemble(self.kept)

    def adopt(self, logical: Tensor) -> None:
        self.kept.copy_(self.slot.kept_of(self.slot.whole_of(logical)))
