"""DeepSpeed's `injection_policy`: for each class of block, how the names of its row-parallel layers end."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from shardwise.errors import ConfigError
from shardwise.policy.plan import Region
from shardwise.policy.splitting.derived import Guess, Layers
from shardwise.policy.tree import Tree, matrix_of

_EXAMPLE = "{T5Block: ('SelfAttention.o', 'EncDecAttention.o', 'DenseReluDense.wo')}"


def injected_regions(
    tree: Tree, injection_policy: Mapping[Any, Any], declared: Sequence[Region], ranks: int
) -> Iterator[Region]:
    """The regions of the blocks that no policy covers. In the others, the names must agree with the policy's."""
    if not isinstance(injection_policy, Mapping):
        raise ConfigError(f"injection_policy must be a dict such as {_EXAMPLE}, not {injection_policy!r}.")
    declared_rows = {tree.modules[region.row.name] for region in declared}
    seen: set[nn.Module] = set()
    for kind, endings in injection_policy.items():
        for block, rows in _named_rows(tree, kind, endings).items():
            if not seen.isdisjoint(rows):
                raise ConfigError(f"injection_policy names layers of {tree.label(block)} twice. Give one class only.")
            seen.update(rows)
            if covered := [module for module in block.modules() if module in declared_rows]:
                _check_agreement(tree, block, rows, covered)
            else:
                yield from _derive(tree, block, rows, ranks)


def _named_rows(tree: Tree, kind: Any, endings: Any) -> dict[nn.Module, list[nn.Module]]:
    endings = (endings,) if isinstance(endings, str) else endings
    is_class = isinstance(kind, type) and issubclass(kind, nn.Module)
    are_names = isinstance(endings, Sequence) and all(isinstance(each, str) and each.strip(".") for each in endings)
    if not (is_class and are_names and endings):
        raise ConfigError(
            f"injection_policy maps a class of block to the ends of layers' names, as in {_EXAMPLE}, not {kind!r} to "
            f"{endings!r}. Anything more goes in a shardwise.Policy, given as policy=."
        )
    blocks = [module for module in tree.modules.values() if isinstance(module, kind)]
    if not blocks:
        raise ConfigError(f"injection_policy names {kind.__name__}, but {tree.label(tree.model)} holds none.")
    named: set[nn.Module] = set()
    for ending in endings:
        suffix = f".{ending.strip('.')}"
        found = [each for block in blocks for name, each in block.named_modules() if f".{name}".endswith(suffix)]
        if not found:
            names = [name for name, module in blocks[-1].named_modules() if module in _linear_layers(blocks[-1])]
            raise ConfigError(
                f"injection_policy names '{ending}', but no layer of {kind.__name__} ends so. Its linear layers: "
                f"{', '.join(names) or 'none'}."
            )
        named.update(found)
    return {block: [module for module in block.modules() if module in named] for block in blocks}


def _check_agreement(tree: Tree, block: nn.Module, rows: list[nn.Module], covered: list[nn.Module]) -> None:
    if rows != covered:
        given, known = (
            [tree.name(row).removeprefix(f"{tree.name(block)}.") for row in each] for each in (rows, covered)
        )
        raise ConfigError(
            f"injection_policy makes {given} the row-parallel layers of {tree.label(block)}, but its policy says "
            f"{known}. Name those, or leave injection_policy out."
        )


def _linear_layers(module: nn.Module) -> list[nn.Module]:
    if matrix_of(module) is not None:
        return [module]
    return [layer for child in module.children() for layer in _linear_layers(child)]


def _derive(tree: Tree, block: nn.Module, rows: list[nn.Module], ranks: int) -> Iterator[Region]:
    """From the inside out, a row layer takes the other linear layers of the first module around it that has any."""
    for row in rows:
        tree.matrix(row)
    taken: set[nn.Module] = set()
    regions: dict[nn.Module, Region] = {}
    for scope in reversed(list(block.modules())):
        free = [layer for layer in _linear_layers(scope) if layer not in taken]
        own_rows, columns = [each for each in free if each in rows], [each for each in free if each not in rows]
        if len(own_rows) > 1 and columns:
            raise Guess(
                f"Cannot tell which layers of {tree.label(scope)} lead to {tree.label(own_rows[0])} and which to "
                f"{tree.label(own_rows[1])}. Declare the architecture in a shardwise.Policy."
            )
        if own_rows and columns:
            regions[own_rows[0]] = Layers(tree, columns, own_rows[0], frozenset(taken)).region(ranks)
            taken.update(scope.modules())
    for row in rows:
        if row not in regions:
            raise ConfigError(
                f"injection_policy names {tree.label(row)}, but no linear layer of its block is left to lead to it. "
                "Name only the last layer of each attention and MLP."
            )
        yield regions[row]
