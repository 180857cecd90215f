"""The files of Megatron's tensor-parallel ranks, read as the whole tensors that they are slices of."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from shardwise.checkpoint.deepspeed.folders import find_tag_folder, is_deepspeed_checkpoint
from shardwise.checkpoint.folder import has_our_files
from shardwise.checkpoint.opening import candidates
from shardwise.errors import ModelError
from shardwise.layout import Box, Shape
from shardwise.loading.megatron.ranks import VERSION_KEY, argument, check_ranks, version_of
from shardwise.loading.megatron.slicing import IndexRun, Slicing, runs_by_rank, slicings
from shardwise.materialize.adapters import without_adapters
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.pretrained import name_in_model
from shardwise.policy import Policy
from shardwise.storage import Tensors, TensorSpec
from shardwise.storage.statefile import StateFile
from shardwise.storage.tensorfile import Extent
from shardwise.storage.torchfile import StoredTensor, TorchFile

_FUSED = re.compile(r"key_value\.(weight|bias)$")
_VOCABULARY_UNIT = 128  # by default Megatron pads each rank's rows to a multiple of this


def saved_by_megatron(folder: Path) -> list[Path]:
    """The ranks' files, if this is a folder that Megatron had DeepSpeed save."""
    tag = next(candidates(folder, None)).tag
    if has_our_files(folder / (tag or "")) or not is_deepspeed_checkpoint(folder, tag):
        return []
    files = sorted(find_tag_folder(folder, tag).glob("mp_rank_*_model_states.pt"), key=lambda p: (len(p.name), p.name))
    content = TorchFile(files[0]).content if files else None
    return files if isinstance(content, dict) and VERSION_KEY in content else []


class MegatronFiles(Tensors):
    def __init__(
        self, path: Path, files: Sequence[StateFile], version: float | None, model: nn.Module, policy: Policy | None
    ) -> None:
        self.path, self._first, self.specs = path, files[0], {}
        self._slices: dict[str, list[StoredTensor]] = {}
        self._runs: dict[str, tuple[int, list[list[IndexRun]]]] = {}  # of the sliced ones, with their dimension
        check_ranks(files)
        base = without_adapters(model, model_tensors(model))
        params = {name: slot.tensor for slot in base.tensors.values() for name in slot.saved_names}
        version = version_of(files[0], version)
        by_id = slicings(model, policy, len(files), version)
        for key in self._first.tensors:
            name = name_in_model(key, params, base.model, policy)
            if name in self._slices:
                raise ModelError(f"{self._first.path} holds {name} twice, under different names. Remove one of them.")
            self._slices[name] = [file.tensors[key] for file in files]
        self.as_in_model = [name for name in self._slices if name in params]
        sliced = {name: by_id[id(params[name])] for name in self.as_in_model if id(params[name]) in by_id}
        self._turn_like_model(sliced, params)
        for name, slices in self._slices.items():
            if version < 2 and name in params and _FUSED.search(name) and not (name in sliced and sliced[name].heads):
                raise ModelError(
                    f"In Megatron's version {version:g}, the rows of {name} have an order of their own, and the policy "
                    "does not say which the model has. Declare that attention, with its layout."
                )
            if name in sliced:
                self._join(name, sliced[name], tuple(params[name].shape))
            elif name in params and len({each.shape for each in slices}) > 1:
                raise self._misfit(name, "The policy does not split it, so every rank must have it whole.")
            else:
                self.specs[name] = slices[0].spec

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if name not in self._runs:
            self._slices[name][0].read_into(box, out)
            return
        dim, by_rank = self._runs[name]
        for tensor, runs in zip(self._slices[name], by_rank, strict=False):
            for run in runs:
                first, end = max(run.at, box.start[dim]), min(run.at + run.length, box.stop[dim])
                if first < end:
                    part = out.narrow(dim, first - box.start[dim], end - first)
                    _along(tensor, dim, run).read_into(box.along(dim, first - run.at, end - run.at), part)

    def _turn_like_model(self, sliced: dict[str, Slicing], params: dict[str, torch.Tensor]) -> None:
        """Megatron stores [out, in]. A square slice does not show whether these do, so all decide together."""
        uncut = {n: 1 - s.dim for n, s in sliced.items() if s.transposed and len(self._slices[n][0].shape) == 2}
        if any(self._slices[name][0].shape[dim] != params[name].shape[dim] for name, dim in uncut.items()):
            self._slices |= {name: list(map(_transposed, self._slices[name])) for name in uncut}

    def _join(self, name: str, slicing: Slicing, shape: Shape) -> None:
        slices, dim = self._slices[name], slicing.dim
        if slicing.heads and (heads := argument(self._first, "num_attention_heads")) not in (None, slicing.heads):
            raise ModelError(
                f"{self._first.path} has {heads} heads in {name}, and the model {slicing.heads}. "
                "Build the model as it was trained."
            )
        if all(each.shape == shape for each in slices):
            slices = slices[:1]
        fits = all(len(each.shape) == len(shape) and _resized(each.shape, dim, shape[dim]) == shape for each in slices)
        lengths = [each.shape[dim] for each in slices] if fits else []
        unit = argument(self._first, "make_vocab_size_divisible_by") or _VOCABULARY_UNIT
        by_rank = runs_by_rank(slicing, lengths)
        if by_rank is None or sum(lengths) - shape[dim] >= unit * len(slices):
            raise self._misfit(name, f"Joined along dimension {dim}, they do not give the model's {list(shape)}.")
        self._runs[name], self.specs[name] = (dim, by_rank), TensorSpec(shape, slices[0].spec.dtype)
        if any(not each.spec.dtype.is_floating_point for each in slices):
            raise self._misfit(name, "They are not floating-point.")

    def _misfit(self, name: str, cause: str) -> ModelError:
        shapes = ", ".join(str(list(each.shape)) for each in self._slices[name])
        return ModelError(
            f"The slices of {name} in {self.path} are {shapes}. {cause} "
            "List the files of all ranks, and build the model as it was trained."
        )


def _resized(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def _transposed(tensor: StoredTensor) -> StoredTensor:
    spec, extent = TensorSpec(tensor.shape[::-1], tensor.spec.dtype), tensor.extent
    return StoredTensor(tensor.path, spec, replace(extent, strides=extent.strides[::-1]))


def _along(tensor: StoredTensor, dim: int, run: IndexRun) -> StoredTensor:
    """A view of the run's indices alone."""
    dtype, strides = tensor.spec.dtype, tensor.extent.strides
    offset = tensor.extent.offset + run.start * strides[dim] * dtype.itemsize
    extent = Extent(offset, _resized(strides, dim, strides[dim] * run.step))
    return StoredTensor(tensor.path, TensorSpec(_resized(tensor.shape, dim, run.length), dtype), extent)
