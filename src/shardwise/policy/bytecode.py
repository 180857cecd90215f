"""What a module's own code reads when it is called, judged from its bytecode."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import nn

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NO_ARGUMENTS = (("PRECALL", 0), ("CALL", 0))
_UNCHANGED_BY_A_CUT = ("dtype", "device", "requires_grad", "is_cuda")


def attribute_chains(module: nn.Module) -> frozenset[tuple[str, ...]]:
    """Each chain such as ("lm_head", "weight", "T") in `forward` and the methods that it reaches."""
    return _chains_of_class(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _chains_of_class(kind: Any) -> frozenset[tuple[str, ...]]:
    chains: set[tuple[str, ...]] = set()
    seen, pending = set(), ["forward"]
    while pending:
        name = pending.pop()
        if name in seen:
            continue
        seen.add(name)
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and base is not nn.Module:
                found = set(_chains(inspect.unwrap(function).__code__))
                chains |= found
                pending += [chain[0] for chain in found]
    return frozenset(chains)


def _chains(code: CodeType) -> Iterator[tuple[str, ...]]:
    chain: tuple[str, ...] = ()
    for instruction in dis.get_instructions(code):
        if instruction.opname in _LOADS:
            chain += (instruction.argval,)
        # A call with no arguments continues a chain, as in `get_input_embeddings().weight`.
        elif (
            chain
            and instruction.opname != "EXTENDED_ARG"
            and (instruction.opname, instruction.arg) not in _NO_ARGUMENTS
        ):
            yield chain
            chain = ()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)


def reads_weight(module: nn.Module, layer_names: set[str]) -> bool:
    """Whether its code uses the weight of a layer that goes by one of these names, other than by calling the layer."""
    return any(
        name in layer_names and chain[index + 1 : index + 2] in (("weight",), ("bias",))
        for chain in attribute_chains(module)
        if chain[-1] not in _UNCHANGED_BY_A_CUT
        for index, name in enumerate(chain)
    )


def names_used(module: nn.Module) -> set[str]:
    return {name for chain in attribute_chains(module) for name in chain}


def numbers_used(module: nn.Module) -> dict[str, int]:
    """The whole numbers that its code reads from its attributes, and from its config's as "config.name"."""
    own, numbers = vars(module), {}
    for first, *rest in sorted(attribute_chains(module)):
        if first == "config" and rest:
            numbers[f"config.{rest[0]}"] = getattr(own.get("config"), rest[0], None)
        else:
            numbers[first] = own.get(first)
    return {name: value for name, value in numbers.items() if type(value) is int}
