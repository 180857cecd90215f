"""How Megatron slices each of a model's weights among its ranks, as the model's policy tells it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import nn

from shardwise.errors import ConfigError
from shardwise.materialize.adapters import unwrapped
from shardwise.policy import Policy, make_plan
from shardwise.policy.blocks import describe, find_backbones
from shardwise.policy.declaration import Heads
from shardwise.policy.plan import Projection
from shardwise.policy.splitting.vocabulary import declared_layers
from shardwise.policy.tree import Tree


class IndexRun(NamedTuple):
    """`length` indices of the model's tensor from `at` on. In the source they go from `start` in steps of `step`."""

    at: int
    length: int
    start: int
    step: int = 1

    def within(self, start: int, stop: int) -> IndexRun | None:
        """The part whose source lies between two indices, counted from the first."""
        first, end = (min(self.length, max(0, -((self.start - edge) // self.step))) for edge in (start, stop))
        if end <= first:
            return None
        return IndexRun(self.at + first, end - first, self.start + first * self.step - start, self.step)


@dataclass(frozen=True)
class Slicing:
    """Each rank holds its share of each of the `parts` of dimension `dim`, back to back."""

    dim: int
    parts: tuple[int, ...]
    order: tuple[IndexRun, ...] = ()  # from the joined parts to the model's tensor, if they differ
    transposed: bool = False  # the model has it as [in, out]
    vocabulary: bool = False
    heads: int | None = None


def slicings(model: nn.Module, policy: Policy | None, ranks: int, version: float) -> dict[int, Slicing]:
    """By the `id` of each parameter that is sliced."""
    backbones = find_backbones(model, policy)
    if not backbones:
        raise ConfigError(
            f"Megatron's files do not say how they are sliced, and {type(model).__name__} has no policy that does. "
            "Pass policy= with its attention, MLP and embedding."
        )
    found: dict[int, Slicing] = {}
    tree = Tree(model)
    for layer in (unwrapped(each) for backbone in backbones for each in declared_layers(tree, backbone)):
        for param in layer.parameters(recurse=False):
            found[id(param)] = Slicing(0, (param.shape[0],), vocabulary=True)
    fused = dict(_fused_attentions(model, policy))
    for region in make_plan(model, max(ranks, 2), policy).regions:
        for projection, is_column in (*((column, True) for column in region.columns), (region.row, False)):
            layer = unwrapped(model.get_submodule(projection.name))
            found |= _of_layer(layer, projection, is_column, fused.get(layer), version)
        for each in region.head_parameters:
            param = getattr(unwrapped(model.get_submodule(each.module)), each.attribute)
            found[id(param)] = Slicing(each.cut.dim, tuple(part.size for part in each.cut.parts))
    return found


def _fused_attentions(model: nn.Module, policy: Policy | None) -> Iterator[tuple[nn.Module, Any]]:
    for block, resolved in describe(model, policy).items():
        attention: Any
        for attention in (resolved.attention, resolved.cross_attention):
            if attention is not None and attention.layout is not None:
                yield unwrapped(model.get_submodule(block).get_submodule(attention.qkv[0])), attention


def _of_layer(
    layer: Any, projection: Projection, is_column: bool, attention: Any, version: float
) -> dict[int, Slicing]:
    parts, order, count = tuple(part.size for part in projection.parts), tuple[IndexRun, ...](), None
    if attention is not None:
        heads = Heads(attention.heads, attention.kv_heads, attention.head_size)
        if attention.layout == "codegen" or (version == 1 and heads.keys != heads.queries):
            raise ConfigError(
                f"Megatron's checkpoint version {version:g} has no order for the rows of {projection.name}, with its "
                f"layout {attention.layout!r} and {heads.keys} KV heads. Check the version and the policy."
            )
        parts = tuple(n * heads.size for n in (heads.queries, heads.keys, heads.keys))
        parts = parts if version == 0 else (sum(parts),)
        order, count = _order(heads, attention.layout, version), heads.queries
    dim = int(is_column == projection.transposed)
    found = {id(layer.weight): Slicing(dim, parts, order, projection.transposed, heads=count)}
    if is_column and layer.bias is not None:
        found[id(layer.bias)] = Slicing(0, parts, order, heads=count)
    return found


def _order(heads: Heads, layout: str, version: float) -> tuple[IndexRun, ...]:
    """Rows go by [kind, head, feature] in version 0, [head, feature, kind] in 1, and then [head, kind, feature]."""
    theirs = "concatenated" if version == 0 else "interleaved"
    if version != 1 and theirs == layout:
        return ()

    def source(kind: int, head: int) -> tuple[int, int]:
        return (head * 3 * heads.size + kind, 3) if version == 1 else (_first_row(heads, theirs, kind, head), 1)

    return tuple(
        IndexRun(_first_row(heads, layout, kind, head), heads.size, *source(kind, head))
        for kind, count in enumerate((heads.queries, heads.keys, heads.keys))
        for head in range(count)
    )


def _first_row(heads: Heads, layout: str, kind: int, head: int) -> int:
    """Of a query, key or value head, whose `kind` is 0, 1 or 2."""
    queries, keys, size = heads
    if layout == "concatenated":
        return ((0, queries, queries + keys)[kind] + head) * size
    each = queries // keys
    group, place = divmod(head, each) if kind == 0 else (head, each + kind - 1)
    return (group * (each + 2) + place) * size


def runs_by_rank(slicing: Slicing, lengths: Sequence[int]) -> list[list[IndexRun]] | None:
    """Where each rank's slice goes in the model's tensor. None if slices of these lengths do not make it up."""
    total = sum(slicing.parts)
    if slicing.vocabulary:  # the last rows are padding
        lengths = [min(stop, total) - min(start, total) for start, stop in pairwise(accumulate([0, *lengths]))]
    if sum(lengths) != total or any(part * length % total for part in slicing.parts for length in lengths):
        return None
    order, ends = slicing.order or (IndexRun(0, total, 0),), [0, *accumulate(slicing.parts)]
    by_rank = []
    for length in lengths:
        runs, offset = list[IndexRun](), 0
        for index, part in enumerate(slicing.parts):
            share = part * length // total
            held = (run.within(ends[index], ends[index] + share) for run in order)
            runs += [run._replace(start=run.start + offset) for run in held if run is not None]
            ends[index], offset = ends[index] + share, offset + share
        by_rank.append(runs)
    return by_rank
