"""Which rows make a batch, and their tensors. No state: step k's batch can be had without the earlier ones."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from shardwise.data.marks import ID_MASK, START, TARGET, Marked


def batch_rows(step: int, batch_size: int, rows: int, seed: int) -> list[int]:
    """The rows of global batch `step`, counted from 0. Each pass over the data takes every row once, in a new order."""
    places = (divmod(place, rows) for place in range(step * batch_size, (step + 1) * batch_size))
    return [_shuffled(index, rows, f"{seed} {epoch}") for epoch, index in places]


def _shuffled(index: int, size: int, key: str) -> int:
    """A keyed permutation of range(size), by a Feistel network: it needs no table, and no library's random stream."""
    bits = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            noise = int.from_bytes(blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest())
            left, right = right, left ^ (noise & mask)
        index = left << bits | right
        if index < size:  # otherwise follow the cycle until it comes back into range
            return index


@dataclass(frozen=True)
class TokenBatch:
    input_ids: Tensor  # [rows, length]
    position_ids: Tensor | None  # restart at each document; None where every row is one document
    places: Tensor  # [targets], into the flattened inputs: where each target is predicted
    targets: Tensor  # [targets]
    tokens: Tensor | None = None  # into the flattened inputs: all but the padding. Only with `last_tokens`


def make_batch(rows: Marked, device: torch.device, packed: bool = True, last_tokens: bool = False) -> TokenBatch:
    """Tensors for `rows`. Unless `packed`, each document gets a row of its own, padded on the right.

    The last column predicts nothing, so it is an input only with `last_tokens`.
    """
    if not len(rows):  # a rank with nothing to do still takes part in the step
        rows = np.array([[START, 0]], np.uint32)
    if not packed:
        documents = [part for row in rows for part in np.split(_trim(row), np.flatnonzero(row & START)[1:])]
        width = max(map(len, documents))
        rows = np.stack([np.pad(document, (0, width - len(document))) for document in documents])
    rows = np.pad(_trim(rows), ((0, 0), (0, int(last_tokens))))
    inputs, labels = rows[:, :-1], rows[:, 1:].reshape(-1)
    columns = np.arange(inputs.shape[1])
    offsets = np.maximum.accumulate(np.where(inputs & START, columns, 0), axis=1)
    places = np.flatnonzero(labels & TARGET)

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(device, non_blocking=True)

    position_ids = tensor(columns - offsets) if offsets.any() else None
    tokens = tensor(np.flatnonzero(in_documents(inputs))) if last_tokens else None
    return TokenBatch(tensor(inputs & ID_MASK), position_ids, tensor(places), tensor(labels[places] & ID_MASK), tokens)


def in_documents(rows: Marked) -> np.ndarray:
    """Whether each token has a target of its own document at or after it. The others change no loss."""
    documents = np.cumsum((rows & START) != 0, axis=1)
    of_targets = np.where(rows & TARGET, documents, rows.shape[1] + 1)
    return np.minimum.accumulate(of_targets[:, ::-1], axis=1)[:, ::-1] == documents


def _trim(rows: Marked) -> Marked:
    """Drop the columns after the last target: they cannot change the loss."""
    return rows[..., : np.nonzero(rows & TARGET)[-1].max(initial=1) + 1]
