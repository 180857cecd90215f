"""The logical tensors that a script can reach: how each is gathered from the ranks, and how it takes new values."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.layout import TENSOR
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.prefetch import all_gather
from shardwise.train.offload.swap import editing
from shardwise.train.zero.all_gather import AllGatherBuffers
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.reduce_scatter import GradReducer

_LEAST_FP16 = 2.0**-24


class TensorSource:
    generation = 0  # grows when the tensor that scripts have seen so far ceases to exist

    def __init__(self, sharded: ShardedParam, name: str, dtype: torch.dtype, mesh: Mesh, offloader: Offloader) -> None:
        self.sharded, self.name, self.dtype, self._mesh, self._offloader = sharded, name, dtype, mesh, offloader
        self.key = name  # the same on all ranks, and unique in the engine

    @property
    def is_local(self) -> bool:
        """Whether this rank can read it alone."""
        return False

    @property
    def needs_equal_edits(self) -> bool:
        """But for what is whole on each tensor-parallel GPU, since those copies may differ by rounding."""
        return self._mesh.size(TENSOR) == 1 or self.sharded.layout.cut is not None or self._mesh.device.type == "cpu"

    def is_ready(self) -> bool:
        """Whether this rank's part can be gathered as it is."""
        return True

    def make_ready(self, label: str) -> None:
        """Collective."""
        self._mesh.barrier(label)

    def gather(self) -> Tensor:
        """A new whole tensor. All ranks take part, and have settled that."""
        raise NotImplementedError

    def adopt(self, logical: Tensor) -> None:
        """Takes this rank's part of these values. Not collective."""
        raise NotImplementedError

    def _assemble(self, kept: Tensor) -> Tensor:
        whole = kept.new_empty(self.sharded.shape)
        all_gather(
            self._offloader, [self.sharded], lambda sharded: sharded.gather_into(whole, kept.contiguous())
        ).wait()
        return self.sharded.logical_of(whole)


class WeightSource(TensorSource):
    def __init__(self, sharded: ShardedParam, mesh: Mesh, offloader: Offloader, cache: AllGatherBuffers | None) -> None:
        """`cache` is that of stage 3. Below it, only a tensor-parallel weight needs a source."""
        super().__init__(sharded, sharded.name, sharded.dtype, mesh, offloader)
        self._cache = cache
        self.entries: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # of state dicts

    @property
    def needs_equal_edits(self) -> bool:
        """Where each row has one owner, each may draw its rows from a random stream of its own."""
        return super().needs_equal_edits and self.sharded.groups.shards.size < self._mesh.world_size

    def gather(self) -> Tensor:
        if self._cache is None:
            return self.sharded.logical_of(self.sharded.leaf.data)
        self._cache.keep_edits()
        return self._assemble(self.sharded.working)

    def adopt(self, logical: Tensor) -> None:
        whole = self.sharded.whole_of(logical)
        if self._cache is None:
            self.sharded.leaf.data.copy_(whole)
        else:
            self._cache.adopt(self.sharded, whole)


class GradientSource(TensorSource):
    """Summed over the micro-batches so far, averaged over the ranks, and without the loss scale."""

    def __init__(
        self,
        sharded: ShardedParam,
        mesh: Mesh,
        offloader: Offloader,
        gradients: GradReducer,
        train: Callable[[list[ShardedParam]], None],
    ) -> None:
        super().__init__(sharded, f"the gradient of {sharded.name}", sharded.dtype, mesh, offloader)
        self._gradients, self._train = gradients, train

    def is_ready(self) -> bool:
        return self._gradients.is_summed(self.sharded)

    def make_ready(self, label: str) -> None:
        if not self.sharded.trained:
            self._train([self.sharded])
        self._gradients.finish(label, [self.sharded.unit])

    def gather(self) -> Tensor:
        self._gradients.wait()
        return self._shown(self._assemble(self.sharded.grad))

    def norm(self) -> Tensor:
        """As `gather`, but only one number travels."""
        return self._shown(self._gradients.norm(self.sharded))

    def adopt(self, logical: Tensor) -> None:
        edited, scale = self.sharded.kept_of(self.sharded.whole_of(logical)), self._gradients.loss_scale
        with editing(self.sharded.grad) as kept:  # what was left alone keeps its precision
            stays = self._shown(kept) == edited
            if scale != 1:  # clamping must not hide an overflow from the loss scaler
                stays |= ~kept.isfinite()
            torch.where(stays, kept, edited.to(kept.dtype) * scale, out=kept)

    def scale(self, operation: Callable[[Tensor], Any]) -> None:
        """Applies to this rank's part what multiplies every element by one number."""
        with editing(self.sharded.grad) as kept:
            operation(kept)

    def _shown(self, kept: Tensor) -> Tensor:
        scale = self._gradients.loss_scale
        values = kept if scale == 1 else kept / scale
        if self.dtype == torch.float16:  # if a small element showed as 0, an edit that zeroes it would go unseen
            values = values.sign() * values.abs().clamp(min=_LEAST_FP16)
        return values.to(self.dtype)


class StateSource(TensorSource):
    """An entry of the optimizer's state with one element for each of the weight's."""

    def __init__(
        self, sharded: ShardedParam, key: str, number: int, kept: Tensor, mesh: Mesh, offloader: Offloader
    ) -> None:
        """`number` counts the tensors that have been under this key."""
        super().__init__(sharded, f"the optimizer's {key!r} for {sharded.name}", kept.dtype, mesh, offloader)
        self.key, self.kept = f"{self.name} {number}", kept

    @property
    def is_local(self) -> bool:
        return not self.sharded.is_partitioned

    def gather(self) -> Tensor:
        return self.kept.clone().view(self.sharded.shape) if self.is_local else self._assemble(self.kept)

    def adopt(self, logical: Tensor) -> None:
        self.sharded.unit.await_snapshot()
        self.kept.copy_(self.sharded.kept_of(self.sharded.whole_of(logical)))
