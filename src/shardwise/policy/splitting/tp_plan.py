"""Splits a model by the `tp_plan` that transformers gives it: a style for each pattern of names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from shardwise.errors import ConfigError, ModelError
from shardwise.policy.blocks import match
from shardwise.policy.bytecode import reads_weight
from shardwise.policy.plan import Plan, Projection, Region
from shardwise.policy.splitting.cuts import width_part
from shardwise.policy.splitting.derived import Layers
from shardwise.policy.splitting.vocabulary import output_layers
from shardwise.policy.tree import Tree, unwrapped
from shardwise.torch_internals import parameters_of

_LATENT = "mla_kv_a_proj"  # of latent attention: all heads read a part of its output, past any column layer
_ROLES = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "gathering",
    "colwise_rep": "gathering",
    "rowwise_split_input": "scattering",
    "rowwise_rep": "scattering",
    "embedding_rowwise": "vocabulary",
    # These stay whole. The norms of single heads are found again by their size.
    "replicated_with_grad_allreduce": "whole",
    "replicate": "whole",
    "local_params": "whole",
    _LATENT: "whole",
}


class _Entry(NamedTuple):
    module: nn.Module
    parameter: str | None
    style: str


def planned_by_transformers(tree: Tree, covered: set[nn.Module], ranks: int) -> tuple[Plan, list[nn.Module]]:
    """The split of the linear layers outside the `covered` modules, and the layers that may be cut by token."""
    roles: defaultdict[str, list[nn.Module]] = defaultdict(list)
    head_parameters, latent = [], set()
    heads = {head for module in tree.modules.values() if _own_plan(module) for head in output_layers(tree, module)}
    for module, parameter, style in dict.fromkeys(_entries(tree.model)):
        if module in covered:
            continue
        role = _ROLES.get(style) if isinstance(style, str) else None
        if role is None or (parameter is not None and role not in ("column", "whole")):
            what = tree.label(module) if parameter is None else f"'{parameter}' of {tree.label(module)}"
            raise ModelError(
                f"The model's tp_plan gives {what} the style {style!r}, which shardwise does not support. Declare the "
                "architecture in a shardwise.Policy, or take that entry out of model.tp_plan to leave it whole."
            )
        if style == _LATENT:
            latent.add(next(tree.ancestors(module)))
        if parameter is None:
            roles["vocabulary" if module in heads else role].append(module)
        elif role == "column":
            head_parameters.append((module, parameter))
    rows = [row for row in roles["row"] if next(tree.ancestors(row)) not in latent]
    regions = _regions(tree, roles["column"], rows, head_parameters, ranks)
    inside = {tree.modules[layer.name] for region in regions for layer in (*region.columns, region.row)}
    # Layers that form no region pass whole activations to each other, which is right whatever lies between them.
    gathering = _projections(tree, [*roles["gathering"], *roles["column"]], inside, ranks, by_output=True)
    scattering = _projections(tree, [*roles["scattering"], *roles["row"]], inside, ranks, by_output=False)
    return Plan(ranks, regions, (), gathering, scattering), roles["vocabulary"]


def _own_plan(module: nn.Module) -> dict[str, str]:
    return vars(module).get("_tp_plan") or {}


def _entries(module: nn.Module) -> Iterator[_Entry]:
    """The outermost plan includes those of the models in it. It may name layers that this configuration lacks."""
    if not _own_plan(module):
        for child in module.children():
            yield from _entries(child)
    for pattern, style in _own_plan(module).items():
        yield from (_Entry(unwrapped(found), None, style) for found in match(module, pattern))
        path, _, name = pattern.rpartition(".")
        for holder in map(unwrapped, match(module, path) if path else [module]):
            if parameters_of(holder).get(name) is not None:
                yield _Entry(holder, name, style)


def _regions(
    tree: Tree, columns: list[nn.Module], rows: list[nn.Module], parameters: list[tuple[nn.Module, str]], ranks: int
) -> tuple[Region, ...]:
    """The same layer of every block is in a region, or none is: blocks may share their keys and values."""
    by_parent: defaultdict[nn.Module, list[nn.Module]] = defaultdict(list)
    for layer in (*columns, *rows):
        by_parent[next(tree.ancestors(layer))].append(layer)
    kinds: defaultdict[str, list[Region | None]] = defaultdict(list)
    for row in rows:
        parent = next(tree.ancestors(row))
        siblings = [layer for layer in by_parent[parent] if layer is not row]
        own_parameters = [place for place in parameters if place[0] is parent]
        region = None
        if siblings and set(rows).isdisjoint(siblings):
            with suppress(ConfigError):
                region = Layers(tree, siblings, row, head_parameters=own_parameters, vouched=True).region(ranks)
        kinds[re.sub(r"\.\d+\.", ".*.", tree.name(row))].append(region)
    return tuple(region for regions in kinds.values() if all(regions) for region in regions if region)


def _projections(
    tree: Tree, layers: list[nn.Module], inside: set[nn.Module], ranks: int, by_output: bool
) -> tuple[Projection, ...]:
    projections = []
    for layer in layers:
        matrix, name = tree.matrix(layer), tree.name(layer)
        if layer in inside or any(reads_weight(module, {name.rpartition(".")[2]}) for module in tree.ancestors(layer)):
            continue
        part = width_part(matrix.outputs if by_output else matrix.inputs, ranks)
        projections.append(Projection(name, (part,), matrix.transposed))
    return tuple(projections)
