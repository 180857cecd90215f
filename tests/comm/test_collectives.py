import random
from pathlib import Path

import pytest
import torch

from shardwise import ConfigError, RankError, ShardwiseError
from shardwise.comm import get_mesh
from shardwise.comm.transports.base import Gather, Messages, Reduce, chunk_of
from shardwise.kernels import native, wide_dtype
from shardwise.layout import SHARD, TENSOR
from tests.support.ranks import TRANSPORTS, rest_pools, run_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64]


def random_cases(world, dtypes):
    """Lists of (every rank's tensor, chunk). Some chunks leave the last ranks nothing; some take many rounds."""
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(12):
        case = []
        for _ in range(draw.randint(1, 4)):
            numel = draw.choice([0, 1, 2, 7, 1000, 65_537, 400_001])
            chunk = draw.choice([-(-numel // world), -(-numel // world) + 3, numel])
            case.append((torch.randint(-9, 9, (world, numel)).to(draw.choice(dtypes)), chunk))
        yield case


def check_all_gather(transport=None):
    transport = transport or get_mesh().everyone
    for case in random_cases(transport.size, [*DTYPES, torch.uint8, torch.int64]):
        items = []
        for index, (values, chunk) in enumerate(case):
            whole = torch.zeros_like(values[0])
            shard = chunk_of(values[0], chunk, transport.rank)
            in_place = chunk_of(whole, chunk, transport.rank).copy_(shard) if index % 2 else shard
            items.append(Gather(in_place, whole, chunk))
        transport.all_gather(items).wait()
        assert all(torch.equal(item.whole, values[0]) for item, (values, _) in zip(items, case, strict=True))


def check_reduce_scatter(transport=None):
    transport, draw = transport or get_mesh().everyone, random.Random(1)
    for case in random_cases(transport.size, DTYPES):
        items, expected = [], []
        for values, chunk in case:
            absent, accumulate, may_round = draw.randrange(2 * transport.size), draw.random() < 0.5, draw.random() < 0.5
            values[absent : absent + 1] = 0
            total = chunk_of(values.to(wide_dtype(values.dtype)).sum(0), chunk, transport.rank)
            shard = torch.full_like(total, 1.0 if accumulate else torch.nan)
            whole = None if absent == transport.rank else values[transport.rank]
            items.append(Reduce(whole, shard, chunk, values.shape[1], values.dtype, accumulate, may_round))
            expected.append(total * 0.25 + accumulate)
        transport.reduce_scatter(items, 0.25).wait()
        torch.testing.assert_close([item.shard for item in items], expected, rtol=0, atol=0)


def check_all_to_all(transport=None):
    transport, draw = transport or get_mesh().everyone, random.Random(2)
    torch.manual_seed(0)
    ranks = range(transport.size)
    for sizes in [0], [0, 1, 7], [0, 3, 1000], [0, 5, 400_001], [174_720, 262_080]:  # the last fill a round exactly
        table = [[torch.randint(255, (draw.choice(sizes),), dtype=torch.uint8) for _ in ranks] for _ in ranks]
        sent, expected = table[transport.rank], [row[transport.rank] for row in table]
        received = Messages(torch.zeros_like(torch.cat(expected)), list(map(len, expected)))
        transport.all_to_all(Messages(torch.cat(sent), list(map(len, sent))), received).wait()
        assert torch.equal(received.data, torch.cat(expected))


def check_mesh_calls():
    mesh = get_mesh()
    for case in random_cases(mesh.world_size, [torch.float32, torch.bfloat16, torch.int64]):
        for values, _ in case:
            assert torch.equal(mesh.all_reduce(values[mesh.rank].clone()), values.sum(0))
            assert torch.equal(mesh.all_reduce(values[mesh.rank].clone(), "max"), values.amax(0))
            mine = values[mesh.rank].clone()
            mesh.broadcast(mine, mesh.world_size - 1, "test")
            assert torch.equal(mine, values[-1])
    assert mesh.share({"é": "x" * mesh.rank}) == [{"é": "x" * rank} for rank in range(mesh.world_size)]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("check", [check_all_gather, check_reduce_scatter, check_all_to_all, check_mesh_calls])
def test_collectives_give_what_one_process_computes(check, world, transport):
    run_ranks(world, check, transport=transport)


def along_each_axis(sizes):
    mesh = get_mesh(**sizes)
    for axes in (*((axis,) for axis in mesh.shape.other()), mesh.shape.other()):
        for check in check_all_gather, check_reduce_scatter, check_all_to_all:
            check(mesh.transport(*axes))
    return {mesh.transport(axis).name for axis in mesh.shape.other()}


@pytest.mark.parametrize("sizes", [{"shard": 2}, {"tensor": 2}, {"sequence": 2, "tensor": 2}], ids=str)
def test_every_axis_runs_on_the_transport_that_poisons_its_outputs(sizes):
    assert run_ranks(4, along_each_axis, sizes, transport="deferred") == [{"deferred"}] * 4


def transport_name():
    return get_mesh().transport(SHARD).name


@pytest.mark.skipif(not hasattr(native.library(), "sw_all_gather"), reason="needs the native library, on Linux")
def test_shared_memory_is_the_default_and_can_be_switched_off():
    assert run_ranks(2, transport_name) == ["shared memory"] * 2
    assert run_ranks(2, transport_name, transport="gloo") == ["gloo"] * 2


def sums_along_axes():
    mesh, sums = get_mesh(tensor=2), []
    for axis in (mesh.transport(SHARD), mesh.transport(TENSOR)):
        sums.append(torch.tensor(10.0**mesh.rank))
        axis.all_reduce(sums[-1])
    with pytest.raises(ConfigError, match="3 does not divide 4"):
        get_mesh(tensor=3)
    return (mesh.data_rank, mesh.index(TENSOR)), *map(int, sums)


def test_the_ranks_of_a_tensor_group_are_adjacent():
    expected = [((0, 0), 101, 11), ((0, 1), 1010, 11), ((1, 0), 101, 1100), ((1, 1), 1010, 1100)]
    assert run_ranks(4, sums_along_axes) == expected


class Taken(ConfigError):
    pass


def fail_on_one_rank(error):
    mesh = get_mesh()

    def work():
        with mesh.together("outer"), mesh.together("loading"):
            if mesh.rank == 1:
                raise error
            mesh.all_reduce(torch.ones(3))

    with pytest.raises(ShardwiseError) as caught:
        work()
    return type(caught.value), str(caught.value), mesh.all_reduce(torch.ones(())).item()


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_failure_on_one_rank_is_raised_on_all_and_the_job_can_go_on(transport):
    results = run_ranks(3, fail_on_one_rank, Taken("bad key"), transport=transport)
    assert results == [(ConfigError, "On rank 1: bad key", 3)] * 3
    results = run_ranks(3, fail_on_one_rank, OSError("disk"), transport=transport)
    assert results == [(ShardwiseError, "On rank 1: loading failed with OSError: disk", 3)] * 3


def make_different_calls():
    mesh = get_mesh()
    with pytest.raises(RankError, match="rank 0 is in step, rank 2 is in export"):
        mesh.barrier("export" if mesh.rank == 2 else "step")


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_different_calls_are_named_instead_of_hanging(transport):
    run_ranks(3, make_different_calls, transport=transport)


def polling_threads():
    get_mesh(tensor=2), get_mesh(shard=2)
    return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")].count("gloo_tcp_loop\n")


@pytest.mark.skipif(not hasattr(native.library(), "sw_all_gather"), reason="needs the native library, on Linux")
def test_ranks_that_share_memory_keep_no_gloo_group_but_the_default_one():
    assert min(run_ranks(4, polling_threads, transport="gloo")) > 1
    rest_pools()
    assert run_ranks(4, polling_threads) == [1] * 4
