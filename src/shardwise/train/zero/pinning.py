"""`GatheredParameters` on an engine: whole weights that one rank can use alone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from shardwise.errors import ConfigError, UsageError
from shardwise.kernels.digest import digest
from shardwise.train.zero.access.mirrors import Mirror, Mirrors
from shardwise.train.zero.access.sources import WeightSource
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero
from shardwise.train.zero.whole import assemble_logical


@contextmanager
def gathered(zero: Zero, params: Sequence[ShardedParam], modifier_rank: int | None) -> Iterator[None]:
    """Collective. At the end the values of `modifier_rank` become every rank's. With none, all must have the same."""
    mesh = zero.mesh
    if modifier_rank is not None and not 0 <= modifier_rank < mesh.world_size:
        raise ConfigError(f"modifier_rank is {modifier_rank}, but the ranks are 0 to {mesh.world_size - 1}.")
    zero.keep_edits(params, pinned=False)
    nested = {source.sharded for source in zero.sources_of(params) if zero.mirrors.is_pinned(source)}
    with ExitStack() as stack:
        for sharded in params:
            if sharded in zero.weights:
                stack.enter_context(_pinned(zero, sharded, sharded in nested))
        watched = [sharded for sharded in params if modifier_rank is None and sharded not in nested]
        before = [digest(_values(zero, sharded)) for sharded in watched]
        yield
        if modifier_rank is None:
            edited = _edited_alike(zero, watched, before)
        else:
            edited = list(params)
            zero.keep_edits(params, pinned=False)
            for sharded in params:
                mesh.broadcast(_values(zero, sharded), modifier_rank, f"leaving GatheredParameters of {sharded.name}")
        if edited:
            for source in zero.sources_of(edited):
                _mirror(zero.mirrors, source).exposed = True
            with zero.changing(edited):  # which adopts them
                pass


@contextmanager
def _pinned(zero: Zero, sharded: ShardedParam, nested: bool) -> Iterator[None]:
    mirrors, source = zero.mirrors, zero.weights[sharded]
    if not nested:
        whole = assemble_logical(zero, sharded, sharded.working)  # on all ranks, though some may have a mirror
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


def _mirror(mirrors: Mirrors, source: WeightSource) -> Mirror:
    mirror = mirrors.of(source)
    assert mirror is not None
    return mirror


def _values(zero: Zero, sharded: ShardedParam) -> torch.Tensor:
    if sharded not in zero.weights:
        return sharded.param.data
    return _mirror(zero.mirrors, zero.weights[sharded]).tensor.data


def _edited_alike(zero: Zero, params: Sequence[ShardedParam], before: Sequence[int]) -> list[ShardedParam]:
    after = [digest(_values(zero, sharded)) for sharded in params]
    zero.mesh.barrier(f"leaving GatheredParameters of {len(params)} weights")
    reports = zero.mesh.lockstep.share(list(zip(before, after, strict=True)))
    edited = []
    for sharded, digests in zip(params, zip(*reports, strict=True), strict=True):
        if any(old != new for old, new in digests):
            if len({new for _, new in digests}) > 1:
                raise UsageError(
                    f"The ranks gave {sharded.name} different values inside GatheredParameters. Pass modifier_rank= to "
                    "keep one rank's, or make the same edit on all."
                )
            edited.append(sharded)
    return edited
