"""A report as a picture. It is drawn on a figure of its own, so it needs no display and leaves pyplot alone."""

import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import BoundaryNorm, ListedColormap, LogNorm
from matplotlib.figure import Figure

from shardwise.errors import ConfigError
from shardwise.quant.report.entries import MatrixCells, ReportData, as_text, layer_name, mean, size, widths
from shardwise.storage.durable import writing

_KINDS = ("png", "svg", "pdf")
_GREY, _BLUE, _INK = "#b4b9c0", "#2a6fb0", "#22262b"
_MOST_LABELS = 40  # along the blocks
_MOST_DIGITS = 100  # blocks whose cells still have room for their widths
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name with $ in it is no formula


def save_picture(report: ReportData, path: str | os.PathLike[str]) -> None:
    file = Path(path).expanduser()
    if (kind := file.suffix[1:].lower()) not in _KINDS:
        raise ConfigError(f"Cannot tell what kind of picture {file} is to be. End its name in .png, .svg or .pdf.")
    draw(report).savefig(content := io.BytesIO(), format=kind, dpi=130, facecolor="white")
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.getvalue())


def draw(report: ReportData) -> Figure:
    grid = MatrixCells(report.matrices)
    curvature = _values(grid, "curvature")
    maps = [_draw_curvature] * bool((curvature > 0).any()) + [_draw_bits] * bool(grid.blocks)
    heights = [1.15, *[0.75 + 0.25 * len(grid.kinds)] * len(maps)]
    width = min(16, max(9.5, 3.5 + 0.22 * len(grid.blocks)))
    figure = Figure(figsize=(width, sum(heights) + 0.8), layout="constrained")
    title = f"Quantized to {report.bits_per_weight:.3g} bits a weight in the blocks"
    if report.bits_per_weight_in_all is not None:
        title += f", {report.bits_per_weight_in_all:.3g} in all"
    figure.suptitle(title, x=0.01, ha="left", fontsize=14, fontweight="bold", color=_INK)
    top, *panels = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    _draw_totals(top, report)
    for panel, draw_map in zip(panels, maps, strict=True):
        axes, key = panel.subplots(1, 2, width_ratios=[width - 2, 0.14])
        draw_map(axes, key, grid)
        _label(axes, grid)
    if grid.outside:
        listed = [f"{as_text(layer_name(each))} at {each.bits} bits" for each in grid.outside]
        more = f", and {len(listed) - 3} more" if len(listed) > 3 else ""
        figure.supxlabel(f"Outside the blocks: {', '.join(listed[:3])}{more}", x=0.01, ha="left", size=9, **_LITERAL)
    return figure


def _values(grid: MatrixCells, field: str) -> Any:
    """[kinds, blocks], with NaN where there is nothing."""
    cells = [[mean(grid.cells.get((block, kind), []), field) for block in grid.blocks] for kind in grid.kinds]
    return np.array(cells, dtype=float)


def _draw_totals(panel: Any, report: ReportData) -> None:
    figures: list[tuple[str, Any, Any, Any]] = [
        ("Size", report.bytes_before, report.bytes_after, size),
        ("Perplexity", report.perplexity_before, report.perplexity_after, "{:,.2f}".format),
        ("KL, nats a token", 0.0, report.kl, "{:.3g}".format),
        ("Same top token", 1.0, report.top_token_agreement, "{:.1%}".format),
    ]
    for axes, (title, before, after, text) in zip(panel.subplots(1, len(figures)), figures, strict=True):
        axes.set_title(title, loc="left", size=11, color=_INK)
        if before is None or after is None:
            axes.text(0, 0.5, "not measured", color="grey", va="center", transform=axes.transAxes)
            axes.set_axis_off()
            continue
        lengths = [max(0, each) if math.isfinite(each) else 0 for each in (before, after)]
        bars = axes.barh(["before", "after"], lengths, color=[_GREY, _BLUE], height=0.7)
        axes.bar_label(bars, [text(before), text(after)], padding=4, color=_INK)
        axes.set(xlim=(0, 1.45 * max(lengths) or 1), xticks=[], ylim=(1.5, -0.5), frame_on=False)
        axes.tick_params(length=0)


def _draw_curvature(axes: Any, key: Any, grid: MatrixCells) -> None:
    values = _values(grid, "curvature")
    values = np.ma.masked_where(~(values > 0), values)
    scale = LogNorm(values.min() / 1.05, values.max() * 1.05)
    cells = axes.pcolormesh(values, cmap="YlOrRd", norm=scale, edgecolors="white", linewidth=0.4)
    axes.figure.colorbar(cells, cax=key).outline.set_visible(False)
    axes.set_title("Curvature: how much an error in these weights costs", loc="left", size=11, color=_INK)


def _draw_bits(axes: Any, key: Any, grid: MatrixCells) -> None:
    values = np.ma.masked_invalid(_values(grid, "bits"))
    used = range(math.floor(values.min()), math.ceil(values.max()) + 1)
    colours = ListedColormap(colormaps["Blues"]([0.06 + 0.15 * (bits - 2) for bits in used]))
    scale = BoundaryNorm(np.arange(used.start - 0.5, used.stop), len(used))
    cells = axes.pcolormesh(values, cmap=colours, norm=scale, edgecolors="white", linewidth=0.4)
    axes.figure.colorbar(cells, cax=key, ticks=used).outline.set_visible(False)
    key.tick_params(which="both", length=0)
    axes.set_title("Bits of a code", loc="left", size=11, color=_INK)
    style = {"ha": "center", "va": "center", "size": 8 if len(grid.blocks) <= 60 else 6.5}
    for column, block in enumerate(grid.blocks if len(grid.blocks) <= _MOST_DIGITS else ()):
        for row, kind in enumerate(grid.kinds):
            if held := grid.cells.get((block, kind)):
                colour = "white" if values[row, column] > 5.5 else _INK
                axes.text(column + 0.5, row + 0.5, widths(held), color=colour, in_layout=False, **style)


def _label(axes: Any, grid: MatrixCells) -> None:
    step = -(-len(grid.blocks) // _MOST_LABELS)
    labels = list(grid.labels.values())[::step]
    turned = {"rotation": 90} if max(map(len, labels)) > 3 and len(labels) > 6 else {}
    axes.set_xticks(np.arange(0, len(grid.blocks), step) + 0.5, labels, size=8, **turned, **_LITERAL)
    axes.set_yticks(np.arange(len(grid.kinds)) + 0.5, list(grid.kinds.values()), size=9, **_LITERAL)
    axes.set(ylim=(len(grid.kinds), 0), frame_on=False)
    axes.set_xlabel("Block", size=9)
    axes.tick_params(length=0)
