"""Parameters that are spread over the ranks before any engine exists, as `zero.Init` leaves them.

Such a parameter becomes whole, on all ranks, when any rank uses it. When the next one does and nothing refers to its
values any more, rank 0's values are cut into shards again. So the model is what rank 0 would have built alone.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.comm.shards import RowShards
from shardwise.errors import ConfigError, UsageError
from shardwise.kernels.digest import digest
from shardwise.layout import Layout
from shardwise.materialize.recording.replay import unobserved
from shardwise.torch_internals import storage_users, tensor_users

LINK = "_shardwise_spread"


class Spread:
    """One parameter's shard on this rank. `zero_init.spread_out` makes it."""

    unsharded: ClassVar[list[Spread]] = []  # those that are whole now; the same on every rank
    handing_over = False  # to an engine, which compares addresses and does not follow them

    def __init__(self, param: nn.Parameter, mesh: Mesh, maker: nn.Module | None = None) -> None:
        mesh.barrier(f"zero.Init of a parameter of shape {tuple(param.shape)}")
        self.param, self.mesh = param, mesh
        # Not its `id`, which passes to a new module when it dies, on one rank and not on another.
        self._maker = None if maker is None else weakref.ref(maker)
        self.number = mesh.lockstep.register(self._serve)
        self.shard: torch.Tensor | None = None
        self.pins = 0  # open `GatheredParameters` blocks
        self.uses = 0  # calls under way, and addresses given out
        self._values: torch.Tensor = param  # after `release`, what the parameter held
        param.__dict__[LINK] = self
        self.unsharded.append(self)

    @property
    def is_whole(self) -> bool:
        return self in self.unsharded

    def is_made_by(self, module: nn.Module | None) -> bool:
        return module is not None and self._maker is not None and self._maker() is module

    def need(self) -> None:
        """Any rank may ask. The others help from whatever shardwise call they are in."""
        if not self.is_whole:
            with unobserved():
                self.mesh.lockstep.gather(self.number)

    def _serve(self, _: int) -> None:
        settle([other for other in self.unsharded if other.mesh is self.mesh])
        self._unshard()

    def cast(self, dtype: torch.dtype) -> None:
        with unobserved():
            whole = self.is_whole
            self.param.data = self.param.data.to(dtype) if whole else placeholder(self.param, dtype)
            self.shard = None if self.shard is None else self.shard.to(dtype)

    def release(self) -> None:
        """The parameter becomes an ordinary one, about to get other data. `take` still gives its values."""
        with unobserved():
            self._values = self.param.data
        self.param.__class__ = nn.Parameter
        del self.param.__dict__[LINK]
        if self.is_whole:
            self.unsharded.remove(self)
            self.shard = None

    def take(self, name: str) -> torch.Tensor:
        """Collective. The whole value, once: the shard goes."""
        if LINK in self.param.__dict__:
            self.release()
        self.mesh.barrier(f"the set-up of {name}")
        with unobserved(), self.mesh.lockstep.committed():
            whole = self._broadcast(0) if self.shard is None else self._gather()
        self.shard, self._values = None, self.param
        return whole

    def _unshard(self) -> None:
        with unobserved():
            self.param.data = self._gather().to(self.param.device)
        self.unsharded.append(self)

    def _keep(self, source: int) -> None:
        """Rank `source`'s whole value becomes every rank's, and the shards'."""
        with unobserved():
            whole = self._broadcast(source)
            self.param.data.copy_(whole)
            self.shard = self.rows().own(whole).to(self.param.device, copy=True)

    def _reshard(self) -> None:
        with unobserved():
            self.param.data = placeholder(self.param, self.param.dtype)
        self.unsharded.remove(self)

    def _is_in_use(self) -> bool:
        """Also by a view, or by a graph that has saved the parameter."""
        with unobserved():
            storage = self.param.untyped_storage()  # which is one more user itself
            users = tensor_users(self.param)
            shared = storage_users(storage) > 2 or users > 1
        return shared or self.uses > 0 or self.pins > 0

    def rows(self) -> RowShards:
        """Over all ranks, and flat: a module may yet reshape its parameter."""
        shape = self.mesh.shape
        return RowShards(Layout.of([self._values.numel()], shape, shard_axes=shape.other()), self.mesh.rank)

    def _broadcast(self, source: int) -> torch.Tensor:
        whole = self._values.data.to(self.mesh.device).contiguous()
        self.mesh.everyone.broadcast(whole, source)
        return whole

    def _gather(self) -> torch.Tensor:
        assert self.shard is not None
        with torch.inference_mode(False):
            whole = torch.empty(self._values.shape, dtype=self.shard.dtype, device=self.mesh.device)
        self.mesh.everyone.all_gather([self.rows().gather_into(whole, self.shard.to(self.mesh.device))]).wait()
        return whole


def spread_of(tensor: torch.Tensor) -> Spread | None:
    return tensor.__dict__.get(LINK)


def settle(spreads: Sequence[Spread], kept: bool = False) -> list[Spread]:
    """After a barrier, cuts up those that no rank uses, and returns the rest. If `kept`, the shards are current."""
    if not spreads:
        return []
    mesh = spreads[0].mesh
    with unobserved(), mesh.lockstep.committed():
        states = [None if each._is_in_use() else f"{each.param.shape} {each.param.dtype}" for each in spreads]
        for spread, *theirs in zip(spreads, *mesh.lockstep.share(states), strict=True):
            if len(set(theirs)) == 1 and theirs[0] is not None:
                if not kept:
                    spread._keep(0)
                spread._reshard()
    return [spread for spread in spreads if spread.is_whole]


@contextmanager
def pinned(spreads: Iterable[Spread], modifier_rank: int | None) -> Iterator[None]:
    """Collective. `GatheredParameters`, for these."""
    ordered = sorted(set(spreads), key=lambda spread: spread.number)
    mesh, label = ordered[0].mesh, f"GatheredParameters of {[tuple(each.param.shape) for each in ordered[:3]]}"
    if modifier_rank is not None and not 0 <= modifier_rank < mesh.world_size:
        raise ConfigError(f"modifier_rank is {modifier_rank}, but the ranks are 0 to {mesh.world_size - 1}.")
    mesh.barrier(f"{label}, numbers {hash(tuple(each.number for each in ordered))}")
    with mesh.lockstep.committed():
        for spread in ordered:
            if not spread.is_whole:
                spread._unshard()
            elif not spread.pins:
                spread._keep(0)
            spread.pins += 1
    try:
        yield
        mesh.barrier(f"leaving {label}")
    finally:
        for spread in ordered:
            spread.pins -= 1
    with unobserved(), mesh.lockstep.committed():
        ended = ordered if modifier_rank is not None else [spread for spread in ordered if not spread.pins]
        uneven = [] if modifier_rank is not None else _edited_unevenly(ended, mesh)
        for spread in ended:
            if spread in uneven:
                spread.param.data.copy_(spread._gather())
            else:
                spread._keep(modifier_rank or 0)
        settle(ordered, kept=True)
    if uneven:
        raise UsageError(
            f"The ranks made different edits to a parameter of shape {tuple(uneven[0].param.shape)} inside "
            "GatheredParameters, so they were undone. Pass modifier_rank, or make the same edit on every rank."
        )


def _edited_unevenly(spreads: Sequence[Spread], mesh: Mesh) -> list[Spread]:
    digests = mesh.lockstep.share([digest(spread.param.data.cpu()) for spread in spreads])
    return [spread for spread, *theirs in zip(spreads, *digests, strict=True) if len(set(theirs)) > 1]


def placeholder(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Code that gets past the gathering reads NaN, which cannot pass for a weight."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan, dtype=dtype, device=like.device).expand(like.shape)
