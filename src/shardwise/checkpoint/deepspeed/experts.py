"""Mixtures of experts. Each expert has a file, under its global number; an optimizer numbers only its own rank's.

AutoEP stacks a rank's experts as `w1`, `w3` and `w2`, and wraps the router. Those get transformers' names back.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.deepspeed.flat import Unsplit, Values
from shardwise.checkpoint.deepspeed.folders import MODEL_FILE, require
from shardwise.checkpoint.deepspeed.model_states import ModelStates
from shardwise.checkpoint.deepspeed.reader import DeepSpeedCheckpoint, interpreting
from shardwise.layout import Box, Shape
from shardwise.storage.torchfile import StoredTensor

_LISTED = re.compile(r"(.*\bdeepspeed_experts\.)(\d+)(\..*)")
_STACKED = re.compile(r"(.*\.experts)\.(w[123])\.(\d+)")
_PLACES = {"w1": ("gate_up_proj", 0), "w3": ("gate_up_proj", 1), "w2": ("down_proj", 0)}
_MOST_EXPERTS = 1 << 20


class ExpertFiles:
    """Empty for a dense model."""

    def __init__(self, checkpoint: DeepSpeedCheckpoint, model: ModelStates) -> None:
        self._checkpoint, self._model = checkpoint, model
        counts = ("num_experts" in model.own_keys and model.entries.get("num_experts")) or []
        if sum(counts) > _MOST_EXPERTS:
            raise ValueError(f"it lists {sum(counts):,} experts")
        self.most = max(counts, default=0)  # in one layer
        places = [(layer, expert, count) for layer, count in enumerate(counts) for expert in range(count)]
        names = [f"layer_{layer}_expert_{expert}_{MODEL_FILE}" for layer, expert, _ in places]
        self.weights: dict[str, StoredTensor] = {}
        self._places: dict[str, tuple[int, int]] = {}  # each weight's expert, and how many its layer has
        for path, (_, *place) in zip(require(checkpoint.path, names, "each expert has a file"), places, strict=True):
            with interpreting(path):
                file = checkpoint.file(path)
                self.weights |= {name: file.locate(view) for name, view in file.content.items()}
                self._places |= dict.fromkeys(file.content, (place[0], place[1]))

    def of_rank(self, rank: int, ranks: int) -> dict[str, StoredTensor]:
        return {name: self.weights[name] for name, (one, count) in self._places.items() if one * ranks // count == rank}

    def renumbered(
        self, shapes: dict[str, Shape], gaps: Sequence[int], rank: int, ranks: int
    ) -> tuple[dict[str, Shape], list[int]]:
        """A flat buffer's weights, and the gap after each, as that expert rank has them."""
        found: list[tuple[str, Shape, int]] = []
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            if listed := _LISTED.fullmatch(name):
                number = rank * self._places[name][1] // ranks + int(listed[2])
                found.append((f"{listed[1]}{number}{listed[3]}", shape, gap))
            else:
                numbers = range(rank * shape[0], (rank + 1) * shape[0])
                found += [(f"{name}.{number}", shape[1:], gap * (number == numbers[-1])) for number in numbers]
        if unknown := next((name for name, _, _ in found if name not in self.weights), None):
            raise ValueError(f"its optimizer holds {unknown}, which no expert's file has")
        return {name: shape for name, shape, _ in found}, [gap for _, _, gap in found]

    def add_the_rest(self) -> None:
        """What no optimizer holds."""
        checkpoint = self._checkpoint
        for name, tensor in self.weights.items():
            kind = "buffer" if _LISTED.sub(r"\g<1>0\3", name) in self._model.buffer_names else "weight"
            if (key := Key(kind, name)) not in checkpoint.tensors:  # type: ignore[arg-type]
                checkpoint.add(key, tensor.shape, Unsplit(tensor))
                checkpoint.run.frozen += [name] * (kind == "weight")

    def restore_names(self) -> None:
        """After all is read."""
        layers = [layer["module_path"] for layer in self._model.entries.get("ds_autoep_layers") or ()]
        if not layers:
            return
        checkpoint, run, routers = self._checkpoint, self._checkpoint.run, _own_routers(layers, self._model.module)
        copies = tuple(own for wrapped, own in routers.items() if own != wrapped)

        def rename(name: str) -> str:
            if stacked := _STACKED.fullmatch(name):
                return f"{stacked[1]}.{_PLACES[stacked[2]][0]}"
            wrapped = next((each for each in routers if name.startswith(each)), None)
            return name if wrapped is None else routers[wrapped] + name.removeprefix(wrapped).removeprefix("gate.")

        stacks: defaultdict[Key, dict[tuple[int, int], tuple[Shape, Values]]] = defaultdict(dict)
        for key, (shape, values) in [(key, checkpoint.take(key)) for key in list(checkpoint.tensors)]:
            new = key._replace(name=rename(key.name))
            if stacked := _STACKED.fullmatch(key.name):
                stacks[new][int(stacked[3]), _PLACES[stacked[2]][1]] = shape, values
            elif not key.name.startswith(copies):
                checkpoint.add(new, shape, values)
        for key, parts in stacks.items():
            (rows, columns), (experts, halves) = parts[0, 0][0], (last + 1 for last in max(parts))
            stack = _Stack([[parts[expert, half][1] for half in range(halves)] for expert in range(experts)])
            checkpoint.add(key, (experts, halves * rows, columns), stack)
        run.scalars = {rename(name): scalars for name, scalars in run.scalars.items()}
        run.frozen = list(dict.fromkeys(rename(name) for name in run.frozen if not name.startswith(copies)))
        run.ties = {rename(alias): rename(first) for alias, first in run.ties.items() if not alias.startswith(copies)}
        for group in run.groups:
            group.members = list(dict.fromkeys(map(rename, group.members)))


def _own_routers(layers: Sequence[str], names: Iterable[str]) -> dict[str, str]:
    """For each wrapped router, what the model calls it. AutoEP saves a copy under that name, if it is another."""
    found = {f"{layer}.router.": f"{layer}.router." for layer in layers}
    for name in names:
        own = name.removesuffix("gate.weight")
        if (
            own != name
            and (wrapped := f"{own.rsplit('.', 2)[0]}.router.") in found
            and own != wrapped
            and own.endswith(".gate.")
        ):
            found[wrapped] = own
    return found


@dataclass(frozen=True)
class _Stack:
    """For each expert, matrices of one shape that lie one below the other."""

    matrices: list[list[Values]]

    @property
    def dtype(self) -> torch.dtype:
        return self.matrices[0][0].dtype

    def read_box(self, shape: Shape, box: Box, out: torch.Tensor) -> None:
        rows = shape[1] // len(self.matrices[0])
        for expert in range(box.start[0], box.stop[0]):
            for half, values in enumerate(self.matrices[expert]):
                place = Box((expert, half * rows, 0), (expert + 1, (half + 1) * rows, shape[2]))
                if (common := place.meet(box)) is not None:
                    inner = common.carried(place, Box.whole(place.shape))
                    target = out[common.carried(box, Box.whole(box.shape)).slices][0]
                    values.read_box(place.shape[1:], Box(inner.start[1:], inner.stop[1:]), target)
