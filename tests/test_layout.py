"""Boxes are checked against numpy arrays whose elements are their own indices."""

import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardwise.errors import ConfigError
from shardwise.layout import SHARD, TENSOR, Box, Cut, Layout, MeshShape, Part, Split, overlaps
from tests.support.layouts import layout_of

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
    sizes = {
        name: draw(st.integers(1, most)) for name, most in {"replica": 2, "shard": 5, "other": 2, "tensor": 5}.items()
    }
    mesh = MeshShape.of(**{name: sizes[name] for name in draw(st.permutations(list(sizes)))})
    return Layout.of(shape, mesh, cut, draw(st.sampled_from([None, (SHARD,), (SHARD,), (SHARD, "other")])))


def logical(layout: Layout) -> np.ndarray:
    return np.arange(math.prod(layout.shape)).reshape(layout.shape)


def shard(layout: Layout, rank: int) -> np.ndarray:
    values = np.full(layout.shard_shape(rank), PADDING)
    for piece in layout.pieces(rank):
        assert piece.local.shape == piece.logical.shape == values[piece.local.slices].shape
        assert (values[piece.local.slices] == PADDING).all(), "two pieces claim the same place"
        values[piece.local.slices] = logical(layout)[piece.logical.slices]
    return values


@seeded
@given(layouts())
def test_primary_boxes_tile_the_tensor_once(layout: Layout) -> None:
    owners = np.zeros(layout.shape, dtype=int)
    for rank in range(layout.mesh.ranks):
        for piece in layout.pieces(rank):
            assert piece.logical.numel > 0
            assert piece.logical.meet(Box.whole(layout.shape)) == piece.logical
            owners[piece.logical.slices] += piece.primary
    assert (owners == 1).all()


@seeded
@given(layouts())
def test_local_boxes_tile_the_shard_but_for_padding(layout: Layout) -> None:
    padding = sum((shard(layout, rank) == PADDING).sum() for rank in range(layout.mesh.ranks))
    expected = 0
    if layout.cut is not None and layout.cut.pad_to is not None:
        (local,) = {layout.unsharded.shard_shape(rank) for rank in range(layout.mesh.ranks)}
        length, multiple = local[layout.cut.dim], layout.cut.pad_to
        assert length % multiple == 0
        ranks = layout.mesh.size(TENSOR)
        assert 0 <= length * ranks - layout.cut.size < multiple * ranks
        copies = layout.mesh.ranks // (ranks * layout.shard_size)
        expected = (math.prod(local) * ranks - math.prod(layout.shape)) * copies
    assert padding == expected


@seeded
@given(layouts().filter(lambda layout: layout.shape and layout.sharded))
def test_gathered_shards_are_the_local_tensor(layout: Layout) -> None:
    for group in layout.mesh.groups(*layout.splits[-1].axes):
        shards, local = [shard(layout, rank) for rank in group], shard(layout.unsharded, group[0])
        assert np.array_equal(np.concatenate(shards), local)
        chunks = [len(rows) for rows in torch.empty(len(local)).chunk(len(group))]
        assert [len(rows) for rows in shards] == chunks + [0] * (len(group) - len(chunks))


@seeded
@given(layouts(), st.data())
def test_the_holders_of_a_box_include_each_primary_copy_of_it(layout: Layout, data: st.DataObject) -> None:
    edges = [sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))) for size in layout.shape]
    box = Box(tuple(start for start, _ in edges), tuple(stop for _, stop in edges))
    pieces = ((rank, piece) for rank in range(layout.mesh.ranks) for piece in layout.pieces(rank))
    assert {rank for rank, piece in pieces if piece.primary and piece.logical.meet(box)} <= set(layout.holders(box))


def test_splits_compose_over_any_axes() -> None:
    """Stacked experts: by expert, each expert's features over the tensor axis, and what is left by rows."""
    mesh, whole = MeshShape.of(shard=2, expert=2, tensor=3), np.arange(5 * 7).reshape(5, 7)
    splits = Split(("expert",), Cut(0, (Part(5),))), Split((TENSOR,), Cut(1, (Part(7),))), Split((SHARD,))
    for rank, (rows, expert, tensor) in enumerate(np.ndindex(2, 2, 3)):
        local = np.array_split(np.array_split(whole, 2)[expert], 3, axis=1)[tensor]
        assert np.array_equal(shard(Layout((5, 7), mesh, splits), rank), np.array_split(local, 2)[rows])


@pytest.mark.parametrize("axes", [(), ("a",), ("b",), ("c",), ("a", "c"), ("b", "c"), ("a", "b", "c")])
def test_groups_are_the_lines_and_planes_of_the_grid(axes: tuple[str, ...]) -> None:
    mesh, dims = MeshShape.of(a=2, b=3, c=4), ["abc".index(axis) for axis in axes]
    grid = np.moveaxis(np.arange(24).reshape(2, 3, 4), dims, range(3 - len(dims), 3))
    expected = grid.reshape(-1, mesh.size(*axes)).tolist()
    assert [list(group) for group in mesh.groups(*axes)] == expected
    assert all(mesh.index(rank, *axes) == place for group in expected for place, rank in enumerate(group))
    assert all(len({rank // mesh.span(*axes) for rank in group}) == 1 for group in expected)


@seeded
@given(shapes.flatmap(lambda shape: st.tuples(layouts(shape), layouts(shape))))
def test_overlaps_reshard_between_any_two_layouts(pair: tuple[Layout, Layout]) -> None:
    source, target = pair
    saved = [(shard(source, rank), [p for p in source.pieces(rank) if p.primary]) for rank in range(source.mesh.ranks)]
    for rank in range(target.mesh.ranks):
        values = np.full(target.shard_shape(rank), PADDING)
        for held, pieces in saved:
            for from_box, to_box in overlaps(pieces, target.pieces(rank)):
                assert (values[to_box.slices] == PADDING).all(), "an element was copied twice"
                values[to_box.slices] = held[from_box.slices]
        assert np.array_equal(values, shard(target, rank))


@seeded
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.integers(1, 9))
def test_whole_query_heads_land_beside_their_keys(kv_heads: int, queries_per_kv: int, head: int, ranks: int) -> None:
    cut, query_heads = Cut(0, attention(kv_heads, queries_per_kv, head)), kv_heads * queries_per_kv
    layout = layout_of((cut.size,), tensor_size=ranks, cut=cut)
    owned = []
    for rank in range(layout.mesh.ranks):
        heads = shard(layout, rank).reshape(-1, head) // head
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
    layout = layout_of((cut.size,), tensor_size=2, cut=cut)
    assert [shard(layout, rank).tolist() for rank in range(layout.mesh.ranks)] == expected


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((), [(), (0,), (0,)]), ((4, 7), [(2, 7), (2, 7), (0, 7)]), ((7,), [(3,), (3,), (1,)])],
)
def test_the_last_data_ranks_may_hold_nothing(shape: tuple[int, ...], expected: list[tuple[int, ...]]) -> None:
    layout = layout_of(shape, data_size=3)
    assert [layout.shard_shape(rank) for rank in range(layout.mesh.ranks)] == expected


def test_cuts_that_do_not_fit() -> None:
    with pytest.raises(ConfigError, match="whole units of 4"):
        Part(10, unit=4)
    with pytest.raises(ConfigError, match="one plain part"):
        Cut(0, (Part(4), Part(4)), pad_to=8)
    with pytest.raises(ConfigError, match="does not fit the shape"):
        layout_of((4, 6), cut=Cut(1, (Part(4),)))
    with pytest.raises(ConfigError, match="positive sizes"):
        MeshShape.of(shard=0)
