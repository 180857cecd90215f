"""Tensors that no file holds as a model needs them: rounded for QLoRA, with more tokens, or with an adapter."""

from typing import Any

import torch
from torch import nn

from shardwise.errors import ModelError
from shardwise.formats import Format, Packed
from shardwise.layout import Box
from shardwise.loading.adapters import PREFIX, adapter_tensors, open_adapter
from shardwise.loading.merging import Merged
from shardwise.loading.outline import MetaCopy
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.pretrained import PretrainedTensors
from shardwise.materialize.report import listing
from shardwise.models.source import Adapter, BaseRounding
from shardwise.nn.packed_base import mark_packed, packing_of
from shardwise.policy import find_blocks
from shardwise.storage import Tensors, TensorSpec

_ROWS_AT_ONCE = 1024
# What decides an adapter's result, and does not show in its tensors' shapes.
_SCALING = {"lora_alpha": 8, "use_rslora": False, "alpha_pattern": {}, "ensure_weight_tying": False}


class _Derived(Tensors):
    """Under the model's own names. It takes over the files beneath it."""

    def __init__(self, beneath: Tensors) -> None:
        self.path, self._beneath, self.specs = beneath.path, beneath, {}
        self.as_in_model = self.specs.keys()

    def companion(self, name: str) -> dict[str, Any] | None:
        return self._beneath.companion(name)

    def close(self) -> None:
        self._beneath.close()


class RoundedWeights(_Derived):
    """The floats that the blocks' matrices were unpacked to, while an adapter trained over them."""

    def __init__(self, model: nn.Module, files: Tensors, rounding: BaseRounding) -> None:
        super().__init__(files)
        self._stored = stored = PretrainedTensors(model, files, None, inference=True)
        outline = MetaCopy(model)
        outline.model.requires_grad_(False)
        mark_packed(outline.model, find_blocks(outline.model).values(), Format(rounding.bits), rounding.experts)
        self._packings = {name: packing_of(param) for param, name in outline.names.items()}
        self._names = {held.saved_names[0]: first for first, held in stored.base.tensors.items() if first in stored}
        self.specs.update({name: stored.spec(first) for name, first in self._names.items()})
        self.transforms, self.untied, self.unused = stored.transforms, stored.untied, stored.unused

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if (packing := self._packings.get(first := self._names[name])) is None:
            self._stored.read_into(first, box, out)
            return
        dim = packing.leading_dim  # groups lie along a row
        for start, stop in packing.runs(box.start[dim], box.stop[dim]):
            rows, wanted = Box.whole(packing.shape).along(dim, start, stop), box.along(dim, start, stop)
            self._stored.read_into(first, rows, floats := torch.empty(rows.shape, dtype=torch.float32, device="cpu"))
            rounded = packing.unpack(packing.pack(floats))[wanted.carried(rows, Box.whole(rows.shape)).slices]
            out.narrow(dim, start - box.start[dim], stop - start).copy_(rounded)


class GrownWeights(_Derived):
    """With rows for new tokens in the embedding and the head: the mean of the others, so that predictions stay."""

    def __init__(self, model: Any, files: Tensors, new_ids: range) -> None:
        super().__init__(files)
        self._stored, self._new_ids = PretrainedTensors(model, files, None, inference=False), new_ids
        by_token = {id(param) for param in vocabulary_parameters(model)}
        self._names, self._grown = {}, set()
        for first, held in self._stored.base.tensors.items():
            if first in self._stored:
                (shape, dtype), name = self._stored.spec(first), held.saved_names[0]
                if id(held.tensor) in by_token:
                    shape = (max(shape[0], new_ids.stop), *shape[1:])
                    self._grown.add(name)
                self._names[name], self.specs[name] = first, TensorSpec(shape, dtype)
        self.transforms, self.unused = self._stored.transforms, self._stored.unused

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        first, new = self._names[name], self._new_ids
        if name not in self._grown:
            self._stored.read_into(first, box, out)
            return
        start, stop = box.start[0], box.stop[0]
        if (held := min(stop, self._stored.spec(first).shape[0])) > start:
            self._stored.read_into(first, box.along(0, start, held), out[: held - start])
        if start < new.stop and new.start < stop:
            out[max(0, new.start - start) : new.stop - start] = self._mean(first, box).to(out)

    def _mean(self, first: str, box: Box) -> torch.Tensor:
        total, known = torch.zeros(box.shape[1:], dtype=torch.float64, device="cpu"), self._new_ids.start
        for start in range(0, known, _ROWS_AT_ONCE):
            part = box.along(0, start, min(known, start + _ROWS_AT_ONCE))
            self._stored.read_into(first, part, rows := torch.empty(part.shape, dtype=torch.float64, device="cpu"))
            total += rows.sum(0)
        return total / known


def vocabulary_parameters(model: Any) -> list[nn.Parameter]:
    """Those with a row for each token."""
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return [param for layer in layers for param in layer.parameters(recurse=False)]


class AdaptedWeights(_Derived):
    """Of a PEFT model: the base's from `files`, and the adapter's."""

    def __init__(self, model: Any, files: Tensors, adapter: Adapter) -> None:
        super().__init__(files)
        self._base = base = PretrainedTensors(model, files, None, inference=True)
        base.adopt_generation_config()
        options, self._own = open_adapter(adapter, model)
        try:
            _check_scaling(model, options, adapter)
            self._keys = _keys_by_name(model, self._own, adapter)
        except BaseException:
            self.close()
            raise
        self.specs.update({name: base.spec(name) for name in (*base.base.tensors, *base.base.copies) if name in base})
        self.specs.update({name: self._own.specs[key] for name, key in self._keys.items()})
        self.transforms, self.untied, self.unused = base.transforms, base.untied, base.unused

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if name in self._keys:
            self._own.read_into(self._keys[name], box, out)
        else:
            self._base.read_into(name, box, out)

    def packed(self, name: str) -> tuple[Packed, bool] | None:
        return None if name in self._keys else self._base.packed(name)

    def close(self) -> None:
        self._own.close()
        super().close()


class MergedWeights(_Derived):
    """Of the plain model that computes what a PEFT model does. One layer at a time is merged, in fp32."""

    def __init__(self, model: Any, adapted: AdaptedWeights) -> None:
        super().__init__(adapted)
        self._last: dict[str, torch.Tensor] = {}
        try:
            self._merged = Merged(model, adapted.read, None, compute=True)
        except BaseException:
            self.close()
            raise
        for held in model_tensors(self._merged.model):
            if not held.saved_names:
                continue
            name = held.saved_names[0]
            owner, _, leaf = f"{PREFIX}{name}".rpartition(".")
            like = adapted.specs.get(f"{owner}.{leaf}") or adapted.specs.get(f"{owner}.base_layer.{leaf}")
            if like is not None or held.is_parameter:
                self.specs[name] = TensorSpec(tuple(held.tensor.shape), (like or held.tensor).dtype)
        self.transforms, self.unused = adapted.transforms, adapted.unused

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        if PREFIX + name in self._beneath.specs:  # no layer of PEFT's is around it
            self._beneath.read_into(PREFIX + name, box, out)
            return
        if name not in self._last:
            self._last.clear()
            self._last[name] = self._merged.fetch(name)
        out.copy_(self._last[name][box.slices])


def _check_scaling(model: Any, options: dict[str, Any], adapter: Adapter) -> None:
    if len(model.peft_config) != 1:
        raise ModelError(f"The model has several adapters, and {adapter.path} fills one. Build it with that one alone.")
    (config,) = model.peft_config.values()
    for key, default in _SCALING.items():
        if (saved := options.get(key) or default) != (own := getattr(config, key, None) or default):
            raise ModelError(
                f"{adapter.config_file} has {key} {saved!r}, and the model's adapter has {own!r}. Build the model "
                "with that config, as LoraConfig.from_pretrained reads it."
            )


def _keys_by_name(model: Any, files: Tensors, adapter: Adapter) -> dict[str, str]:
    """For the model's tensors that the adapter fills, their keys in its files."""
    outline = MetaCopy(model)
    wanted = adapter_tensors(outline.model, next(iter(model.peft_config)))
    of_base = outline.model.state_dict(keep_vars=True)  # an adapter may bring some of these, such as embeddings
    places = {key: tensor for key, tensor in (of_base | wanted).items() if key in files.specs}
    names = outline.names | {buffer: name for name, buffer in model.named_buffers()}
    keys = {names[tensor]: key for key, tensor in places.items()}
    faults = {
        "Missing": [key for key, tensor in wanted.items() if names[tensor] not in keys and key not in of_base],
        "Not in the model": [key for key in files.specs if key not in places],
        "Of another shape": [key for key, tensor in places.items() if tensor.shape != files.specs[key].shape],
    }
    if text := " ".join(f"{label}: {listing(keys)}." for label, keys in faults.items() if keys):
        raise ModelError(f"{adapter.path} does not match its config and {adapter.base.name}. {text} Check the base.")
    return keys
