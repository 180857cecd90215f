"""Boxes are checked against numpy arrays whose elements are their own indices."""

import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardwise.errors import ConfigError
from shardwise.layout import Box, Coord, Cut, Layout, Part, overlaps, row_bounds

seeded = settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=[HealthCheck.too_slow])
PADDING = -1

shapes = st.lists(st.integers(0, 13), max_size=3).map(tuple)


def attention(kv_heads: int, queries_per_kv: int, head: int) -> tuple[Part, ...]:
    keys = Part(kv_heads * head, head, kv_heads, shared=True)
    return Part(kv_heads * queries_per_kv * head, head, kv_heads), keys, keys


@st.composite
def parts(draw: st.DrawFn, size: int) -> tuple[Part, ...]:
    """Fused parts of unequal sizes, each with units and groups that divide it."""

    def divisor(number: int) -> int:
        return draw(st.sampled_from([n for n in range(1, max(number, 1) + 1) if number % n == 0]))

    edges = [0, *sorted(draw(st.lists(st.integers(0, size), max_size=2))), size]
    result = []
    for length in np.diff(edges).tolist():
        unit = divisor(length)
        groups = divisor(length // unit) if draw(st.booleans()) else None
        result.append(Part(length, unit, groups, shared=draw(st.booleans())))
    return tuple(result)


@st.composite
def layouts(draw: st.DrawFn, shape: tuple[int, ...] | None = None) -> Layout:
    shape = draw(shapes) if shape is None else shape
    kind = draw(st.sampled_from(["fused", "fused", "padded", None])) if shape else None
    cut = None
    if kind is not None:
        dim = draw(st.integers(0, len(shape) - 1))
        size = shape[dim]
        cut = Cut(dim, draw(parts(size))) if kind == "fused" else Cut(dim, (Part(size),), draw(st.integers(1, 4)))
    return Layout(shape, draw(st.integers(1, 5)), draw(st.booleans()), draw(st.integers(1, 5)), cut)


def logical(layout: Layout) -> np.ndarray:
    return np.arange(math.prod(layout.shape)).reshape(layout.shape)


def shard(layout: Layout, coord: Coord) -> np.ndarray:
    values = np.full(layout.shard_shape(coord), PADDING)
    for piece in layout.pieces(coord):
        assert piece.local.shape == piece.logical.shape == values[piece.local.slices].shape
        assert (values[piece.local.slices] == PADDING).all(), "two pieces claim the same place"
        values[piece.local.slices] = logical(layout)[piece.logical.slices]
    return values


@seeded
@given(layouts())
def test_primary_boxes_tile_the_tensor_once(layout: Layout) -> None:
    owners = np.zeros(layout.shape, dtype=int)
    for coord in layout.coords():
        for piece in layout.pieces(coord):
            assert piece.logical.numel > 0
            assert piece.logical.meet(Box.whole(layout.shape)) == piece.logical
            owners[piece.logical.slices] += piece.primary
    assert (owners == 1).all()


@seeded
@given(layouts())
def test_local_boxes_tile_the_shard_but_for_padding(layout: Layout) -> None:
    padding = sum((shard(layout, coord) == PADDING).sum() for coord in layout.coords())
    expected = 0
    if layout.cut is not None and layout.cut.pad_to is not None:
        (local,) = {layout.local_shape(coord) for coord in layout.coords()}
        length, multiple = local[layout.cut.dim], layout.cut.pad_to
        assert length % multiple == 0
        assert 0 <= length * layout.tensor_size - layout.cut.size < multiple * layout.tensor_size
        copies = 1 if layout.sharded else layout.data_size
        expected = (math.prod(local) * layout.tensor_size - math.prod(layout.shape)) * copies
    assert padding == expected


@seeded
@given(layouts().filter(lambda layout: layout.shape and layout.sharded))
def test_gathered_shards_are_the_local_tensor(layout: Layout) -> None:
    ungathered = Layout(layout.shape, tensor_size=layout.tensor_size, cut=layout.cut)
    for tensor in range(layout.tensor_size):
        shards = [shard(layout, Coord(data, tensor)) for data in range(layout.data_size)]
        local = shard(ungathered, Coord(0, tensor))
        assert local.shape == layout.local_shape(Coord(0, tensor))
        assert np.array_equal(np.concatenate(shards), local)
        assert [len(rows) for rows in shards] == np.diff(row_bounds(len(local), layout.data_size)).tolist()


@seeded
@given(shapes.flatmap(lambda shape: st.tuples(layouts(shape), layouts(shape))))
def test_overlaps_reshard_between_any_two_layouts(pair: tuple[Layout, Layout]) -> None:
    source, target = pair
    saved = [(shard(source, coord), [p for p in source.pieces(coord) if p.primary]) for coord in source.coords()]
    for coord in target.coords():
        values = np.full(target.shard_shape(coord), PADDING)
        for held, pieces in saved:
            for from_box, to_box in overlaps(pieces, target.pieces(coord)):
                assert (values[to_box.slices] == PADDING).all(), "an element was copied twice"
                values[to_box.slices] = held[from_box.slices]
        assert np.array_equal(values, shard(target, coord))


@seeded
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.integers(1, 9))
def test_whole_query_heads_land_beside_their_keys(kv_heads: int, queries_per_kv: int, head: int, ranks: int) -> None:
    cut, query_heads = Cut(0, attention(kv_heads, queries_per_kv, head)), kv_heads * queries_per_kv
    layout = Layout((cut.size,), tensor_size=ranks, cut=cut)
    owned = []
    for coord in layout.coords():
        heads = shard(layout, coord).reshape(-1, head) // head
        assert (heads == heads[:, :1]).all()
        queries, keys, values = np.split(heads[:, 0], heads[:, 0].searchsorted([query_heads, query_heads + kv_heads]))
        assert len(keys) > 0
        assert np.array_equal(keys + kv_heads, values)
        assert np.array_equal(queries // queries_per_kv, (keys - query_heads).repeat(len(queries) // len(keys)))
        owned += queries.tolist()
    assert owned == list(range(query_heads))


@pytest.mark.parametrize(
    ("cut", "expected"),
    [
        (Cut(0, attention(3, 3, 1)), [[0, 1, 2, 3, 4, 5, 9, 10, 12, 13], [6, 7, 8, 11, 14]]),  # 9 heads, 3 KV heads
        (Cut(0, attention(1, 4, 1)), [[0, 1, 4, 5], [2, 3, 4, 5]]),
        (Cut(0, (Part(6, unit=2),)), [[0, 1, 2, 3], [4, 5]]),
        (Cut(0, (Part(5),), pad_to=2), [[0, 1, 2, 3], [4, PADDING, PADDING, PADDING]]),
    ],
)
def test_what_two_tensor_ranks_hold(cut: Cut, expected: list[list[int]]) -> None:
    layout = Layout((cut.size,), tensor_size=2, cut=cut)
    assert [shard(layout, coord).tolist() for coord in layout.coords()] == expected


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((), [(), (0,), (0,)]), ((4, 7), [(2, 7), (2, 7), (0, 7)]), ((7,), [(3,), (3,), (1,)])],
)
def test_the_last_data_ranks_may_hold_nothing(shape: tuple[int, ...], expected: list[tuple[int, ...]]) -> None:
    layout = Layout(shape, data_size=3)
    assert [layout.shard_shape(coord) for coord in layout.coords()] == expected


def test_cuts_that_do_not_fit() -> None:
    with pytest.raises(ConfigError, match="whole units of 4"):
        Part(10, unit=4)
    with pytest.raises(ConfigError, match="one plain part"):
        Cut(0, (Part(4), Part(4)), pad_to=8)
    with pytest.raises(ConfigError, match="does not fit the shape"):
        Layout((4, 6), cut=Cut(1, (Part(4),)))
    with pytest.raises(ConfigError, match="positive sizes"):
        Layout((4,), data_size=0)
