"""Keeps the default run short where a test has a grid of cases."""

import itertools

import pytest


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def in_turns(rows, columns):
    """Every row with every column when the run is exhaustive, and otherwise the dark squares of that chessboard."""
    for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
        values = [each for side in (row, column) for each in (side if isinstance(side, tuple) else (side,))]
        yield extra(*values) if (i + j) % 2 else pytest.param(*values)
