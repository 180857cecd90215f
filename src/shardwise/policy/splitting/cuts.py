"""How heads and MLP widths are shared among the ranks. Pure arithmetic."""

from typing import NamedTuple

from shardwise.errors import ConfigError
from shardwise.layout import Part
from shardwise.policy.declaration import Heads

CODEGEN_BLOCKS = 4
_LARGEST_UNIT, _FEWEST_UNITS = 64, 8


class Column(NamedTuple):
    parts: tuple[Part, ...]
    idle_width: int


class Cuts(NamedTuple):
    """The cuts of a region's layers, and the sizes that its code must know, as they are whole and on each rank."""

    columns: tuple[Column, ...]
    row: tuple[Part, ...]
    whole: dict[str, int]
    local: tuple[dict[str, int], ...]


def _length(parts: tuple[Part, ...], ranks: int, rank: int) -> int:
    return sum(stop - start for start, stop, _ in (part.span(ranks, rank) for part in parts))


def _counts(heads: Heads) -> dict[str, int]:
    queries, keys, size = heads
    counts = {"heads": queries, "kv_heads": keys, "heads_per_kv": queries // keys}
    return {**counts, "width": queries * size, "kv_width": keys * size}


def attention_cuts(heads: Heads, layout: str | None, ranks: int) -> Cuts:
    """`layout` is None for three separate layers. A rank with no query head is told the sizes of a stand-in."""
    queries, keys, size = heads
    group = queries // keys
    columns: tuple[Column, ...]
    row: tuple[Part, ...]
    if layout == "interleaved":
        unit = (group + 2) * size
        stand_in, row = Heads(group, 1, size), (Part(queries * size, group * size),)
        columns = (Column((Part(keys * unit, unit),), unit),)
    elif layout == "codegen":
        if group > 1 or queries % CODEGEN_BLOCKS:
            raise ConfigError(
                f"The layout 'codegen' needs a multiple of {CODEGEN_BLOCKS} heads and as many KV heads, "
                f"not {queries} and {keys}. Check the policy's layout."
            )
        stand_in = Heads(CODEGEN_BLOCKS, CODEGEN_BLOCKS, size)
        row = (Part(queries * size // CODEGEN_BLOCKS, size),) * CODEGEN_BLOCKS
        columns = (Column(row * 3, 3 * CODEGEN_BLOCKS * size),)
    else:
        # Without grouped queries, a rank beyond the last head has no use for a copy of any key.
        groups = keys if group > 1 else None
        query, key = Part(queries * size, size, groups), Part(keys * size, size, groups, shared=group > 1)
        stand_in, row = Heads(1, 1, size), (query,)
        separate = tuple(Column((part,), size) for part in (query, key, key))
        columns = separate if layout is None else (Column((query, key, key), 3 * size),)
    shares = [_length(row, ranks, rank) // size for rank in range(ranks)]
    local = [Heads(share, -(-share // group), size) if share else stand_in for share in shares]
    return Cuts(columns, row, _counts(heads), tuple(map(_counts, local)))


def with_gates(cuts: Cuts) -> Cuts:
    """For a query layer that gives twice as much for each head."""
    query, *others = cuts.columns
    parts = tuple(Part(2 * part.size, 2 * part.unit, part.groups) for part in query.parts)
    return cuts._replace(columns=(Column(parts, 2 * query.idle_width), *others))


def per_head(cuts: Cuts, length: int = 1) -> tuple[Part, ...]:
    """The cut of something that has `length` entries for each query head."""
    size = cuts.whole["width"] // cuts.whole["heads"]
    return tuple(Part(part.size // size * length, part.unit // size * length, part.groups) for part in cuts.row)


def width_part(width: int, ranks: int) -> Part:
    """Cuts fall on round numbers where that costs little balance, so that no quantization group spans two ranks."""
    unit = _LARGEST_UNIT
    while unit > 1 and (width % unit or width // unit < _FEWEST_UNITS * ranks):
        unit //= 2
    return Part(width, unit)


def mlp_cuts(width: int, matrices: tuple[int, ...], ranks: int) -> Cuts:
    """`matrices` says for each column layer how many of that width it holds, back to back."""
    part = width_part(width, ranks)
    local = tuple({"width": _length((part,), ranks, rank) or 1} for rank in range(ranks))
    return Cuts(tuple(Column((part,) * count, count) for count in matrices), (part,), {"width": width}, local)
