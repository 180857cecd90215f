"""A file of packed rows, which the ranks map."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from shardwise.data.marks import ID_MASK, Marked, count_targets
from shardwise.data.packing import Packer, Windows, pack


@dataclass(frozen=True)
class RowLayout:
    seq_len: int
    share: float = 0.0  # see `Windows`
    held_out: bool = False
    packer: Packer = "tight"


@dataclass(frozen=True)
class TokenFile:
    """Rows of `seq_len + 1` marked tokens: each but the last is an input, and each but the first may be a target."""

    path: Path
    seq_len: int
    rows: int
    tokens: int  # without the padding
    targets: int
    largest_id: int
    digest: str
    cut_chats: int  # documents with a prompt that no row could hold

    @property
    def padding(self) -> float:
        return 1 - self.tokens / (self.rows * (self.seq_len + 1))

    def open(self) -> Marked:
        return np.memmap(self.path, np.uint32, "r", shape=(self.rows, self.seq_len + 1))


def write_token_file(parts: Iterable[Marked], packing: RowLayout, path: Path) -> TokenFile:
    width, digest = packing.seq_len + 1, xxhash.xxh3_128()
    windows = Windows(width, packing.share, packing.held_out)
    rows = tokens = targets = largest_id = 0
    with path.open("wb") as file:
        for row in pack(windows.cut(parts), width, packing.packer):
            # Zeros are no targets, and a causal model's earlier tokens cannot see them.
            file.write(content := row.tobytes().ljust(4 * width, b"\0"))
            digest.update(content)
            rows, tokens, targets = rows + 1, tokens + len(row), targets + count_targets(row)
            largest_id = max(largest_id, int((row & ID_MASK).max()))
    return TokenFile(path, packing.seq_len, rows, tokens, targets, largest_id, digest.hexdigest(), windows.cut_chats)
