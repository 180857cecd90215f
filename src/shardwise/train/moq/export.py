"""Exports a model that trains quantized, with exactly the weights that it computes with."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.state_dict import as_stored, read_state_dict
from shardwise.errors import ConfigError, ModelError
from shardwise.export.model import ExportedModel, FetchQueue, LazyTensor, check_dtype
from shardwise.export.origin import Origin
from shardwise.export.publishing import export_model
from shardwise.export.sources.module import write_configs
from shardwise.export.writers.quantized import write_quantized
from shardwise.loading.merging import Merged, has_adapter_layers
from shardwise.materialize.precision import kept_in_float32
from shardwise.materialize.report import listing
from shardwise.policy.tree import unwrapped
from shardwise.quant.moq.packing import entry_for
from shardwise.storage import TensorSpec
from shardwise.storage.destination import Destination
from shardwise.storage.durable import writing
from shardwise.train.moq.control import MoQ
from shardwise.train.moq.weights import RoundedWeight
from shardwise.train.offload.swap import fetched
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero
from shardwise.train.zero.whole import assemble_logical

logger = logging.getLogger("shardwise")


class QuantizedExport:
    """Constructing it is collective. It rounds what the user has edited, and warns of what is not at its target."""

    def __init__(self, moq: MoQ, zero: Zero) -> None:
        self._moq, self._zero = moq, zero
        zero.keep_edits()
        if edited := self._on_any_rank(lambda weight: weight.edited or weight.adapter is not None):
            moq.refresh(edited)
        rounded = [weight for weight in moq.weights.values() if weight.grid is not None]
        self.packed = {weight.sharded: weight.grid for weight in rounded if weight.grid and not weight.float_share}
        self.has_begun = bool(rounded)
        if zero.mesh.rank == 0:
            _warn_of_floats(moq)
            _warn_of_widths(moq)

    def write(self, model: nn.Module, destination: Destination, dtype: torch.dtype | None, origin: Origin) -> None:
        """Collective. Rank 0 gathers and packs one tensor at a time."""
        check_dtype(dtype)
        if broken := [sharded.name for sharded in self._on_any_rank(_is_broken) if sharded in self.packed]:
            raise ModelError(
                f"{listing(broken)} hold NaN, or values too large for their steps, so they cannot be packed. Load an "
                "earlier checkpoint."
            )
        unfit = set(self._on_any_rank(_has_unfit_zeros))
        model, shard_of, fetch_whole = self._plain(model)
        state, kept = read_state_dict(model), kept_in_float32(model, dtype)
        if computed := list(as_stored(state.computed)):
            raise ModelError(
                f"A hook of the model's state_dict() computes {listing(computed)}, which MoQ cannot pack. Remove it."
            )
        first_keys = {held: key for key, held in reversed(state.held.items())}
        tensors = {logical_name(key): held for key, held in state.held.items() if first_keys[held] == key}
        wide = {id(held.tensor) for held in first_keys if held.names[0] in kept}
        queue = FetchQueue(lambda name: fetch_whole(tensors[name]))
        exported = ExportedModel({}, model, partial(write_configs, unwrapped(model), dtype))
        for name, held in tensors.items():
            tensor, sharded, fetch = held.tensor, shard_of(held), queue.add(name)
            if sharded in self.packed:
                grid, transposed = self.packed[sharded], self._moq.transposed.get(sharded)
                exported.tensors[name] = LazyTensor(*entry_for(grid, transposed, sharded not in unfit, fetch))
                continue
            casts = sharded is not None and tensor.is_floating_point() and id(tensor) not in wide
            cast = dtype if dtype is not None and casts else tensor.dtype
            shape = tuple(tensor.shape) if sharded is None else sharded.plain_shape
            exported.tensors[name] = LazyTensor(TensorSpec(shape, cast), fetch)
        exported.tensors |= {logical_name(key): LazyTensor.of(value) for key, value in as_stored(state.extra).items()}
        with queue:
            if self._zero.mesh.rank == 0:
                _check_folder(destination)
                exported.companions = origin.companions(model)
                export_model(exported, destination, write_quantized)

    def _plain(self, model: nn.Module) -> tuple[nn.Module, Callable[[Any], Any], Callable[[Any], Tensor]]:
        """The model with any adapters merged, and for each of its tensors the shards and a way to the whole."""
        params = self._zero.params
        if not has_adapter_layers(model):
            return model, lambda held: params.get(id(held.tensor)), lambda held: self._fetch(held.tensor)
        tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        shapes = {key: sharded.plain_shape for key, sharded in params.items()}
        merged = Merged(model, lambda name: self._fetch(tensors[name]), shapes, compute=self._zero.mesh.rank == 0)
        return (
            merged.model,
            lambda held: params.get(id(tensors.get(merged.source_of(held.names[0]) or ""))),
            lambda held: merged.fetch(held.names[0]),
        )

    def _fetch(self, tensor: Tensor) -> Tensor:
        """A weight that is to be packed comes unrounded: rounding it again gives the same codes on any mesh."""
        if (sharded := self._zero.params.get(id(tensor))) is None:
            return tensor.detach()
        kept = self._moq.weights[sharded].unrounded() if sharded in self.packed else sharded.working
        whole = assemble_logical(self._zero, sharded, kept)
        return whole.zero_() if sharded in self._zero.followers else whole  # its base has the adapter already

    def _on_any_rank(self, holds: Callable[[RoundedWeight], bool]) -> list[ShardedParam]:
        weights = self._moq.weights
        flags = torch.tensor([holds(weight) for weight in weights.values()], dtype=torch.int32, device="cpu")
        flags = self._zero.mesh.all_reduce(flags, "max")
        return [sharded for sharded, flag in zip(weights, flags.tolist(), strict=True) if flag]


def _is_broken(weight: RoundedWeight) -> bool:
    return not fetched(weight.sharded.working).isfinite().all()


def _has_unfit_zeros(weight: RoundedWeight) -> bool:
    """A `Packed` needs zero to be one of each group's values."""
    if weight.grid is None or weight.levels is None or (lowest := weight.levels.lowest) is None:
        return False
    unfit = (lowest > 0) | (lowest <= -(1 << weight.grid.bits))
    return any(unfit[patch.groups].any() for patch in weight.share.patches(unfit.device))


def _check_folder(destination: Destination) -> None:
    """Only `overwrite` removes a pickle, and readers would take it for the export."""
    with writing(destination.folder):
        found = next(destination.folder.glob("pytorch_model*.bin"), None)
    if found is not None and not (destination.overwrite and destination.other_model()):
        raise ConfigError(f"{found} exists, and transformers would take it for the export. Choose another folder.")


def _warn_of_floats(moq: MoQ) -> None:
    weights, schedule = moq.weights.values(), moq.schedule
    if waiting := [weight.name for weight in weights if weight.grid is None]:
        logger.warning(
            "The export has %s in floats: MoQ begins after update %d, and the run has done %d.",
            *(listing(waiting), moq.settings.offset, schedule.updates),
        )
    if blended := {weight.name: weight.float_share for weight in weights if weight.float_share}:
        logger.warning(
            "The export has %s in floats, as fp16_mixed_quantize still blends them with their unrounded values. They "
            "can be packed after %d more update(s) with no drop in width.",
            *(listing(list(blended)), -(-(max(blended.values()) - 1e-9) // (moq.settings.blending or 1))),
        )


def _warn_of_widths(moq: MoQ) -> None:
    if wider := moq.schedule.above_target():
        logger.warning(
            "MoQ has not reached target_bits for %s, so the export has up to %d bits there. Train longer, or shorten "
            "the period, which doubles with each bit.",
            *(listing(list(wider)), max(wider.values())),
        )
