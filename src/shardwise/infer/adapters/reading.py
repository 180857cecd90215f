"""Reads this rank's cuts of an adapter in PEFT's format. A missing, surplus or misshapen tensor is an error."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.errors import ModelError
from shardwise.infer.adapters.adapter import LayerUpdate, LoadedAdapter, Replacement, tied_parameters
from shardwise.infer.adapters.config import MERGE_FIRST, AdapterConfig, parse_adapter_config
from shardwise.kernels import wide_dtype
from shardwise.layout import Cut, Layout, MeshShape, Shape
from shardwise.loading.adapters import open_adapter
from shardwise.materialize.adapters import unwrapped
from shardwise.materialize.report import sentences
from shardwise.models.source import AdapterFiles
from shardwise.nn.frozen import Frozen
from shardwise.nn.low_rank import LowRank
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.policy.tree import conv1d_class
from shardwise.storage import Tensors
from shardwise.storage.tensorfile import bytes_of
from shardwise.torch_internals import buffers_of, parameters_of

_FACTORS = {False: ("lora_A.weight", "lora_B.weight"), True: ("lora_embedding_A", "lora_embedding_B")}
_FACTOR = re.compile(r"(?P<layer>.+)\.lora_([AB]\.weight|embedding_[AB])")


def read_adapter(
    source: AdapterFiles, model: nn.Module, split: TensorParallel, group: Group
) -> tuple[LoadedAdapter, int]:
    """The adapter, not yet active, and a digest of all that the ranks have in common. It changes nothing."""
    path, (options, files) = source.path, open_adapter(source, model)
    with files:
        reading = _Reading(files, parse_adapter_config(options, source.config_file), model, split, group)
        adapter = LoadedAdapter(list(reading.updates()), list(reading.replacements()))
        reading.raise_faults(path)
    if not adapter.updates and not adapter.replacements:
        raise ModelError(f"{path} holds no tensors. Save or download the adapter again.")
    return adapter, reading.digest.intdigest()


class _Reading:
    def __init__(
        self, files: Tensors, config: AdapterConfig, model: nn.Module, split: TensorParallel, group: Group
    ) -> None:
        self._files, self._config, self._split, self._group = files, config, split, group
        self._modules, self._tied = dict(_plain_modules(model)), tied_parameters(model)
        self._unread = {key.removeprefix("base_model.model.").replace(".base_layer.", "."): key for key in files.specs}
        self._missing: list[str] = []
        self._misshapen: list[str] = []
        self.digest = xxhash.xxh3_64(repr(sorted(files.specs.items())).encode())

    def updates(self) -> Iterator[LayerUpdate]:
        stored = {found["layer"] for name in self._unread if (found := _FACTOR.fullmatch(name))}
        for name, layer in self._modules.items():
            targeted = self._config.targets(name)
            follows_tie = self._config.ensure_weight_tying and id(parameters_of(layer).get("weight")) in self._tied
            if not (name in stored if targeted is None or follows_tie else targeted):
                continue
            if not isinstance(layer, nn.Linear | nn.Embedding | Frozen) and conv1d_class(layer) is None:
                raise ModelError(
                    f"The adapter targets {name}, a {type(layer).__name__}, but only linear layers and embeddings are "
                    f"supported. {MERGE_FIRST}"
                )
            if (update := self._update(name, layer)) is not None:
                yield update

    def replacements(self) -> Iterator[Replacement]:
        """Trained biases, `modules_to_save` and saved embeddings."""
        in_place: dict[int, Replacement] = {}
        for module_name, module in self._modules.items():
            is_copy = self._config.saves(module_name)
            for attribute, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
                name = f"{module_name}.{attribute}".lstrip(".")
                required = is_copy and attribute in parameters_of(module)
                if tensor is None or not (name in self._unread or required):
                    continue
                values = self._read(name, self._logical_shape(tensor), self._split.cut_of(tensor), tensor, tensor.dtype)
                if values is None:
                    continue
                if is_copy and id(tensor) in self._tied and not self._config.ensure_weight_tying:
                    yield Replacement(module, attribute, nn.Parameter(values, requires_grad=False), unties=True)
                else:
                    in_place[id(tensor)] = Replacement(module, attribute, values, unties=False)
        yield from in_place.values()

    def raise_faults(self, path: Path) -> None:
        faults = {
            "Missing from the adapter": self._missing,
            "Not in the model, or not among the config's targets": list(self._unread),
            "Of another shape or dtype": self._misshapen,
        }
        if found := sentences(faults):
            base = self._config.base_model_name_or_path
            remedy = f"It was made for {base}." if base else "Load it onto the model that it was made for."
            raise ModelError(f"The adapter {path} does not fit {type(self._modules['']).__name__}. {found} {remedy}")

    def _update(self, name: str, layer: Any) -> LayerUpdate | None:
        weight, is_embedding = layer.weight, isinstance(layer, nn.Embedding)
        transposed = layer.transposed if isinstance(layer, Frozen) else is_embedding or conv1d_class(layer) is not None
        outputs, inputs = self._logical_shape(weight)[:: -1 if transposed else 1]
        cuts: list[Cut | None] = [None, None]  # of the factor on the inputs, and of that on the outputs
        if (cut := self._split.cut_of(weight)) is not None:
            by_output = cut.dim == transposed
            cuts[by_output] = Cut(int(not by_output), cut.parts, cut.pad_to)
        rank, scale = self._config.rank(name), self._config.scale(name)
        self.digest.update(repr(scale).encode())
        down, up = (
            self._read(f"{name}.{factor}", shape, own, weight, wide_dtype(weight.dtype))
            for factor, shape, own in zip(_FACTORS[is_embedding], [(rank, inputs), (outputs, rank)], cuts, strict=True)
        )
        if down is None or up is None:
            return None
        is_own = id(weight) not in self._tied and parameters_of(layer).get("weight") is weight
        return LayerUpdate(layer, LowRank(down, up, scale), transposed, is_own and weight.is_floating_point())

    def _logical_shape(self, tensor: Tensor) -> Shape:
        cut = self._split.cut_of(tensor)
        return tuple(size if cut is None or dim != cut.dim else cut.size for dim, size in enumerate(tensor.shape))

    def _read(self, name: str, shape: Shape, cut: Cut | None, beside: Tensor, dtype: torch.dtype) -> Tensor | None:
        if (key := self._unread.pop(name, None)) is None:
            self._missing.append(name)
            return None
        stored = self._files.specs[key]
        if stored.shape != shape or stored.dtype.is_floating_point != dtype.is_floating_point:
            self._misshapen.append(f"{name} ({list(stored.shape)} of {stored.dtype}, where {list(shape)} is needed)")
            return None
        layout, rank = Layout.of(shape, MeshShape.of(tensor=self._group.size), cut), self._group.rank
        values = torch.zeros(layout.shard_shape(rank), dtype=dtype, device="cpu")
        for piece in layout.pieces(rank):
            self._files.read_into(key, piece.logical, values[piece.local.slices])
        if cut is None:
            self.digest.update(bytes_of(values))
        return values.to(beside.device)


def _plain_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module once, under the name that it has without PEFT's wrappers."""
    seen, pending = set(), [(name, module)]
    while pending:
        name, module = pending.pop()
        if (module := unwrapped(module)) not in seen:
            seen.add(module)
            yield name, module
            pending += reversed([(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children()])
