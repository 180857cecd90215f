"""The cases of the sweep. They lie in two test files, since one worker runs all of a file."""

import random

import pytest

from tests.architectures.shrinking import CLASSES
from tests.architectures.table import measure, read_table

_SAMPLE = random.Random(0).sample(list(CLASSES), 2)


def cases(first, last):
    names = [name for name in CLASSES if first <= name[0] <= last]
    return [pytest.param(name, marks=() if name in _SAMPLE else pytest.mark.exhaustive) for name in names]


def check(model_type, folder):
    found = measure(model_type, folder)
    assert found.verdict == read_table()[model_type].verdict, found.left_out
