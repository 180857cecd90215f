from itertools import islice
from typing import Any

import pytest
import torch

from shardwise.errors import ConfigError, DataError
from shardwise.train.loader import Loader


def job(samples: int, ranks: int, micro: int, **options: Any) -> list[Loader]:
    return [
        Loader(range(samples), micro_batch_size=micro, data_rank=rank, data_size=ranks, collate_fn=list, **options)
        for rank in range(ranks)
    ]


def read(loaders: list[Loader], rounds: int | None = None) -> list[int]:
    """The samples that all ranks see, round by round, in rank order."""
    batches = islice(zip(*loaders, strict=True), rounds)
    return [sample for per_rank in batches for batch in per_rank for sample in batch]


@pytest.mark.parametrize(("ranks", "micro"), [(2, 3), (3, 2), (4, 1)])
def test_each_epoch_has_its_own_order_on_any_number_of_ranks(ranks: int, micro: int) -> None:
    alone, together = job(24, 1, 6), job(24, ranks, micro)
    first, second = read(alone), read(alone)
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second
    assert [read(together), read(together)] == [first, second]


def test_the_seed_and_nothing_else_sets_the_order() -> None:
    state = torch.get_rng_state()
    assert read(job(24, 1, 4, seed=1)) == read(job(24, 1, 4, seed=1)) != read(job(24, 1, 4, seed=2))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("samples", "drop_last", "expected"),
    [
        (7, False, [[[0, 1], [6]], [[2, 3], [0]], [[4, 5], [1]]]),
        (7, True, [[[0, 1]], [[2, 3]], [[4, 5]]]),
        (1, False, [[[0]], [[0]], [[0]]]),
    ],
)
def test_a_short_last_round_is_even_or_dropped(samples: int, drop_last: bool, expected: list[Any]) -> None:
    loaders = job(samples, 3, 2, shuffle=False, drop_last=drop_last)
    assert [list(loader) for loader in loaders] == expected
    assert {len(loader) for loader in loaders} == {len(expected[0])}


@pytest.mark.parametrize(("ranks", "micro"), [(1, 6), (2, 3), (3, 1)])
@pytest.mark.parametrize(("rounds", "state"), [(1, (1, 6)), (3, (1, 18)), (4, (2, 0))])
def test_another_rank_count_resumes_in_place(ranks: int, micro: int, rounds: int, state: tuple[int, int]) -> None:
    unbroken, saved, resumed = job(24, 1, 6), job(24, 2, 3), job(24, ranks, micro)
    expected = [sample for _ in range(4) for sample in read(unbroken)]
    seen = read(saved) + read(saved, rounds)
    assert saved[0].state_dict() == saved[1].state_dict() == {"epoch": state[0], "consumed": state[1]}
    for loader in resumed:
        loader.load_state_dict(saved[0].state_dict())
    while resumed[0].epoch < 4:
        seen += read(resumed)
    assert seen == expected


def test_resuming_where_no_whole_round_is_left_starts_the_next_epoch() -> None:
    (loader,) = job(10, 1, 4, drop_last=True, shuffle=False)
    loader.load_state_dict({"epoch": 0, "consumed": 8})
    assert (loader.epoch, list(loader)) == (1, [[0, 1, 2, 3], [4, 5, 6, 7]])


def test_samples_are_collated_as_torch_does() -> None:
    dataset = [{"x": torch.full((2,), float(index)), "y": index} for index in range(4)]
    (batch,) = Loader(dataset, micro_batch_size=2, data_rank=1, data_size=2, shuffle=False)
    torch.testing.assert_close(batch, {"x": torch.tensor([[2.0, 2.0], [3.0, 3.0]]), "y": torch.tensor([2, 3])})


def test_data_that_cannot_be_loaded() -> None:
    with pytest.raises(DataError, match="empty"):
        job(0, 1, 1)
    with pytest.raises(DataError, match="5 samples, fewer than the 6"):
        job(5, 2, 3, drop_last=True)
    with pytest.raises(DataError, match="has 5 samples"):
        job(5, 1, 1)[0].load_state_dict({"epoch": 0, "consumed": 6})
    with pytest.raises(ConfigError, match="map-style"):
        Loader(iter([1]), micro_batch_size=1, data_rank=0, data_size=1)
