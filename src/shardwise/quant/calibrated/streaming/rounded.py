"""The matrices that are rounded so far. With a journal, those of finished blocks are read when they are asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from shardwise.formats import Format, Packed
from shardwise.quant.calibrated.streaming.journal import Journal
from shardwise.quant.targets import Target


class RoundedMatrices(Mapping[Target, Packed]):
    def __init__(self, formats: Mapping[Target, Format], journal: Journal | None = None) -> None:
        self.formats, self._journal = formats, journal
        self._places: dict[Target, Packed | str] = {}  # or the journal's entry

    def __getitem__(self, target: Target) -> Packed:
        if isinstance(place := self._places[target], Packed):
            return place
        assert self._journal is not None
        return joined(target, self.formats[target], self._journal.read(place, f"{target.name}/"), [0])

    def __contains__(self, target: object) -> bool:
        return target in self._places

    def __iter__(self) -> Iterator[Target]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def add(self, matrices: Mapping[Target, Packed]) -> None:
        self._places |= matrices

    def save(self, entry: str, targets: Sequence[Target]) -> None:
        """Collective."""
        if self._journal is not None:
            parts = (named(target, 0, self[target]) for target in targets)
            self._journal.save(entry, {name: each for part in parts for name, each in part.items()})
            self.restore(entry, targets)

    def restore(self, entry: str, targets: Iterable[Target]) -> bool:
        """False if no run has saved them."""
        if self._journal is None or entry not in self._journal.entries:
            return False
        self._places |= dict.fromkeys(targets, entry)
        return True


def named(target: Target, piece: int, rows: Packed) -> dict[str, Tensor]:
    """Some rows of a matrix, to be sent or saved."""
    return {f"{target.name}/{piece}/{part}": each for part, each in rows.tensors().items()}


def joined(target: Target, format: Format, tensors: Mapping[str, Tensor], pieces: Sequence[int]) -> Packed:
    """The matrix whose pieces `named` gave."""
    parts = Packed.empty(format, *target.shape, device="meta").tensors()
    whole = (torch.cat([tensors[f"{target.name}/{piece}/{part}"] for piece in pieces]) for part in parts)
    return Packed(format, target.shape[1], *whole)
