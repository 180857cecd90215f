"""A marked token is its id, plus bits for what the packer and the loss need to know."""

import numpy as np
from numpy.typing import NDArray

START = np.uint32(1 << 31)  # first of its document: it attends to nothing earlier
TARGET = np.uint32(1 << 30)  # the loss asks the model to predict it
SAME_ROW = np.uint32(1 << 29)  # beside START, until packing: this document is from the same row of data as the last
ID_MASK = np.uint32((1 << 29) - 1)
Marked = NDArray[np.uint32]


def as_start(marked: Marked) -> Marked:
    """A copy that opens a document. Nothing comes before its first token, so that is no target."""
    marked = marked.copy()
    marked[:1] = marked[:1] & ID_MASK | START
    return marked


def count_targets(marked: Marked) -> int:
    return int(np.count_nonzero(marked & TARGET))
