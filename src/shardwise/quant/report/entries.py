"""A report's figures, and its matrices by block and by their place in it, as the table and the picture show them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MatrixReport:
    name: str  # as in `named_parameters()`
    block: str | None  # None for an embedding or an output layer
    shape: tuple[int, int]  # [outputs, inputs]
    bits: int
    group_size: int
    symmetric: bool
    bits_per_weight: float  # with the scales
    curvature: float | None = None
    predicted_damage: float | None = None
    gguf_type: str | None = None  # unless it is one of the plain ones, which `bits` tells


@dataclass(frozen=True)
class FloatReport:
    """A weight of a block that stays in floats, such as a router."""

    name: str
    block: str
    shape: tuple[int, ...]
    bits_per_weight: float


@dataclass(frozen=True)
class ReportData:
    """Perplexity, KL and agreement are None if no text was scored."""

    matrices: tuple[MatrixReport, ...]
    bits_per_weight: float  # the mean over the blocks' weights, `floats` included; biases and norms aside
    bytes_before: int
    bytes_after: int
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    kl: float | None = None  # from the model as it was, in nats a token
    scored_tokens: int = 0  # the predictions that perplexity and KL are means over
    floats: tuple[FloatReport, ...] = ()
    parameters: int = 0  # all of the model's, which the bytes hold
    top_token_agreement: float | None = None  # the share of those predictions whose likeliest token stays the same

    @property
    def bits_per_weight_in_all(self) -> float | None:
        """Every byte over every parameter."""
        return 8 * self.bytes_after / self.parameters if self.parameters else None


class MatrixCells:
    """A cell has one matrix, or several that only a number tells apart, as a block's experts."""

    def __init__(self, matrices: Sequence[MatrixReport]) -> None:
        has_blocks = any(each.block is not None for each in matrices)
        self.outside = [each for each in matrices if has_blocks and each.block is None]
        self.blocks: dict[str, list[MatrixReport]] = defaultdict(list)
        self.cells: dict[tuple[str, str], list[MatrixReport]] = defaultdict(list)
        for matrix in matrices:
            if matrix.block is not None or not has_blocks:
                block = layer_name(matrix) if matrix.block is None else matrix.block
                kind = layer_name(matrix).removeprefix(block).lstrip(".")
                self.blocks[block].append(matrix)
                self.cells[block, re.sub(r"(?<=\.)\d+(?=\.)", "*", kind) or "weight"].append(matrix)
        self.kinds = _endings(list(dict.fromkeys(kind for _, kind in self.cells)))
        self.labels = _without_shared_start(list(self.blocks))


def layer_name(matrix: MatrixReport | FloatReport) -> str:
    return matrix.name.removesuffix(".weight")


def mean(matrices: Iterable[MatrixReport | FloatReport], field: str) -> float | None:
    """Over the weights of those that have a finite value."""
    pairs = [(getattr(each, field), math.prod(each.shape)) for each in matrices]
    pairs = [(value, count) for value, count in pairs if value is not None and math.isfinite(value)]
    return sum(value * count for value, count in pairs) / sum(count for _, count in pairs) if pairs else None


def widths(matrices: Sequence[MatrixReport]) -> str:
    low, high = min(each.bits for each in matrices), max(each.bits for each in matrices)
    return str(low) if low == high else f"{low}-{high}"


def size(count: int) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:,.{2 if name == 'GB' else 1}f} {name}"


def as_text(name: str) -> str:
    """A module's name may hold anything, and must neither break a line nor drive a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in name)


def _endings(names: list[str]) -> dict[str, str]:
    """For each name, the fewest last parts that no other name ends in."""
    parts = {name: name.split(".") for name in names}
    found = {}
    for name, own in parts.items():
        others = [each for each in parts.values() if each is not own]
        count = next((n for n in range(1, len(own)) if all(each[-n:] != own[-n:] for each in others)), len(own))
        found[name] = as_text(".".join(own[-count:]))
    return found


def _without_shared_start(names: list[str]) -> dict[str, str]:
    parts = [name.split(".") for name in names]
    shared = 0
    while parts and all(len(each) > shared + 1 and each[shared] == parts[0][shared] for each in parts):
        shared += 1
    return {name: as_text(".".join(own[shared:])) for name, own in zip(names, parts, strict=True)}
