"""Pairs a model's tensors with a checkpoint's, and refuses a checkpoint of another model."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from shardwise.checkpoint.contents import Checkpoint, Key
from shardwise.errors import CheckpointError
from shardwise.layout import Shape
from shardwise.materialize.model_tensors import ModelTensor
from shardwise.materialize.report import listing
from shardwise.storage import TensorSpec

_TRANSPARENT = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)(?:\.|$)")
_PEFT = re.compile(r"^base_model\.model\.|(?<=\.)(?:base_layer|original_module)\.")


def logical_name(name: str) -> str:
    """Without the wrappers of torch.compile and activation checkpointing, which one run has and the next has not."""
    return _TRANSPARENT.sub("", name).removesuffix(".")


def _without_peft(name: str) -> str:
    return _PEFT.sub("", logical_name(name))


@dataclass
class Match:
    keys: dict[str, Key] = field(default_factory=dict)  # by the model's first name for the tensor
    excluded: list[str] = field(default_factory=list)  # left out on purpose, so the model's own values must do
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)

    def differences(self) -> str:
        kinds = {"Other shapes": self.misshapen, "Only in the model": self.missing}
        kinds["Only in the checkpoint"] = self.unexpected
        return " ".join(f"{kind}: {listing(names)}." for kind, names in kinds.items() if names)

    def require(self, checkpoint: Checkpoint, strict: bool) -> None:
        """Without `strict`, names may differ so long as some are shared. Shapes never may."""
        if self.misshapen or (self.differences() and (strict or not self.keys)):
            remedy = "Build the model as it was saved"
            if self.keys and not self.misshapen:
                remedy += ", or pass load_module_strict=False to load what both have"
            raise CheckpointError(f"{checkpoint.path} is a checkpoint of another model. {self.differences()} {remedy}.")


def saved_specs(tensors: Iterable[ModelTensor]) -> dict[tuple[str, ...], TensorSpec]:
    """Those of the `state_dict()`, as `match_tensors` takes them."""
    return {tuple(each.saved_names): TensorSpec.of(each.tensor) for each in tensors if each.saved_names}


def match_tensors(checkpoint: Checkpoint, model: Mapping[tuple[str, ...], TensorSpec]) -> Match:
    """`model` gives each weight and buffer under all its names."""
    run, match = checkpoint.run, Match()
    stored = checkpoint.keys_by_name()
    saved_as = _pair_names([name for names in model for name in names], {*stored, *run.ties, *run.excluded})
    excluded, unused = set(run.excluded), dict(stored)
    for names, (shape, dtype) in model.items():
        found = [run.ties.get(saved_as[name], saved_as[name]) for name in names if name in saved_as]
        key = next((stored[name] for name in found if name in stored), None)
        if key is None:
            if excluded.isdisjoint(found):
                match.missing.append(f"{names[0]} {_show(shape)}")
            else:
                match.excluded.append(names[0])
            continue
        saved = checkpoint.tensors[key]
        kinds = [(each.is_floating_point, each.is_complex) for each in (saved.dtype, dtype)]
        if not saved.fits(shape):
            match.misshapen.append(f"{names[0]} is {_show(saved.shape)} there and {_show(shape)} here")
        elif kinds[0] != kinds[1]:
            match.misshapen.append(f"{names[0]} is {saved.dtype} there and {dtype} here")
        else:
            match.keys[names[0]] = key
        unused.pop(key.name, None)
    match.unexpected = [f"{name} {_show(checkpoint.tensors[key].shape)}" for name, key in unused.items()]
    return match


def _pair_names(ours: Sequence[str], theirs: Collection[str]) -> dict[str, str]:
    """Equal names pair first. The rest pair if they differ only by wrappers, and no other name does too."""
    pairs = {name: name for name in ours if name in theirs}
    ours_left = _by_bare_name(name for name in ours if name not in pairs)
    theirs_left = _by_bare_name(name for name in theirs if name not in pairs)
    return pairs | {name: theirs_left[bare] for bare, name in ours_left.items() if bare in theirs_left}


def _by_bare_name(names: Iterable[str]) -> dict[str, str]:
    bare = {name: _without_peft(name) for name in names}
    counts = Counter(bare.values())
    return {short: name for name, short in bare.items() if counts[short] == 1}


def _show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"
