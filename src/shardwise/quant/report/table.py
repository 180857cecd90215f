"""A report as plain text: a line for each block, and the totals last, where a terminal leaves them in view."""

import math
from collections import Counter
from collections.abc import Sequence

from shardwise.quant.report.entries import (
    FloatReport,
    MatrixCells,
    MatrixReport,
    ReportData,
    as_text,
    layer_name,
    mean,
    size,
    widths,
)

_BAR = 12  # characters, for the sharpest block
_HEADER_EVERY = 40  # lines


def table(report: ReportData) -> str:
    parts = [*(_matrices(report.matrices, report.floats) if report.matrices else ()), _totals(report)]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _matrices(matrices: Sequence[MatrixReport], floats: Sequence[FloatReport]) -> list[list[str]]:
    grid = MatrixCells(matrices)
    inside = [each for block in grid.blocks.values() for each in block]
    group, symmetric = Counter((each.group_size, each.symmetric) for each in inside).most_common(1)[0][0]
    has_types = any(each.gguf_type for each in matrices)

    def cell(held: Sequence[MatrixReport]) -> str:
        if has_types:
            return ",".join(sorted({each.gguf_type or f"Q{each.bits}_0" for each in held}))
        sizes = sorted({each.group_size for each in held})
        marks = "*" * any(each.symmetric != symmetric for each in held)
        return widths(held) + ("" if sizes == [group] else f"/{','.join(map(str, sizes))}") + marks if held else ""

    curvatures = {name: mean(block, "curvature") for name, block in grid.blocks.items()}
    bars = _bars(curvatures)
    header = ["Block", *grid.kinds.values(), "Bits", *(["Curvature", ""] if bars else [])]
    rows = []
    for index, (name, block) in enumerate(grid.blocks.items()):
        if index % _HEADER_EVERY == 0:
            rows.append(header)
        cells = [cell(grid.cells.get((name, kind), [])) for kind in grid.kinds]
        bits = mean([*block, *(each for each in floats if each.block == name)], "bits_per_weight")
        rows.append([grid.labels[name], *cells, f"{bits:.2f}"])
        if bars:
            rows[-1] += ["" if curvatures[name] is None else f"{curvatures[name]:.2e}", bars.get(name, "").ljust(_BAR)]
    kinds = ("asymmetric", "symmetric")
    legend = [f"Widths of the codes, {kinds[symmetric]}, in groups of {group}. Bits is a block's mean with the scales."]
    if any(each.group_size != group for each in matrices):
        legend.append("After / comes another group size.")
    if any(each.symmetric != symmetric for each in matrices):
        legend.append(f"* marks {kinds[not symmetric]} groups.")
    if has_types:
        legend = ["GGUF's types. Bits is a block's mean with the scales."]
    legend += [f"{as_text(layer_name(each))}: {cell([each])}{'' if has_types else ' bits'}" for each in grid.outside]
    if floats:
        count, largest = sum(math.prod(each.shape) for each in floats), max(floats, key=lambda e: math.prod(e.shape))
        share = count / (count + sum(math.prod(each.shape) for each in inside))
        legend.append(f"{share:.1%} of the blocks' weights stay in floats, such as {as_text(layer_name(largest))}.")
    return [_aligned(rows), legend]


def _bars(values: dict[str, float | None]) -> dict[str, str]:
    """On a logarithmic scale, from the flattest to the sharpest."""
    logs = {name: math.log(value) for name, value in values.items() if value is not None and value > 0}
    low, high = min(logs.values(), default=0), max(logs.values(), default=0)
    return {name: "#" * (1 + round((_BAR - 1) * (log - low) / (high - low or 1))) for name, log in logs.items()}


def _totals(report: ReportData) -> list[str]:
    before, after = report.perplexity_before, report.perplexity_after
    rows = [["", "Before", "After", ""], ["Size", size(report.bytes_before), size(report.bytes_after), ""]]
    if report.bytes_before:
        rows[-1][-1] = f"{report.bytes_after / report.bytes_before:.2f}x"
    rows.append(["Bits a weight in the blocks", "", f"{report.bits_per_weight:.3f}", ""])
    if report.parameters:
        overall = (f"{8 * each / report.parameters:.3f}" for each in (report.bytes_before, report.bytes_after))
        rows.append(["Bits a weight in all", *overall, ""])
    if report.scored_tokens:
        rows.append(["Predicted tokens scored", *[f"{report.scored_tokens:,}"] * 2, ""])
    if before is not None and after is not None:
        rows.append(["Perplexity", f"{before:,.3f}", f"{after:,.3f}", f"{after / before - 1:+.1%}"])
    if report.kl is not None:
        rows.append(["KL, nats a token", "0", f"{report.kl:.4g}", ""])
    if report.top_token_agreement is not None:
        rows.append(["Same top token", "100%", f"{report.top_token_agreement:.1%}", ""])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]).rstrip() for row in rows]
