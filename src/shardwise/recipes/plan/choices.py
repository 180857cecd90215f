"""The ways to run a model on some ranks, and the config of each."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any, Literal

from shardwise.config.schema import Recompute, StepSettings
from shardwise.layout import MeshShape
from shardwise.recipes.finetune.settings import Flags, resolve_settings
from shardwise.recipes.plan.hardware import Hardware

Place = Literal["none", "cpu", "nvme"]

_LARGEST_TENSOR_SIZE = 16  # that is tried unasked


@dataclass(frozen=True)
class Batching:
    tensor_size: int
    data_size: int
    micro_batch_size: int
    accumulation_steps: int

    @property
    def batch_size(self) -> int:
        return self.micro_batch_size * self.accumulation_steps * self.data_size


@dataclass(frozen=True)
class Choice(Batching):
    recompute: Recompute
    stage: int
    shard_size: int  # the data ranks that hold one copy of the state between them
    offload_optimizer: Place
    offload_param: Place

    @property
    def mesh_shape(self) -> MeshShape:
        return MeshShape.of(replica=self.data_size // self.shard_size, shard=self.shard_size, tensor=self.tensor_size)

    @property
    def uses_disk(self) -> bool:
        return "nvme" in (self.offload_optimizer, self.offload_param)

    def config(self, precision: str, nvme_path: str | None, step: StepSettings) -> dict[str, Any]:
        """It names no optimizer, so that `shardwise train` keeps its own schedule, and a script its own optimizer."""
        zero: dict[str, Any] = {"stage": self.stage}
        for key, place in ("offload_optimizer", self.offload_optimizer), ("offload_param", self.offload_param):
            if place != "none":
                zero[key] = {"device": place} | ({"nvme_path": nvme_path} if place == "nvme" else {})
        if self.shard_size < self.data_size:
            zero["mics_shard_size"] = self.shard_size
        config = {
            "train_batch_size": self.batch_size,
            "train_micro_batch_size_per_gpu": self.micro_batch_size,
            "gradient_accumulation_steps": self.accumulation_steps,
            "zero_optimization": zero,
        }
        if own := step.model_copy(update={"recompute": self.recompute}).model_dump(exclude_defaults=True):
            config["shardwise"] = own
        if self.tensor_size > 1:
            config["tensor_parallel"] = {"autotp_size": self.tensor_size}
        return config if precision == "fp32" else config | {precision: {"enabled": True}}


def tensor_sizes(hardware: Hardware) -> list[int]:
    """Those that keep a group on one host."""
    return [size for size in range(1, _LARGEST_TENSOR_SIZE + 1) if hardware.ranks_per_host % size == 0]


def batching(ranks: int, tensor_size: int, batch_size: int, micro_batch_size: int | None, seq_len: int) -> Batching:
    """As `shardwise train` cuts the batch, but with smaller micro-batches where those come out even."""
    flags = Flags(batch_size=batch_size, micro_batch_size=micro_batch_size, tp=tensor_size)
    data_size = ranks // tensor_size
    most, rows = resolve_settings(flags, ranks, seq_len, None).micro_batch_size, -(-batch_size // data_size)
    micro = next(size for size in range(min(most, rows), 0, -1) if rows % size == 0)
    return Batching(tensor_size, data_size, micro, rows // micro)


def choices(batch: Batching, recompute: Recompute, stages: list[int], hardware: Hardware) -> Iterator[Choice]:
    for stage in stages:
        for shard_size in _shard_sizes(batch, hardware) if stage else [batch.data_size]:
            for optimizer, param in _places(stage, hardware):
                yield Choice(*astuple(batch), recompute, stage, shard_size, optimizer, param)  # type: ignore[call-arg]


def _shard_sizes(batch: Batching, hardware: Hardware) -> list[int]:
    """All data ranks, or for hybrid sharding those of one host."""
    on_host, rest = divmod(hardware.ranks_per_host, batch.tensor_size)
    return [batch.data_size, *([on_host] if not rest and 1 < on_host < batch.data_size else [])]


def _places(stage: int, hardware: Hardware) -> Iterator[tuple[Place, Place]]:
    yield "none", "none"
    places: tuple[Place, ...] = ("cpu", "nvme") if hardware.on_gpu else ("nvme",)  # a CPU rank is in the host's memory
    for place in places:
        yield place, "none"
        if stage == 3:
            yield place, place
