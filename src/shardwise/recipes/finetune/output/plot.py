"""A run's training and validation losses as a picture."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_MOST_POINTS = 1000


def draw_losses(losses: Mapping[int, float], evals: Sequence[Sequence[Any]], best: Sequence[Any] | None) -> Figure:
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    points = np.array(sorted(losses.items())).reshape(-1, 2)
    means = [part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS) or 1) if len(part)]
    axes.plot(*np.array(means).reshape(-1, 2).T, color="#2a6fb0", linewidth=1, label="training")
    if evals:
        axes.plot(*zip(*evals, strict=True), "o-", color="#d1662b", markersize=4, label="validation")
    if best:
        axes.plot(*best, "*", color="#22262b", markersize=11, label=f"best: step {best[0]:,}")
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    return figure


def as_png(figure: Figure) -> bytes:
    figure.savefig(content := io.BytesIO(), format="png", dpi=110, facecolor="white")
    return content.getvalue()
