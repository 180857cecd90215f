"""ZeRO stages 1 to 3: each rank's optimizer file holds its part of a few flat buffers."""

import math
from collections.abc import Iterator
from typing import Any

from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.deepspeed.experts import ExpertFiles
from shardwise.checkpoint.deepspeed.flat import Dealt, Joined, Span, Values, piece_size
from shardwise.checkpoint.deepspeed.folders import names_in, optimizer_file, require, unread
from shardwise.checkpoint.deepspeed.model_states import ModelStates, RankStates, flat_buffer
from shardwise.checkpoint.deepspeed.optimizer import (
    common_state_of,
    group_of,
    is_flat_state,
    loss_scale_of,
    scalars_of_flat_state,
    stage_of,
)
from shardwise.checkpoint.deepspeed.reader import DeepSpeedCheckpoint, interpreting
from shardwise.errors import CheckpointError
from shardwise.layout import Shape
from shardwise.storage.torchfile import StoredTensor, TorchFile

_WEIGHT = ""  # the key of the fp32 weights among a buffer's states
_ONE_SAVE = "Use files from one and the same save."


class _RankFile:
    """By flat buffer: the tensors that have a value for each element, and the scalars."""

    def __init__(self, checkpoint: DeepSpeedCheckpoint, name: str) -> None:
        with interpreting(checkpoint.path / name):
            self.file: TorchFile = checkpoint.file(checkpoint.path / name)
            self.entries = entries = self.file.content["optimizer_state_dict"]
            self.stage3 = "fp32_flat_groups" in entries
            weights = entries["fp32_flat_groups" if self.stage3 else "single_partition_of_fp32_groups"]
            inner = entries["optimizer_state_dict" if self.stage3 else "base_optimizer_state"]
            if isinstance(inner, list):  # `elastic_checkpoint` saves no options
                inner = {"state": dict(enumerate(inner)), "param_groups": [{"params": [i]} for i in range(len(inner))]}
            self.param_groups: list[dict[str, Any]] = inner["param_groups"]
            states = [inner["state"].get(index, {}) for index in range(len(weights))]
            self.scalars = [scalars_of_flat_state(self.file, state) for state in states]
            self.common_state = common_state_of(self.file, inner["state"])
            self.buffers = [
                {_WEIGHT: flat_buffer(self.file, weight)}
                | {key: flat_buffer(self.file, value) for key, value in state.items() if is_flat_state(key, value)}
                for weight, state in zip(weights, states, strict=True)
            ]
            counts = entries["partition_count"]
            self.rank_counts = [int(count) for count in (counts if isinstance(counts, list) else [counts])]

    def outline(self) -> dict[str, object]:
        """What all ranks of one save agree on."""
        return {
            "rank count": self.rank_counts,
            "step": [scalars.get("step") for scalars in self.scalars],
            "kinds of state": [{key: tensor.spec.dtype for key, tensor in each.items()} for each in self.buffers],
        }


def read_zero(checkpoint: DeepSpeedCheckpoint, model: ModelStates, experts: ExpertFiles) -> None:
    ranks = _rank_files(checkpoint, bool(experts.weights))
    first, run = ranks[0], checkpoint.run
    if len(first.buffers) != len(model.flat_shapes) or first.stage3 != model.per_rank:
        raise CheckpointError(f"{first.file.path} does not hold what {model.file.path.name} lists. {_ONE_SAVE}")
    with interpreting(first.file.path):
        gaps = first.entries.get("param_alignment_paddings") or [[0] * len(shapes) for shapes in model.flat_shapes]
        names: list[list[str]] = [[] for _ in model.flat_shapes]
        for index, own_shapes in enumerate(model.flat_shapes):
            teams = _teams(ranks, index, model)
            for place, team in enumerate(teams):
                shapes, own_gaps = own_shapes, gaps[index]
                if experts.weights and (len(teams) > 1 or first.param_groups[index].get("moe")):
                    shapes, own_gaps = experts.renumbered(shapes, own_gaps, place, len(teams))
                for state in first.buffers[index]:
                    buffers = [rank.buffers[index][state] for rank in team]
                    for name, values in _deal(shapes, buffers) if first.stage3 else _join(shapes, own_gaps, buffers):
                        key = Key("weight", name) if state == _WEIGHT else Key("state", name, state)
                        checkpoint.add(key, shapes[name], values)
                if first.scalars[index]:
                    run.scalars |= {name: dict(first.scalars[index]) for name in shapes}
                names[index] += shapes
        for group in first.param_groups:
            run.groups.append(group_of(first.file, group, (name for index in group["params"] for name in names[index])))
        run.stage, run.loss_scale = stage_of(first.entries, default=1), loss_scale_of(first.entries)
    run.common_state = first.common_state
    checkpoint.format = f"DeepSpeed ZeRO-{run.stage}"
    if model.per_rank:
        run.ranks = RankStates(model.rank_files(len(ranks)), model)
    experts.add_the_rest()
    model.add_the_rest()


def _teams(ranks: list[_RankFile], index: int, model: ModelStates) -> list[list[_RankFile]]:
    """For each expert rank, the ranks that share its flat buffer. A buffer with no experts has one team of all."""
    counts = ranks[0].rank_counts
    size = counts[index] if len(set(counts)) > 1 else len(ranks)
    if size < 1 or len(ranks) % size:
        raise ValueError(f"a buffer is cut among {size} of {len(ranks)} ranks")
    if model.config.get("use_data_before_expert_parallelism"):
        return [ranks[first : first + size] for first in range(0, len(ranks), size)]
    return [ranks[first :: len(ranks) // size] for first in range(len(ranks) // size)]


def _rank_files(checkpoint: DeepSpeedCheckpoint, has_experts: bool) -> list[_RankFile]:
    folder, names = checkpoint.path, names_in(checkpoint.path)
    # A tag that was saved again in another precision has both kinds of file.
    prefixes = ("bf16_", "") if checkpoint.run.precision == "bf16" else ("", "bf16_")
    optimizer_files = [name for name in names if name.endswith("_optim_states.pt")]
    used = (p for p in prefixes if any(name.startswith(f"{p}zero_pp_rank_") for name in optimizer_files))
    prefix = next(used, prefixes[0])
    require(folder, [optimizer_file(0, prefix)], "every rank of a ZeRO run saves such a file")
    first = _RankFile(checkpoint, optimizer_file(0, prefix))
    if len(set(first.rank_counts)) > 1 and not has_experts:
        raise unread(folder, "DeepSpeed's expert parallelism (MoE)", "its groups are cut among different ranks")
    count = max(first.rank_counts, default=1)
    paths = require(folder, [optimizer_file(rank, prefix) for rank in range(count)], f"it was saved by {count} ranks")
    ranks, expected = [first, *(_RankFile(checkpoint, path.name) for path in paths[1:])], first.outline()
    for rank in ranks:
        for what, value in rank.outline().items():
            if value != expected[what]:
                raise CheckpointError(f"{rank.file.path} differs from rank 0's file in its {what}. {_ONE_SAVE}")
    return ranks


def _join(shapes: dict[str, Shape], gaps: list[int], buffers: list[StoredTensor]) -> Iterator[tuple[str, Values]]:
    """Stages 1 and 2. Not by `param_slice_mappings`, which is wrong under `round_robin_gradients`."""
    joined, offset, end = Joined(buffers), 0, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        yield name, Span(joined, offset)
        end = offset + math.prod(shape)
        offset = end + gap
    # The whole is padded to a multiple of twice the rank count. Some buffers keep that padding and some do not.
    if not end <= joined.bounds[-1] < offset + 2 * len(buffers):
        raise CheckpointError(
            f"The optimizer files in {buffers[0].path.parent} hold {joined.bounds[-1]:,} values for a group of "
            f"{offset:,}. {_ONE_SAVE}"
        )


def _deal(shapes: dict[str, Shape], buffers: list[StoredTensor]) -> Iterator[tuple[str, Values]]:
    """Stage 3."""
    offset = 0
    for name, shape in shapes.items():
        yield name, Dealt(buffers, offset)
        offset += piece_size(shape, len(buffers))
    for buffer in buffers:
        if buffer.shape != (offset,):
            raise CheckpointError(f"{buffer.path} holds {buffer.shape[0]:,} values in place of {offset:,}. {_ONE_SAVE}")
