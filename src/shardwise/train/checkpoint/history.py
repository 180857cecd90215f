"""What saves, loads and exports must know of an engine's past, and whether its run is still healthy."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, Key
from shardwise.checkpoint.folder import new_save_id
from shardwise.checkpoint.health import NOT_FINITE, Health
from shardwise.checkpoint.ownership import run_of
from shardwise.errors import CheckpointError, ShardwiseError
from shardwise.export.origin import Origin
from shardwise.storage.location import Location
from shardwise.train.offload.swap import fetched
from shardwise.train.offload.tensor import Offloaded
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero


@dataclass
class History:
    configured: dict[str, Any] = field(default_factory=dict)  # the hyperparameters that it was made with
    origin: Origin = field(default_factory=Origin)
    run_ids: list[str] = field(default_factory=lambda: [new_save_id()])  # the last is the present one. Rank 0's count
    state_dicts: set[Path] = field(default_factory=set)  # the files of `save_16bit_model`
    skipped_in_a_row: int = 0
    loss: torch.Tensor | None = None  # under fp16, the last one that was scaled
    losses: deque[torch.Tensor] = field(default_factory=lambda: deque(maxlen=8))  # the last given to `backward`
    updated: set[ShardedParam] = field(default_factory=set)  # weights that training has moved, here or before a load
    resumed_from: tuple[Location, int] | None = (
        None  # the last load's folder and `saved_at`, until a save there records it
    )

    def note_update(self, params: Iterable[ShardedParam]) -> None:
        self.updated.update(params)
        self.skipped_in_a_row = 0

    def note_load(
        self, checkpoint: Checkpoint, keys: Mapping[ShardedParam, Key], same_model: bool, resumed: bool
    ) -> None:
        """`keys` are those of the weights that were loaded."""
        run, frozen = checkpoint.run, set(checkpoint.run.frozen)
        self.updated -= keys.keys()
        self.updated |= {sharded for sharded, key in keys.items() if key.name not in frozen}
        self.skipped_in_a_row, self.loss = Health.read(run.health).failed_updates, None
        self.losses.clear()
        if same_model and self.origin.name is None:
            self.origin = Origin(run.origin, run.unused)
        if resumed:
            if same_model:  # anything else only starts from the checkpoint, and is a run of its own
                self.run_ids.append(run_of(checkpoint))
            saved_at = checkpoint.saved_at
            self.resumed_from = None if saved_at is None else (checkpoint.path.resolve().parent, saved_at)


def measure_health(zero: Zero, history: History) -> Health:
    """Collective."""
    extremes = [torch.zeros((), dtype=torch.float32, device=zero.mesh.device)]
    for sharded in zero.params.values():
        if sharded.trained and sharded.precise.numel():
            values = _sample(sharded.precise)
            extremes += torch.aminmax(torch.view_as_real(values) if values.is_complex() else values)
    largest = torch.stack(extremes).abs().max().item()
    only_overflow = history.loss is not None and bool(history.loss.isfinite())
    own = [largest if math.isfinite(largest) else NOT_FINITE, 0 if only_overflow else history.skipped_in_a_row]
    sizes, failures, losses = zip(*zero.mesh.share([*own, [loss.item() for loss in history.losses]]), strict=True)
    finite = [loss for each in losses for loss in each if math.isfinite(loss)]
    return Health(max(sizes), max(failures), statistics.fmean(finite) if finite else None)


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """Of an offloaded weight only the start, or a save would read all twice. A diverging update moves every row."""
    try:
        return fetched(weight.view(-1)[: 1 << 16]) if isinstance(weight, Offloaded) else weight.detach()
    except ShardwiseError as error:
        raise CheckpointError(str(error)) from error
