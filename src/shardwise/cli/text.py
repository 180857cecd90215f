"""Results as text."""

import json
import math
from collections.abc import Sequence
from typing import Any

from rich.cells import cell_len

from shardwise.launch.terminal import printable


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"


def size(count: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def table(rows: Sequence[Sequence[str]]) -> str:
    # A name comes from the file, and must not start a line or a column of its own.
    cells = [[printable(cell).replace("\n", r"\n").replace("\t", r"\t") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = ("".join(c + " " * (w + 2 - cell_len(c)) for c, w in zip(row, widths, strict=True)) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def json_line(result: dict[str, Any]) -> str:
    """Strict JSON in ASCII, with null for NaN and infinity."""

    def finite(value: Any) -> Any:
        if isinstance(value, list):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({key: finite(value) for key, value in result.items()}, allow_nan=False)
