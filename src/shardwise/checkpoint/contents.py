"""What an opened checkpoint holds, whatever its format. It knows no engine, model or process group.

Readers implement `Checkpoint`, and `opening.open_checkpoint` chooses among them.
"""

from __future__ import annotations

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import torch

from shardwise.errors import CheckpointError
from shardwise.layout import Box, Piece, Shape
from shardwise.storage.location import Location

Kind = Literal["weight", "buffer", "state"]


class DamageError(CheckpointError):
    """A file is not as it was written. Only this error lets automatic resume go on to an older checkpoint."""

    @classmethod
    def of(cls, path: Location, cause: str) -> DamageError:
        return cls(f"{path} is damaged: {cause}. Restore the file, or load another tag.")


class Key(NamedTuple):
    """A logical tensor. Of tied names only one has a key; `RunState.ties` leads to it."""

    kind: Kind
    name: str  # as in the model's `state_dict()`
    state: str = ""  # for elementwise optimizer state, its key, such as "exp_avg"

    def __str__(self) -> str:
        return f"{self.state} of {self.name}" if self.state else self.name


class StoredSpec(NamedTuple):
    """A logical tensor as the checkpoint has it."""

    shape: Shape
    dtype: torch.dtype
    flat: bool = False  # stored as one row of elements; only the model knows the real shape
    vocabulary: bool = False  # the last rows are padding or lack it, so a model may have more or fewer

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def fits(self, shape: Shape) -> bool:
        """Whether it can fill a model's tensor of this shape."""
        if self.flat:
            return math.prod(shape) == math.prod(self.shape)
        if self.vocabulary and shape and self.shape:
            return shape[1:] == self.shape[1:]
        return shape == self.shape


@dataclass
class OptimizerGroup:
    """One of the optimizer's parameter groups."""

    members: list[str]
    options: dict[str, Any]  # as in `param_groups`, less "params"; "lr" is that of the next update


@dataclass
class RankState:
    """What can differ from rank to rank."""

    random: dict[str, Any] = field(default_factory=dict)  # by generator: "torch", "cuda", "python", "numpy"
    client_state: dict[str, Any] | None = None  # None: the same as `RunState.client_state`
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)  # only those that differ from the stored ones


@dataclass
class ExportStep:
    """Some of the model's tensors, and the keys that they become in a Hugging Face file."""

    inputs: list[str]  # names in the model; a tied one is found through `RunState.ties`
    outputs: list[str]
    converter: dict[str, Any] | None = None  # None: one tensor, renamed at most. Else see `steps.run_step`


@dataclass
class HuggingFaceModel:
    """Enough to write a Hugging Face folder without the model."""

    config: dict[str, Any]  # the content of config.json
    generation_config: dict[str, Any] | None = None
    export: list[ExportStep] = field(default_factory=list)  # what no step names stays out of the files


@dataclass
class SavedAdapter:
    """Enough to write a PEFT adapter's folder without the model."""

    config: dict[str, Any]  # the content of adapter_config.json
    tensors: dict[str, str]  # by key in its file, the name of a stored weight or buffer


@dataclass
class RunState:
    """All but the logical tensors. What a format lacks stays empty or None."""

    run_id: str | None = None  # a resume inherits it
    health: dict[str, Any] | None = None  # the fields of a `Health`
    ties: dict[str, str] = field(default_factory=dict)  # another name of a weight or buffer: the name in its key
    frozen: list[str] = field(default_factory=list)  # weights that were not trained, whether stored or not
    excluded: list[str] = field(default_factory=list)  # those of them that `exclude_frozen_parameters` left out
    extra_state: dict[str, Any] = field(default_factory=dict)  # by module, what its `get_extra_state()` gave
    # Only if hooks change the `state_dict()`: by key, its tensor's name, or None for a value that a hook computes.
    state_dict_keys: dict[str, str | None] | None = None
    global_steps: int = 0
    global_samples: int = 0
    skipped_steps: int = 0
    micro_steps: int | None = None
    batch_size: int | None = None  # of the next update
    configured_batch_size: int | None = None  # another, if the script has called `set_train_batch_size`
    optimizer: str | None = None  # the class's own name, such as "AdamW"
    unread_optimizer: str | None = None  # why the optimizer's state, which the files have, is not here
    groups: list[OptimizerGroup] = field(default_factory=list)
    configured: dict[str, Any] | None = None  # "groups" and "scheduler", as they were when the engine was made
    scalars: dict[str, dict[str, Any]] = field(default_factory=dict)  # by weight, state such as {"step": 3}
    common_state: dict[Any, Any] | None = None  # what the optimizer's `state` has under keys that are no weights
    scheduler: dict[str, Any] | None = None  # its `state_dict()`
    scheduler_class: str | None = None
    loss_scale: dict[str, Any] | None = None  # "scale", "patience", "clean_steps"
    data: dict[str, Any] | None = None  # the loader's `state_dict()`
    moq: dict[str, Any] | None = None  # the quantization schedule's `state_dict()`; the weights are not rounded
    client_state: dict[str, Any] = field(default_factory=dict)  # rank 0's
    ranks: Sequence[RankState] = ()  # by rank; a reader may fetch each on demand
    equal_random: list[str] = field(default_factory=list)  # the generators that were in one state on all data ranks
    huggingface: HuggingFaceModel | None = None
    adapters: dict[str, SavedAdapter] = field(default_factory=dict)  # by name
    base_config: dict[str, Any] | None = None  # with adapters, the config.json of the model that they are on
    origin: str | None = None  # the folder, or the hub id and commit, that the run's first weights came from
    unused: list[str] = field(default_factory=list)  # the keys of tensors there that the model has no place for
    # How the run was laid out.
    data_size: int | None = None
    tensor_size: int | None = None
    sequence_size: int | None = None
    expert_size: int | None = None
    stage: int | None = None
    precision: str | None = None  # "fp32", "bf16" or "fp16"

    @property
    def holds_unrounded_weights(self) -> bool:
        """Whether training computed with other weights than the stored ones, as MoQ rounded them."""
        weights = self.moq.get("weights") if isinstance(self.moq, dict) else None
        return isinstance(weights, dict) and any(isinstance(w, dict) and w.get("steps") for w in weights.values())


class Checkpoint(ABC):
    """An opened checkpoint. Every method raises `CheckpointError`, naming the file, for what is missing or damaged."""

    path: Location  # the tag's folder
    format: str  # for people to read, such as "shardwise 1"
    tensors: dict[Key, StoredSpec]  # weights in the model's order
    run: RunState
    saved_at: int | None = None  # as in our manifest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def keys_by_name(self) -> dict[str, Key]:
        """Of the weights and buffers."""
        return {key.name: key for key in self.tensors if key.kind != "state"}

    def warn_of_unrounded(self) -> None:
        if self.run.holds_unrounded_weights:
            logging.getLogger("shardwise").warning(
                "%s is from a MoQ run. These are its unrounded weights, and not the quantized ones that training "
                "computed with. For those, load it into an engine with the run's config and call engine.export.",
                self.path,
            )

    def read(self, key: Key, shape: Shape | None = None) -> torch.Tensor:
        """A whole tensor on the CPU, in its stored dtype, and in its stored shape unless the model's is given."""
        stored = self.tensors[key]
        whole = Box.whole(stored.shape if shape is None else shape)
        out = torch.empty(whole.shape, dtype=stored.dtype, device="cpu")
        self.read_into(key, [Piece(whole, whole)], out, whole.shape)
        return out

    def read_into(self, key: Key, pieces: Iterable[Piece], out: torch.Tensor, shape: Shape | None = None) -> None:
        """`out[piece.local.slices] = tensor[piece.logical.slices]`, for an `out` of any dtype and device.

        `shape` is the tensor's shape in the model. Rows of a vocabulary that the checkpoint lacks become zero.
        """
        stored = self.tensors[key]
        shape = stored.shape if shape is None else shape
        if not stored.fits(shape):
            raise CheckpointError(f"{key} has the shape {stored.shape} in {self.path}, which cannot fill {shape}.")
        held, out = Box.whole(shape if stored.flat else stored.shape), out.detach()
        for piece in pieces:
            box = held.meet(piece.logical)
            if box != piece.logical:
                out[piece.local.slices].zero_()
            if box is not None:
                self.read_box(key, held.shape, box, out[box.carried(piece.logical, piece.local).slices])

    @abstractmethod
    def read_box(self, key: Key, shape: Shape, box: Box, out: torch.Tensor) -> None:
        """`out[...] = tensor.view(shape)[box.slices]`, for an `out` of any dtype, device and strides.

        The box is inside `shape` and not empty. `shape` is the stored one unless the tensor is flat.
        """

    @abstractmethod
    def verify(self, progress: Callable[[int, int], None] | None = None) -> None:
        """Reads and checks every byte that the format lets us check. `progress` gets (bytes done, bytes in all)."""

    def check_share(self, rank: int, ranks: int) -> None:  # noqa: B027
        """Checks what reads do not, in this rank's share of the files, so that all ranks together check all."""

    @abstractmethod
    def close(self) -> None: ...


class CheckpointView(Checkpoint):
    """Another checkpoint, which it takes over, with a `read_box` of the subclass's."""

    def __init__(self, source: Checkpoint) -> None:
        self.source = source
        self.path, self.format, self.tensors, self.run = source.path, source.format, source.tensors, source.run

    def verify(self, progress: Callable[[int, int], None] | None = None) -> None:
        self.source.verify(progress)

    def close(self) -> None:
        self.source.close()
