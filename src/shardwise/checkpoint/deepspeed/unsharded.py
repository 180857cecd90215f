"""Stage 0: one file has the model and the optimizer's own `state_dict()`, which numbers its weights but names none."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.deepspeed.experts import ExpertFiles
from shardwise.checkpoint.deepspeed.flat import Joined, Span, Unsplit, Values
from shardwise.checkpoint.deepspeed.folders import names_in, require
from shardwise.checkpoint.deepspeed.model_states import ModelStates, flat_buffer
from shardwise.checkpoint.deepspeed.optimizer import common_state_of, group_of, loss_scale_of, scalar
from shardwise.checkpoint.deepspeed.reader import DeepSpeedCheckpoint, interpreting
from shardwise.layout import Box, Shape
from shardwise.storage.inert import TensorView
from shardwise.storage.torchfile import StoredTensor, TorchFile

_SAMPLE = 64  # the side of the corner in which a master weight is compared with the model's
_RANK_FILE = "expp_rank_{}_mp_rank_00_optim_states.pt"

# By an optimizer's number: the weights behind it, and where each starts if it is a flat buffer of several.
Owners = dict[int, list[tuple[str, int | None]]]


def read_unsharded(checkpoint: DeepSpeedCheckpoint, model: ModelStates, experts: ExpertFiles) -> None:
    checkpoint.format, checkpoint.run.stage = "DeepSpeed without ZeRO", 0
    others = model.buffer_names | model.ties.keys()
    weights = {name: model.file.locate(view) for name, view in model.module.items() if name not in others}
    if experts.weights:
        _read_expert_ranks(checkpoint, weights, experts)
    elif saved := model.entries.get("optimizer"):
        _Optimizer(checkpoint, model.file, saved, weights).read()
    experts.add_the_rest()
    model.add_the_rest()
    if not checkpoint.run.groups:  # nothing says which were trained
        checkpoint.run.frozen = []


def _read_expert_ranks(checkpoint: DeepSpeedCheckpoint, shared: dict[str, StoredTensor], experts: ExpertFiles) -> None:
    """Each saves its own optimizer. The groups that are marked as its experts' are matched apart from the others."""
    run, count = checkpoint.run, _count_expert_ranks(checkpoint, experts)
    names = [_RANK_FILE.format(rank) for rank in range(count)]
    if not count:  # the weights are whole without them
        run.unread_optimizer = f"{checkpoint.path} lacks {_RANK_FILE.format(0)}, and any other expert rank's optimizer."
    for rank, path in enumerate(require(checkpoint.path, names, "each expert rank saves such a file")):
        with interpreting(path):
            file, known = checkpoint.file(path), len(run.groups)
            if saved := file.content["optimizer"]:
                if not rank:
                    _Optimizer(checkpoint, file, saved, shared, of_experts=False).read()
                _Optimizer(checkpoint, file, saved, experts.of_rank(rank, count), of_experts=True).read()
        if rank and (added := run.groups[known:]):
            for group, more in zip(run.groups[known - len(added) : known], added, strict=True):
                group.members += more.members
            del run.groups[known:]
    if run.unread_optimizer:
        run.groups, run.scalars = [], {}
        for key in [key for key in checkpoint.tensors if key.kind == "state"]:
            checkpoint.take(key)


def _count_expert_ranks(checkpoint: DeepSpeedCheckpoint, experts: ExpertFiles) -> int:
    """The last files may be lost, but an optimizer's groups of experts are named for the count."""
    present = set(names_in(checkpoint.path))
    last = max((rank for rank in range(experts.most) if _RANK_FILE.format(rank) in present), default=None)
    if last is None:
        return 0
    with interpreting(path := checkpoint.path / _RANK_FILE.format(last)):
        saved = checkpoint.file(path).content["optimizer"] or {}
        groups = saved.get("optimizer_state_dict", saved).get("param_groups", ())
        named = (re.fullmatch(r"ep_size_(\d+)", str(group.get("name"))) for group in groups)
        return min(max([last + 1, *(int(match[1]) for match in named if match)]), experts.most)


class _Optimizer:
    def __init__(
        self,
        checkpoint: DeepSpeedCheckpoint,
        file: TorchFile,
        saved: dict[str, Any],
        weights: dict[str, StoredTensor],
        of_experts: bool | None = None,
    ) -> None:
        self._checkpoint, self._file, self._saved, self._weights = checkpoint, file, saved, weights
        inner = saved.get("optimizer_state_dict", saved)  # a 16-bit run wraps it, beside its fp32 masters
        self._all_groups, self._common_state = inner["param_groups"], common_state_of(file, inner["state"])
        self._groups = [group for group in self._all_groups if of_experts in (None, bool(group.get("moe")))]
        own = {number for group in self._groups for number in group["params"]}
        self._states = {number: state for number, state in inner["state"].items() if number in own}

    def read(self) -> None:
        run, masters = self._checkpoint.run, self._masters()
        run.loss_scale = loss_scale_of(self._saved)
        owners = None if not self._groups else self._match_values(masters) if masters else self._match_shapes()
        if owners is None:
            run.unread_optimizer = (
                f"{self._file.path} does not say which weight each of the optimizer's states belongs to, and neither "
                "their order nor their shapes settle it. A save at ZeRO stage 1 has the names."
            )
            return
        for number, members in owners.items():
            for name, offset in members:
                shape = self._weights[name].shape
                self._checkpoint.add(Key("weight", name), shape, self._values(masters.get(number), name, offset))
                for key, value in self._states.get(number, {}).items():
                    if self._is_elementwise(key, value, shape, offset):
                        self._checkpoint.add(Key("state", name, key), shape, self._values(value, name, offset))
                    else:
                        run.scalars.setdefault(name, {})[key] = scalar(self._file, key, value)
        run.common_state = self._common_state
        for group in self._groups:
            names = (name for number in group["params"] for name, _ in owners.get(number, ()))
            run.groups.append(group_of(self._file, group, names))

    def _masters(self) -> dict[int, TensorView]:
        nested = self._saved.get("fp32_groups") or [[flat] for flat in self._saved.get("fp32_groups_flat", ())]
        numbers = [number for group in self._all_groups for number in group["params"]]
        return dict(zip(numbers, (view for views in nested for view in views), strict=True)) if nested else {}

    def _values(self, view: TensorView | None, name: str, offset: int | None) -> Values:
        if view is None or offset is None:
            return Unsplit(self._weights[name] if view is None else self._file.locate(view))
        if offset + math.prod(self._weights[name].shape) > math.prod(view.shape):
            raise ValueError(f"a flat buffer is too short for {name}")
        return Span(Joined([flat_buffer(self._file, view)]), offset)

    @staticmethod
    def _is_elementwise(key: str, value: Any, shape: Shape, offset: int | None) -> bool:
        if key == "step" or not isinstance(value, TensorView):
            return False
        return value.shape == shape if offset is None else value.shape != ()

    def _match_values(self, masters: dict[int, TensorView]) -> Owners | None:
        """The model's 16-bit weight is its master, rounded."""
        flat, free, owners = "fp32_groups_flat" in self._saved, list(self._weights), Owners()
        for group in self._groups:
            position = 0
            for number in group["params"]:
                master, offset, owners[number] = masters[number], 0, []
                while offset < math.prod(master.shape):
                    # A group is nearly always in the model's order, which settles it between equal weights.
                    name = self._first_equal(free[position:] + free[:position], master, offset if flat else None)
                    if name is None:
                        return None
                    position = free.index(name)
                    del free[position]
                    owners[number].append((name, offset if flat else None))
                    offset += math.prod(self._weights[name].shape)
        return owners

    def _first_equal(self, names: Iterable[str], master: TensorView, offset: int | None) -> str | None:
        for name in names:
            view = self._weights[name]
            count = math.prod(view.shape)
            if count and (view.shape == master.shape if offset is None else offset + count <= master.shape[0]):
                corner = Box.whole(min(size, _SAMPLE) for size in view.shape)
                rounded, own = (torch.empty(corner.shape, dtype=view.spec.dtype, device="cpu") for _ in range(2))
                self._values(master, name, offset).read_box(view.shape, corner, rounded)
                view.read_into(corner, own)
                if rounded.equal(own):
                    return name
        return None

    def _match_shapes(self) -> Owners | None:
        """Takes each group to be in the model's order, and gives up where that leaves a choice."""
        shapes = {number: shape for number in self._states if (shape := self._shape_of(number)) is not None}
        names, numbers = list(self._weights), self._groups[0]["params"]
        if len(self._groups) == 1 and len(numbers) == len(names):
            chosen = dict(zip(numbers, names, strict=True))
        else:
            waiting, homes, counts = defaultdict(list), dict[Shape, int](), Counter(shapes.values())
            for name in reversed(names):
                waiting[self._weights[name].shape].append(name)
            if any(len(waiting[shape]) != count for shape, count in counts.items()):
                return None
            chosen, places = {}, {name: place for place, name in enumerate(names)}
            for index, group in enumerate(self._groups):
                members = [number for number in group["params"] if number in shapes]
                if any(homes.setdefault(shapes[number], index) != index for number in members):
                    return None
                chosen |= {number: waiting[shapes[number]].pop() for number in members}
                if members != sorted(members, key=lambda number: places[chosen[number]]):
                    return None
        if any(self._weights[chosen[number]].shape != shape for number, shape in shapes.items()):
            return None
        return {number: [(name, None)] for number, name in chosen.items()}

    def _shape_of(self, number: int) -> Shape | None:
        views = [
            value for key, value in self._states[number].items() if key != "step" and isinstance(value, TensorView)
        ]
        return max((view.shape for view in views), key=len, default=None)
