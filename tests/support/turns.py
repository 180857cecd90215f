"""Keeps the default run short where a test has a grid of cases."""

import itertools

import pytest


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def in_turns(*axes):
    """The whole grid when the run is exhaustive, and otherwise its diagonal, which has each value of each axis."""
    axes = [list(axis) for axis in axes]
    diagonal = {tuple(turn % len(axis) for axis in axes) for turn in range(max(map(len, axes)))}
    for places in itertools.product(*(range(len(axis)) for axis in axes)):
        sides = [axis[place] for axis, place in zip(axes, places, strict=True)]
        values = [each for side in sides for each in (side if isinstance(side, tuple) else (side,))]
        yield pytest.param(*values) if places in diagonal else extra(*values)
