"""A model's tensors as its weight files hold them."""

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardwise.errors import ModelError
from shardwise.formats import Packed
from shardwise.layout import Box, Shape
from shardwise.materialize.adapters import Base, as_it_is, refuse_starts_from_other_weights, unwrapped, without_adapters
from shardwise.materialize.conversion import (
    Conversion,
    adopt_generation_config,
    is_transformers_model,
    loading_conversions,
)
from shardwise.materialize.mismatch import Tolerance, is_unbuilt
from shardwise.materialize.model_tensors import ModelTensor, model_tensors
from shardwise.materialize.mosaic import Mosaic
from shardwise.materialize.report import listing, sentences
from shardwise.materialize.spread import spread_of
from shardwise.policy import Policy, policy_for
from shardwise.storage import Tensors, TensorSpec
from shardwise.torch_internals import SAVING_METHOD, state_dict_hooks, torch_function_on

_CHUNK = 1 << 20  # elements
EXTRA_STATE = "_extra_state"


class PretrainedTensors:
    """Opening matches the files to the model and raises on any difference that matters. It takes the files over."""

    def __init__(self, model: nn.Module, files: Tensors, policy: Policy | None, inference: bool) -> None:
        self._files, self._inference, self.is_quantized = files, inference, files.is_quantized
        self._specs: dict[str, TensorSpec] = {}
        self._origins: dict[str, Mosaic | Conversion] = {}
        self._converted: dict[str, torch.Tensor] = {}  # the outputs of the last conversion that had to be computed
        try:
            self.base = base = self._part_in_files(model, model_tensors(model))
            saved = {name for entry in base.tensors.values() for name in entry.saved_names}
            takers = _takers_of_extra_state(base.model)
            self.extra_state = [(takers[key], files.extra_state(key)) for key in takers if files.has_extra_state(key)]
            renamed, self._unsaved = _hooked_keys(base.model, base.tensors.values())
            keys = [key for key in files.specs if key not in files.as_in_model and key not in takers]
            as_they_are = [key for key in files.as_in_model if key not in takers]
            conversions, self.transforms = loading_conversions(base.model, keys, saved)
            if not keys:  # they tell nothing of how files name the model's tensors
                self.transforms = files.transforms
            for conversion in conversions:
                if conversion.converter is None:
                    conversion.target = name_in_model(conversion.target, saved, base.model, policy)
                    conversion.target = renamed.get(conversion.target, conversion.target)
            for conversion in (*conversions, *(Conversion(key, inputs={key: key}) for key in as_they_are)):
                self._add(conversion)
            self.notice = self._compare(found := self._found())
            self.unused = files.unused or self._unused(conversions, saved)
            self.untied = [*files.untied, *self._part_ties(found)]
            if self.untied:
                self.base = base = self._part_in_files(model, model_tensors(model))
                found = self._found()
            self._stored_as = {first: found[entry][0] for first, entry in base.tensors.items() if found[entry]}
            self._stored_as |= {copy: self._stored_as[of] for copy, of in base.copies.items() if of in self._stored_as}
        except BaseException:
            self.close()
            raise

    def __contains__(self, name: str) -> bool:
        return name in self._stored_as

    def read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        self._read_into(self._stored_as[name], box, out)

    def spec(self, name: str) -> TensorSpec:
        return self._specs[self._stored_as[name]]

    def packed(self, name: str) -> tuple[Packed, bool] | None:
        return self._files.packed(self._stored_as[name])

    def close(self) -> None:
        self._converted = {}
        self._files.close()

    def adopt_generation_config(self) -> None:
        adopt_generation_config(self.base.model, self._files)

    def warn(self) -> None:
        if self.notice:
            warnings.warn(self.notice, stacklevel=3)

    def _part_in_files(self, model: nn.Module, entries: Sequence[ModelTensor]) -> Base:
        """The base model, unless the files were saved from this one with its adapters."""
        base, keys = without_adapters(model, entries), self._files.specs
        if any(name in keys for name in (*base.added, *base.copies)):
            return as_it_is(model, entries)
        refuse_starts_from_other_weights(model, base, training=not self._inference)
        return base

    def _read_into(self, name: str, box: Box, out: torch.Tensor) -> None:
        origin = self._origins[name]
        if isinstance(origin, Mosaic):
            origin.read_into(self._files, box, out)
            return
        if name not in self._converted:
            self._converted.clear()
            self._converted = origin.run(self._files.read)
        out.copy_(self._converted[name][box.slices])

    def _add(self, conversion: Conversion) -> None:
        stored = self._files.specs
        try:
            specs = conversion.output_specs(stored)
        except Exception as error:  # a converter is transformers' code, and fails as it likes
            raise ModelError(
                f"Cannot make {conversion.target} from {listing(list(conversion.inputs))} in {self._files.path}: "
                f"{error}. Some of these are missing or misshapen; check that the config belongs to the weights."
            ) from error
        try:
            with torch_function_on():
                mosaics = conversion.run(lambda key: Mosaic.stored(key, stored[key].shape))
        except (AttributeError, TypeError):  # it does more than stack, join and split
            mosaics = {}
        for name, spec in specs.items():
            if name in self._specs:
                raise ModelError(f"{self._files.path} holds {name} twice, under different names. Remove one of them.")
            self._specs[name] = spec
            self._origins[name] = mosaics[name] if isinstance(mosaics.get(name), Mosaic) else conversion

    def _found(self) -> dict[ModelTensor, list[str]]:
        return {
            entry: [name for name in entry.saved_names if name in self._specs] for entry in self.base.tensors.values()
        }

    def _unused(self, conversions: Sequence[Conversion], saved: Container[str]) -> list[str]:
        """The files' keys for parts that the class does not build, such as a head that predicts further tokens."""
        spare = (each for each in conversions if each.target not in saved)
        return [key for each in spare if is_unbuilt(self.base.model, each.target) for key in each.inputs]

    def _compare(self, found: dict[ModelTensor, list[str]]) -> str:
        """Raise on what is wrong. Returns what is merely worth knowing."""
        loaded = [name for entry in found if found[entry] for name in entry.names]
        tolerance = Tolerance(self.base, self._files, loaded, self._inference)
        absent = [entry for entry, names in found.items() if entry.saved_names and not names]
        absent = [
            entry for entry in absent if entry not in self._unsaved or (entry.is_parameter and entry.tensor.is_meta)
        ]
        missing = [
            entry.saved_names[0]
            for entry in absent
            if not all(tolerance.ignores_missing(name, entry.is_parameter) for name in entry.saved_names)
        ]
        known = {name for entry in found for name in entry.names}  # with buffers that the model no longer saves
        surplus = [name for name in self._specs if name not in known and not tolerance.ignores_surplus(name)]
        misshapen, quantized = [], []
        for entry, names in found.items():
            for name in names:
                (shape, dtype), wanted = self._specs[name], tuple(entry.tensor.shape)
                if shape != wanted:
                    misshapen.append(f"{name} ({list(shape)} in the file, {list(wanted)} in the model)")
                elif entry.is_parameter and entry.tensor.is_floating_point() and not dtype.is_floating_point:
                    quantized.append(f"{name} ({dtype})")
        new, unused = list(filter(tolerance.is_new_head, missing)), list(filter(tolerance.is_unused_head, surplus))
        faults = {
            "Missing from the weights": [name for name in missing if self._inference or name not in new],
            "Not in the model": [name for name in surplus if name not in unused],
            "Of another shape": misshapen,
            "Not floating-point": quantized,
        }
        title = f"{self._files.path} and {type(self.base.model).__name__}"
        if any(faults.values()):
            remedy = "Build the model from these weights' config."
            if self._inference and new:
                remedy = "A head that they lack would be random. Build the model as their own class, or train it first."
            raise ModelError(f"{title} do not match. {sentences(faults)} {remedy}")
        heads = sentences({"Newly initialized, and in need of training": new, "Not used": unused})
        return f"{title} differ in their heads. {heads}" if heads else ""

    def _part_ties(self, found: dict[ModelTensor, list[str]]) -> Iterator[tuple[torch.Tensor, nn.Parameter]]:
        """Loading one of two different matrices would silently make another model. Gives the old and the new one."""
        for entry, names in found.items():
            for name in names[1:]:
                if not _differ(names[0], name, tuple(entry.tensor.shape), self._read_into):
                    continue
                if (own := _untie(self.base.model, entry, name)) is None:
                    raise ModelError(
                        f"The model ties {listing(names)}, but they differ in {self._files.path}. "
                        "Untie them, for example with tie_word_embeddings=False in the model's config."
                    )
                yield entry.tensor, own


def name_in_model(key: str, names: Container[str], model: nn.Module, policy: Policy | None) -> str:
    """By `policy`, or else by the model's registered one. A key that neither knows stays as it is."""
    for each in (policy, policy_for(model)):
        if each is not None and key not in names:
            key = each.name_in_model(key, names)
    return key


def _differ(first: str, second: str, shape: Shape, read_into: Callable[[str, Box, torch.Tensor], None]) -> bool:
    """Reads both whole, a few rows at a time: a fine-tune may have changed only the rows of some tokens."""
    whole = Box.whole(shape)
    rows = max(1, _CHUNK * shape[0] // max(whole.numel, 1)) if shape else 1
    boxes = [whole.along(0, at, min(at + rows, shape[0])) for at in range(0, shape[0], rows)] if shape else [whole]
    for box in boxes:
        ours, theirs = torch.empty(2, *box.shape, dtype=torch.float64, device="cpu")
        read_into(first, box, ours)
        read_into(second, box, theirs)
        if not ((ours == theirs) | (ours.isnan() & theirs.isnan())).all():
            return True
    return False


def _untie(model: Any, entry: ModelTensor, name: str) -> nn.Parameter | None:
    """Gives `name` a parameter of its own: the files are right. None unless transformers made the tie from a config."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True) if is_transformers_model(model) else {}
    if name not in ties or not entry.is_parameter or spread_of(entry.tensor) is not None:
        return None
    owner, _, leaf = name.rpartition(".")
    own = nn.Parameter(torch.empty_like(entry.tensor), entry.tensor.requires_grad)
    setattr(unwrapped(model.get_submodule(owner)), leaf, own)
    parts = list(filter(is_transformers_model, model.modules()))
    if len(ties) == 1:  # other programs go by the config that we write, and would drop the head
        for part in parts:
            part.config.tie_word_embeddings = False
            part.all_tied_weights_keys = {}
    return own


def _takers_of_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    """By the key of their state."""
    return {
        f"{name}.{EXTRA_STATE}".lstrip("."): module
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }


def _hooked_keys(model: nn.Module, entries: Iterable[ModelTensor]) -> tuple[dict[str, str], set[ModelTensor]]:
    """The keys that hooks give to tensors in place of their names, and the tensors that they leave out."""
    if not any(state_dict_hooks(module) or _overrides_saving(module) for module in model.modules()):
        return {}, set()
    saved = {id(entry.tensor): entry for entry in entries if entry.saved_names}
    state = model.state_dict(keep_vars=True)
    held = {key: saved[id(value)] for key, value in state.items() if id(value) in saved}
    renamed = {key: entry.saved_names[0] for key, entry in held.items() if key not in entry.saved_names}
    absent = set(saved.values()) - set(held.values())
    return renamed, {entry for entry in absent if state.keys().isdisjoint(entry.saved_names)}


def _overrides_saving(module: nn.Module) -> bool:
    methods = ("state_dict", SAVING_METHOD)
    return any(getattr(type(module), name) is not getattr(nn.Module, name) for name in methods)
