"""`GatheredParameters` on an engine: whole weights that one rank can use alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from shardwise.errors import ConfigError, UsageError
from shardwise.kernels.digest import digest
from shardwise.train.access.mirrors import Mirror, Mirrors
from shardwise.train.access.sources import Weight
from shardwise.train.sharding import Sharding
from shardwise.train.slots import Slot
from shardwise.train.whole import assemble_logical


@contextmanager
def gathered(sharding: Sharding, slots: Sequence[Slot], modifier_rank: int | None) -> Iterator[None]:
    """Collective. At the end the values of `modifier_rank` become every rank's. With none, all must have the same."""
    mesh = sharding.mesh
    if modifier_rank is not None and not 0 <= modifier_rank < mesh.world_size:
        raise ConfigError(f"modifier_rank is {modifier_rank}, but the ranks are 0 to {mesh.world_size - 1}.")
    sharding.keep_edits(slots, pinned=False)
    nested = {source.slot for source in sharding.sources_of(slots) if sharding.mirrors.is_pinned(source)}
    with ExitStack() as stack:
        for slot in slots:
            if slot in sharding.weights:
                stack.enter_context(_pinned(sharding, slot, slot in nested))
        watched = [slot for slot in slots if modifier_rank is None and slot not in nested]
        before = [digest(_values(sharding, slot)) for slot in watched]
        yield
        if modifier_rank is None:
            edited = _edited_alike(sharding, watched, before)
        else:
            edited = list(slots)
            sharding.keep_edits(slots, pinned=False)
            for slot in slots:
                mesh.broadcast(_values(sharding, slot), modifier_rank, f"leaving GatheredParameters of {slot.name}")
        if edited:
            for source in sharding.sources_of(edited):
                _mirror(sharding.mirrors, source).exposed = True
            with sharding.changing(edited):  # which adopts them
                pass


@contextmanager
def _pinned(sharding: Sharding, slot: Slot, nested: bool) -> Iterator[None]:
    mirrors, source = sharding.mirrors, sharding.weights[slot]
    if not nested:
        whole = assemble_logical(sharding, slot, slot.working)  # on all ranks, though some may have a mirror
        if mirrors.of(source) is None:
            mirrors.add(source, whole)
        elif _mirror(mirrors, source).stale:
            mirrors.fill(_mirror(mirrors, source), whole)
        del whole
    _mirror(mirrors, source).pins += 1
    try:
        yield
    except BaseException:
        if not nested:
            mirrors.discard_edits(_mirror(mirrors, source))
        raise
    finally:
        mirror = _mirror(mirrors, source)
        mirror.pins -= 1
        if not mirror.pins:
            mirror.exposed = False
            mirrors.let_go(mirror)


def _mirror(mirrors: Mirrors, source: Weight) -> Mirror:
    mirror = mirrors.of(source)
    assert mirror is not None
    return mirror


def _values(sharding: Sharding, slot: Slot) -> torch.Tensor:
    if slot not in sharding.weights:
        return slot.param.data
    return _mirror(sharding.mirrors, sharding.weights[slot]).tensor.data


def _edited_alike(sharding: Sharding, slots: Sequence[Slot], before: Sequence[int]) -> list[Slot]:
    after = [digest(_values(sharding, slot)) for slot in slots]
    sharding.mesh.sync(f"leaving GatheredParameters of {len(slots)} weights")
    reports = sharding.mesh.lockstep.share(list(zip(before, after, strict=True)))
    edited = []
    for slot, digests in zip(slots, zip(*reports, strict=True), strict=True):
        if any(old != new for old, new in digests):
            if len({new for _, new in digests}) > 1:
                raise UsageError(
                    f"The ranks gave {slot.name} different values inside GatheredParameters. Pass modifier_rank= to "
                    "keep one rank's, or make the same edit on all."
                )
            edited.append(slot)
    return edited
