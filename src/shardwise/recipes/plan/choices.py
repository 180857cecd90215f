"""The ways to run a model on some ranks, and the config of each."""

import itertools
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any, Literal

from shardwise.config.schema import Recompute, StepSettings
from shardwise.layout import MeshShape
from shardwise.recipes.finetune.settings import Flags, resolve_settings
from shardwise.recipes.plan.hardware import Hardware

Place = Literal["none", "cpu", "nvme"]

_LARGEST_TENSOR_SIZE = 16  # that is tried unasked
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_FEWEST_TOKENS = 4096  # of a row, that a sequence rank is left with unasked


@dataclass(frozen=True)
class Splits:
    tensor_size: int = 1
    sequence_size: int = 1
    expert_size: int = 1

    def __str__(self) -> str:
        sizes = zip(("tensor", "sequence", "expert"), astuple(self), strict=False)
        return " with ".join(f"{name} size {size}" for name, size in sizes if size > 1)


@dataclass(frozen=True)
class Batching:
    tensor_size: int
    sequence_size: int
    expert_size: int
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
        return MeshShape.of(
            replica=self.data_size // self.shard_size,
            shard=self.shard_size,
            sequence=self.sequence_size,
            tensor=self.tensor_size,
        )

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
            zero["mics_shard_size"] = self.shard_size * self.sequence_size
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
        if self.sequence_size > 1:
            config["sequence_parallel_size"] = self.sequence_size
        if self.expert_size > 1:
            config["expert_parallel"] = {"enabled": True, "autoep_size": self.expert_size}
        return config if precision == "fp32" else config | {precision: {"enabled": True}}


def splits_to_try(hardware: Hardware, config: Any, seq_len: int, flags: Flags) -> list[Splits]:
    """A tensor group stays on one host, and unasked it goes with neither of the other two."""
    text, ranks, on_host = config.get_text_config(), hardware.ranks, hardware.ranks_per_host
    heads = getattr(text, "num_attention_heads", None)
    experts = next((count for name in _EXPERT_COUNTS if type(count := getattr(text, name, None)) is int), 0)
    found = []
    for tensor in [flags.tp] if flags.tp else _divisors(on_host, _LARGEST_TENSOR_SIZE):
        left, is_free = ranks // tensor, tensor == (flags.tp or 1)
        most = min(heads if type(heads) is int else 1, seq_len // _FEWEST_TOKENS)
        sequence_sizes = [flags.sp] if flags.sp else _divisors(left, max(1, most) if is_free else 1)
        sizes = _divisors(left, max(1, experts) if is_free else 1)
        within_host = max(size for size in sizes if on_host % (size * tensor) == 0 or size == 1)
        expert_sizes = [flags.ep] if flags.ep else sorted({1, within_host, sizes[-1]})
        pairs = itertools.product(sequence_sizes, expert_sizes)
        found += [Splits(tensor, *pair) for pair in pairs if left % pair[0] == left % pair[1] == 0]
    return found


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


def batching(ranks: int, splits: Splits, batch_size: int, micro_batch_size: int | None, seq_len: int) -> Batching:
    """As `shardwise train` cuts the batch, but with smaller micro-batches where those come out even."""
    tensor, sequence, expert = astuple(splits)
    flags = Flags(batch_size=batch_size, micro_batch_size=micro_batch_size, tp=tensor, sp=sequence, ep=expert)
    most, data_size = resolve_settings(flags, ranks, seq_len, None).micro_batch_size, ranks // (tensor * sequence)
    rows = -(-batch_size // data_size)
    micro = next(size for size in range(min(most, rows), 0, -1) if rows % size == 0)
    return Batching(tensor, sequence, expert, data_size, micro, rows // micro)


def choices(batch: Batching, recompute: Recompute, stages: list[int], hardware: Hardware) -> Iterator[Choice]:
    for stage in stages:
        for shard_size in _shard_sizes(batch, hardware) if stage else [batch.data_size]:
            for optimizer, param in _places(stage, hardware):
                yield Choice(*astuple(batch), recompute, stage, shard_size, optimizer, param)  # type: ignore[call-arg]


def _shard_sizes(batch: Batching, hardware: Hardware) -> list[int]:
    """All data ranks, or for hybrid sharding those of one host."""
    on_host, rest = divmod(hardware.ranks_per_host, batch.tensor_size * batch.sequence_size)
    shards = on_host * batch.sequence_size
    fits = not rest and shards > 1 and max(shards, batch.expert_size) % min(shards, batch.expert_size) == 0
    return [batch.data_size, *([on_host] if fits and on_host < batch.data_size else [])]


def _places(stage: int, hardware: Hardware) -> Iterator[tuple[Place, Place]]:
    yield "none", "none"
    places: tuple[Place, ...] = ("cpu", "nvme") if hardware.on_gpu else ("nvme",)  # a CPU rank is in the host's memory
    for place in places:
        yield place, "none"
        if stage == 3:
            yield place, place
