"""The grids on simulated meshes, with no engine, and their packed forms."""

import random
from types import SimpleNamespace

import pytest
import torch

from shardwise.export.model import ExportedModel, LazyTensor
from shardwise.export.writers.quantized import write_quantized
from shardwise.layout import Box, Cut, Part
from shardwise.quant.folder import PackedSpec, QuantizedFolder
from shardwise.quant.moq.grid import MoqGrid
from shardwise.quant.moq.groups import Groups
from shardwise.quant.moq.packing import entry_for
from shardwise.train.moq.weights import RoundedWeight
from tests.support.layouts import layout_of
from tests.train.moq.support import rounded


def on_mesh(weight, grid, layout=None):
    """What the ranks make of it, put together."""
    layout, ranks, out = layout or layout_of(tuple(weight.shape)), [], torch.full_like(weight, torch.nan)
    for rank in range(layout.mesh.ranks):
        shard = torch.zeros(layout.shard_shape(rank))
        for piece in layout.pieces(rank):
            shard[piece.local.slices] = weight[piece.logical.slices]
        sharded = SimpleNamespace(layout=layout, rank=rank, precise=shard, working=torch.zeros_like(shard))
        ranks.append(RoundedWeight("weight", sharded, grid.groups))
    for rank in ranks:
        rank.is_split = any(each.share.splits_groups() for each in ranks)
    fitting = {rank: rank.fit(grid) for rank in ranks}
    while fitting:
        asked = {}
        for rank in ranks:
            try:
                asked[rank], op = next(fitting[rank])
            except StopIteration as done:
                rank.write(grid, done.value, 0.0)
                del fitting[rank]
        if asked and ranks[0].is_split:
            total = asked[ranks[0]].new_full((2, grid.groups.count), -torch.inf if op == "max" else 0)
            for rank, own in asked.items():
                total[:, rank.share.span] = (torch.maximum if op == "max" else torch.add)(
                    total[:, rank.share.span], own
                )
            for rank, own in asked.items():
                own.copy_(total[:, rank.share.span])
    for rank in ranks:
        for piece in layout.pieces(rank.sharded.rank):
            held, made = out[piece.logical.slices], rank.sharded.working[piece.local.slices]
            assert held.isnan().all() or torch.equal(held, made)
            held.copy_(made)
    return out


def draw_case(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = draw.choice([(5, 64), (64, 6), (6, 96), (12, 37), (4, 6, 3, 3), (3, 4, 6), (2, 2)])
    bits = draw.choice([1, 2, 3, 4, 7, 8, 9, 13, 16])
    grid = {"bits": bits, "symmetric": bits < 3 or draw.random() < 0.5}
    transposed = len(shape) == 2 and draw.random() < 0.4
    if draw.random() < 0.5:
        grid["groups"] = draw.choice([1, 2, 3, 6, 10])
        groups = Groups.runs(shape, grid["groups"])
    else:
        grid |= {"group_size": draw.choice([5, 32, 64]), "transposed": transposed}
        inputs = shape[0] if transposed else torch.Size(shape[1:]).numel()
        groups = Groups.along_inputs(shape, inputs, grid["group_size"], transposed)
    dim = draw.randrange(len(shape))
    size = shape[dim]
    cuts = [Cut(dim, (Part(size),)), Cut(dim, (Part(1, groups=1, shared=True), Part(size - 1)))]
    cut = draw.choice([None, *cuts, Cut(dim, (Part(size),), pad_to=4)])
    layout = layout_of(shape, draw.randint(1, 3), draw.random() < 0.8, draw.randint(1, 3), cut)
    return torch.randn(shape, generator=generator) * 0.02, grid, groups, layout, transposed


@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 1500), marks=pytest.mark.exhaustive)])
def test_every_mesh_gives_the_grid_of_the_whole_tensor(seeds):
    for seed in seeds:
        weight, settings, groups, layout, _ = draw_case(seed)
        grid = MoqGrid(groups, settings["bits"], settings["symmetric"])
        alone = on_mesh(weight, grid)
        assert torch.equal(on_mesh(weight, grid, layout), alone), seed
        # The oracle's mean is a float, which now and then falls on the other side of a float16.
        tolerance = 2**-10 if grid.bits < 3 else 0
        torch.testing.assert_close(alone, rounded(weight, **settings), rtol=tolerance, atol=0, msg=str(seed))
        noisy = MoqGrid(groups, max(3, grid.bits), grid.symmetric, noise_key=seed * 0x01000193 % 2**32)
        assert torch.equal(on_mesh(weight, noisy, layout), on_mesh(weight, noisy)), seed


def test_a_folder_holds_every_grid_exactly(tmp_path):
    items, expected = {}, {}
    for seed in range(120):
        weight, settings, groups, _, transposed = draw_case(seed)
        key = seed if seed % 3 == 0 and settings["bits"] > 2 else None
        grid = MoqGrid(groups, settings["bits"], settings["symmetric"], key)
        weight += seed % 2  # far from zero, which no `Packed` holds
        as_matrix = transposed if weight.dim() == 2 else None
        items[f"w{seed}"] = LazyTensor(*entry_for(grid, as_matrix, grid.symmetric, weight.clone))
        expected[f"w{seed}"] = on_mesh(weight, grid)
    assert 10 < sum(isinstance(item.spec, PackedSpec) for item in items.values()) < 110
    write_quantized(ExportedModel(items), tmp_path)
    with QuantizedFolder(tmp_path) as folder:
        for name, weight in expected.items():
            assert torch.equal(folder.read(name), weight), name
            box = Box((1,) * weight.dim(), tuple(weight.shape))
            folder.read_into(name, box, part := torch.empty(box.shape))
            assert torch.equal(part, weight[box.slices]), name


def test_stochastic_rounding_is_unbiased_and_follows_its_key():
    weight = torch.full((200, 200), 0.3 / 8)
    weight[0, 0] = -1  # so the step is an eighth
    one, two = (
        on_mesh(weight, MoqGrid(Groups.runs((200, 200), 1), 4, noise_key=key)).flatten()[1:] * 8 for key in (7, 2**31)
    )
    assert set(one.tolist()) == {0, 1}
    assert one.mean() == pytest.approx(0.3, abs=0.01)
    for product in (one * two, one[1:] * one[:-1], one[200:] * one[:-200]):
        assert product.mean() == pytest.approx(0.09, abs=0.006)


@pytest.mark.parametrize(("bits", "symmetric"), [(1, True), (2, True), (4, True), (4, False), (16, False)])
def test_groups_with_no_range_stay_finite_and_near(bits, symmetric):
    weight = torch.tensor([0.0, 1e-30, 0.25, -3.0])[:, None].repeat(1, 8)
    result = on_mesh(weight, MoqGrid(Groups.runs((4, 8), 4), bits, symmetric))
    torch.testing.assert_close(result, weight, rtol=1 / 8 if symmetric else 1e-3, atol=1e-7)
