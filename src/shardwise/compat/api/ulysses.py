"""DeepSpeed's Ulysses, as accelerate and Trainer call it: the loader cuts each batch, and the gradients add up."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.comm import get_mesh
from shardwise.compat.api import groups
from shardwise.errors import ConfigError, UsageError
from shardwise.layout import SEQUENCE, MeshShape, even_share


@dataclass(frozen=True)
class SequenceGroups:
    """The `mpu` that `initialize` takes."""

    shape: MeshShape
    disable_in_eval: bool
    attention: str | None

    def report_other_attention(self, model: Any) -> None:
        own = getattr(getattr(model, "config", None), "_attn_implementation", None)
        if own and self.attention not in (None, own) and get_mesh().rank == 0:
            logging.getLogger("shardwise").warning(
                "core_attn_implementation=%r has no effect: the model's own attention runs, which is %r. For another, "
                "load the model with attn_implementation.",
                self.attention,
                own,
            )

    def get_sequence_parallel_group(self) -> Any:
        return groups.group_of(groups.members(self.shape, SEQUENCE))

    def get_sequence_parallel_world_size(self) -> int:
        return self.shape.size(SEQUENCE)

    def get_sequence_parallel_rank(self) -> int:
        return self.shape.index(get_mesh().rank, SEQUENCE)


class UlyssesSPAttentionHF:
    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> SequenceGroups | None:
        """It only forms the groups. `initialize` takes over the model's own attention, for rows of any length."""
        size, ranks = sequence_parallel_size, get_mesh().world_size
        if size < 1 or ranks % size:
            raise ConfigError(
                f"sequence_parallel_size is {size}, which does not divide {ranks} rank(s). Use a divisor."
            )
        groups.follow(shape := MeshShape.of(shard=ranks // size, sequence=size))
        return SequenceGroups(shape, disable_in_eval, core_attn_implementation) if size > 1 else None


class UlyssesSPDataLoaderAdapter:
    """Each rank reads a batch of its own. All of them then come in turn, cut to this rank's tokens."""

    def __init__(self, dl: Any, sp_rank: int, sp_group: Any, sp_world_size: int, device: Any = None) -> None:
        self.dl, self.sp_rank, self.sp_group, self.sp_world_size = dl, sp_rank, sp_group, sp_world_size
        self._batches: Iterator[dict[str, Any]] | None = None

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for own in self.dl:
            batches: list[Any] = [None] * self.sp_world_size
            on_host = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in own.items()}
            dist.all_gather_object(batches, on_host, self.sp_group)
            yield from map(self._cut, batches)

    def __next__(self) -> dict[str, Any]:
        self._batches = self._batches or iter(self)
        if (batch := next(self._batches, None)) is None:
            self._batches = None
            raise StopIteration
        return batch

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dl, "set_epoch"):
            self.dl.set_epoch(epoch)

    def _cut(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        batch, (rows, length) = dict(whole), whole["input_ids"].shape
        if length < self.sp_world_size:
            raise UsageError(f"Rows of {length} token(s) cannot be cut for {self.sp_world_size} ranks. Pad them.")
        batch.setdefault("position_ids", torch.arange(length).repeat(rows, 1))
        if "labels" in batch:  # or each cut would lose the target at its edge
            batch["shift_labels"] = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
        own = slice(*even_share(length, self.sp_world_size, self.sp_rank))
        return {
            name: value[:, own].contiguous() if isinstance(value, Tensor) and value.shape[1:2] == (length,) else value
            for name, value in batch.items()
        }
