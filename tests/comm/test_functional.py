"""The differentiable collectives, against what one process computes from all ranks' inputs."""

import pytest
import torch

from shardwise import UsageError
from shardwise.comm import get_mesh
from shardwise.comm.functional import all_gather, all_reduce, all_to_all, copy_to_group, scatter
from shardwise.layout import SHARD, TENSOR, Cut, Part
from tests.support.ranks import TRANSPORTS, run_ranks

COUNTS = torch.tensor([[2, 0, 3], [0, 0, 0], [1, 0, 4]])  # from each rank to each; one neither sends nor receives


def derivatives(loss, inputs):
    (first,) = torch.autograd.grad(loss, inputs, create_graph=True)
    return first, *torch.autograd.grad(first.square().sum(), inputs)


def trade(axis):
    group = get_mesh(tensor=3 if axis == TENSOR else 1).group(axis)
    torch.manual_seed(0)
    whole = torch.randn(int(COUNTS.sum()), 2, 3, dtype=torch.float64, requires_grad=True)
    parcels = [
        rows.split(counts.tolist()) for rows, counts in zip(whole.split(COUNTS.sum(1).tolist()), COUNTS, strict=True)
    ]
    arrived = [torch.cat([theirs[rank] for theirs in parcels]) for rank in range(3)]

    def loss_of(rows, rank):
        return (rows.cumsum(0).sin() * (rank + 1)).sum()

    expected = derivatives(sum(map(loss_of, arrived, range(3))), whole)
    own = torch.cat(parcels[group.rank]).detach().requires_grad_()
    result = all_to_all(own, COUNTS[group.rank].tolist(), COUNTS[:, group.rank].tolist(), group)
    assert torch.equal(result, arrived[group.rank])
    mine = [each.split(COUNTS.sum(1).tolist())[group.rank] for each in expected]
    torch.testing.assert_close(list(derivatives(loss_of(result, group.rank), own)), mine)
    with pytest.raises(UsageError, match="Cannot trade 2 rows"):
        all_to_all(torch.ones(2), [1, 1, 1], [1, 1, 1], group)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("axis", [TENSOR, SHARD])
def test_all_to_all_has_first_and_second_derivatives(axis, transport):
    run_ranks(3, trade, axis, transport=transport)


def compiled(backend):
    group, cut = get_mesh(tensor=2).group(TENSOR), Cut(0, (Part(4, 2, 1, shared=False), Part(3)))

    def block(x, weight):
        x = copy_to_group(x, group)
        first, second = all_reduce(x @ weight, group), all_reduce(x.cos() @ weight, group)
        spread = all_gather(scatter(first * second.sin(), cut, group).tanh(), cut, group)
        return all_to_all(spread, [1 + group.rank, 2 - group.rank], [[1, 2], [2, 1]][group.rank], group)

    torch.manual_seed(0)
    inputs = torch.randn(3, 5, requires_grad=True), torch.randn(2, 5, 7)[group.rank].requires_grad_()
    outputs = [function(*inputs) for function in (block, torch.compile(block, backend=backend, fullgraph=True))]
    eager, traced = ([output, *torch.autograd.grad(output.square().sum(), inputs)] for output in outputs)
    torch.testing.assert_close(traced, eager)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_the_collectives_compile_into_one_graph(backend):
    run_ranks(2, compiled, backend)
