"""The data loader that `initialize` returns. Its place in the data does not depend on the number of ranks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from shardwise.errors import ConfigError, DataError


class Loader:
    """Yields this rank's micro-batches, from where it stands to the end of the epoch.

    An epoch is one order of the samples, set by `seed` and the epoch's number. Each *round* takes the next
    `micro_batch_size * data_size` of them, and every rank gets its own run of the round. A short last round is dropped
    with `drop_last`; otherwise it is filled from the start of the epoch until it divides evenly among the ranks.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        micro_batch_size: int,
        data_rank: int,
        data_size: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        if micro_batch_size < 1 or not 0 <= data_rank < data_size:
            raise ConfigError(f"Cannot load micro-batches of {micro_batch_size} for rank {data_rank} of {data_size}.")
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise ConfigError(
                f"The training data needs len() and indexing, which {type(dataset).__name__} lacks. "
                "Pass a map-style dataset, or leave training_data out and feed the engine from your own loader."
            )
        self.dataset = dataset
        self.epoch = 0
        self._consumed = 0  # samples of this epoch handed out, over all ranks
        self._size, self._round = len(dataset), micro_batch_size * data_size
        self._rank, self._ranks = data_rank, data_size
        self._collate = collate_fn or default_collate
        self._drop_last, self._shuffle, self.seed = drop_last, shuffle, seed
        self._order: tuple[tuple[int, int], np.ndarray] | None = None
        if self._size == 0:
            raise DataError("The training data is empty. Give a dataset with at least one sample.")
        if len(self) == 0:
            raise DataError(
                f"The training data has {self._size} samples, fewer than the {self._round} that give each rank one "
                "micro-batch. Lower the micro-batch size, or switch 'dataloader_drop_last' off."
            )

    def __len__(self) -> int:
        """The micro-batches in a whole epoch, the same on every rank."""
        return self._size // self._round if self._drop_last else -(-self._size // self._round)

    def __iter__(self) -> Iterator[Any]:
        while True:
            count = min(self._round, self._size - self._consumed)
            each = -(-count // self._ranks)
            start = self._consumed + self._rank * each
            batch = self._fetch(self._epoch_order().take(range(start, start + each), mode="wrap").tolist())
            # Move on before yielding, so that a checkpoint made after this batch resumes at the next one.
            epoch_ends = self._seek(self.epoch, self._consumed + count)
            yield batch
            if epoch_ends:
                return

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "consumed": self._consumed}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        epoch, consumed = state["epoch"], state["consumed"]
        if epoch < 0 or not 0 <= consumed <= self._size:
            raise DataError(
                f"Cannot resume at sample {consumed} of epoch {epoch}: the training data has {self._size} samples. "
                "Resume with the data that the run was saved with."
            )
        self._seek(epoch, consumed)

    def _seek(self, epoch: int, consumed: int) -> bool:
        """Goes to that place or, if no round is left there, to the next epoch. Tells whether it did the latter."""
        spent = self._size - consumed < (self._round if self._drop_last else 1)
        self.epoch, self._consumed = (epoch + 1, 0) if spent else (epoch, consumed)
        return spent

    def _epoch_order(self) -> np.ndarray:
        if self._order is None or self._order[0] != (self.seed, self.epoch):
            order = np.arange(self._size)
            if self._shuffle:
                # RandomState's stream is frozen, so a run resumes in the same order after an upgrade.
                np.random.RandomState([self.seed % 2**32, (self.seed >> 32) % 2**32, self.epoch]).shuffle(order)
            self._order = (self.seed, self.epoch), order
        return self._order[1]

    def _fetch(self, indices: list[int]) -> Any:
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return self._collate(fetch_many(indices) if fetch_many else [self.dataset[index] for index in indices])
