"""Derives each rank's working copy of a weight from its master, by rounding it to a grid that all ranks share."""

from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.kernels.digest import digest
from shardwise.quant.moq.grid import Levels, MoqGrid, Reduction
from shardwise.quant.moq.groups import Groups, Patch, ShardGroups
from shardwise.train.moq.adapters import FoldedAdapter
from shardwise.train.offload.swap import editing, fetched
from shardwise.train.zero.params import ShardedParam

_BATCH = 1 << 26  # values whose statistics travel together; their masters are read again right afterwards


class RoundedWeight:
    """A parameter's `rounding`. It keeps the levels, so that it can tell the user's edits from its own values."""

    def __init__(self, name: str, sharded: ShardedParam, groups: Groups) -> None:
        self.name, self.sharded = name, sharded
        self.share = ShardGroups(groups, sharded.layout.pieces(sharded.rank), sharded.layout.shard_shape(sharded.rank))
        self.is_split = False  # whether any rank has only a part of a group
        self.grid: MoqGrid | None = None  # None: the working copy is a plain cast
        self.levels: Levels | None = None  # of the groups in `share.span`
        self.float_share = 0.0
        self.edited = False  # whether this rank's part may have been, since it was rounded
        self.adapter: FoldedAdapter | None = None  # once it is in the working copy
        self._digest: int | None = None

    def unrounded(self) -> Tensor:
        """The kept part, with its adapter."""
        master = fetched(self.sharded.precise)
        return master if self.adapter is None else master + self.adapter.update()

    def fit(self, grid: MoqGrid) -> Generator[Reduction, None, Levels]:
        def values() -> Iterator[tuple[Tensor, Tensor]]:
            master = self.unrounded()  # for each pass, so that only one offloaded master is held at a time
            for patch in self.share.patches(master.device, primary_only=self.is_split):
                yield patch.view(master).float(), patch.groups

        span = self.share.span
        return grid.fit(values, span.stop - span.start, self.sharded.working.device)

    def write(self, grid: MoqGrid | None, levels: Levels | None, float_share: float) -> None:
        self.grid, self.levels, self.float_share, self.edited = grid, levels, float_share, False
        master, cut = self.unrounded(), self.sharded.layout.cut
        with editing(self.sharded.working, reads=cut is not None and cut.pad_to is not None) as working:
            for patch in self.share.patches(working.device):
                patch.view(working).copy_(self._derived(patch.view(master), patch))
            self._digest = _digest(working)

    @torch.no_grad()
    def adopt_edits(self, edited: Tensor) -> None:
        edited = fetched(edited).contiguous()
        if (found := _digest(edited)) is not None and found == self._digest:
            return
        self._digest, self.edited = found, True
        update = None if self.adapter is None else self.adapter.update()
        with editing(self.sharded.precise) as master:
            for patch in self.share.patches(edited.device):
                theirs, kept = patch.view(edited), patch.view(master)
                ours = self._derived(kept if update is None else kept + patch.view(update), patch).to(edited.dtype)
                is_ours = (theirs == ours) | (theirs.isnan() & ours.isnan())
                kept.copy_(torch.where(is_ours, kept, theirs if update is None else theirs - patch.view(update)))

    def _derived(self, master: Tensor, patch: Patch) -> Tensor:
        if self.grid is None or self.levels is None:
            return master
        master = master.float()
        rounded = self.grid.multiples(master, patch, self.levels).mul_(self.levels.step[patch.groups])
        # Not `lerp`, whose vector and scalar loops may round differently.
        return rounded.mul_(1 - self.float_share).add_(master * self.float_share) if self.float_share else rounded


def round_together(mesh: Mesh, jobs: Sequence[tuple[RoundedWeight, MoqGrid | None, float]]) -> None:
    """Collective. Each job is a weight, its grid, and the share of the unrounded weight."""
    batch, size = [], 0
    for weight, grid, float_share in jobs:
        if grid is None:
            weight.write(None, None, 0.0)
        elif not weight.is_split:
            _run(None, [(weight, grid, float_share)])
        else:
            batch.append((weight, grid, float_share))
            size += torch.Size(grid.groups.shape).numel()
            if size >= _BATCH:
                _run(mesh, batch)
                batch, size = [], 0
    _run(mesh, batch)


def _run(mesh: Mesh | None, jobs: Sequence[tuple[RoundedWeight, MoqGrid, float]]) -> None:
    """Fits the grids side by side, so that one collective serves a round of them all."""
    fitting = {job: job[0].fit(job[1]) for job in jobs}
    while fitting:
        asked: dict[RoundedWeight, Reduction] = {}
        for job in list(fitting):
            weight, grid, float_share = job
            try:
                asked[weight] = next(fitting[job])
            except StopIteration as done:
                weight.write(grid, done.value, float_share)
                del fitting[job]
        if asked and mesh is not None:
            _reduce(mesh, asked)


def _reduce(mesh: Mesh, asked: dict[RoundedWeight, Reduction]) -> None:
    like, op = next(iter(asked.values()))
    counts = [weight.share.groups.count for weight in asked]
    everything = like.new_full((2, sum(counts)), -torch.inf if op == "max" else 0)
    places = [part[:, weight.share.span] for weight, part in zip(asked, everything.split(counts, 1), strict=True)]
    for place, (own, _) in zip(places, asked.values(), strict=True):
        place.copy_(own.nan_to_num(torch.inf, torch.inf, -torch.inf) if op == "max" else own)  # a backend may drop NaN
    mesh.all_reduce(everything, op)
    for place, (own, _) in zip(places, asked.values(), strict=True):
        own.copy_(place)


def _digest(values: Tensor) -> int | None:
    """Far cheaper than rounding again. None on a GPU, where it would wait for the device."""
    return digest(values) if values.is_cpu else None
