"""One group of ranks on several hosts."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from shardwise.comm import get_mesh
from shardwise.comm.transports.base import Gather, Reduce, chunk_of
from shardwise.comm.transports.process_group import PointToPoint
from shardwise.kernels import native
from shardwise.layout import SHARD
from tests.comm.simulated import run_on_hosts
from tests.comm.test_collectives import (
    check_all_gather,
    check_all_to_all,
    check_mesh_calls,
    check_reduce_scatter,
    transport_name,
)
from tests.support.training import Run, assert_equal
from tests.train.test_failure_cases import VECTORS, Routed, follow

pytestmark = pytest.mark.skipif(not hasattr(native.library(), "sw_all_gather"), reason="needs the native library")
rarer = partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("hosts", ["aab", *map(rarer, ["aabb", "abbb", "abbc", "aaba"])])
@pytest.mark.parametrize("check", [check_all_gather, check_reduce_scatter, check_all_to_all, check_mesh_calls])
def test_collectives_give_what_one_process_computes(check, hosts):
    assert run_on_hosts(hosts, transport_name) == ["shared memory and gloo"] * len(hosts)
    run_on_hosts(hosts, check)


def bytes_sent():
    transport, whole, sent, exchange = get_mesh().transport(SHARD), torch.ones(1200), [], PointToPoint.post
    shard = chunk_of(whole, 300, transport.rank).clone()

    def counting(self, sends, *rest):
        sent.append(sum(len(data) for data, _ in sends))
        return exchange(self, sends, *rest)

    with patch.object(PointToPoint, "post", counting):
        transport.all_gather([Gather(shard, whole, 300)]).wait()
        transport.reduce_scatter([Reduce(whole, shard, 300, 1200, whole.dtype)], 1.0).wait()
    return sent


def test_each_byte_crosses_the_network_once():
    assert [sum(each) for each in zip(*run_on_hosts("aabb", bytes_sent), strict=True)] == [4800, 4800]


@pytest.mark.parametrize("stage", [rarer(0), rarer(1), rarer(2), 3])
def test_ranks_that_take_different_paths_train_as_one_process_does(stage):
    torch.manual_seed(stage)
    routes = [[torch.randint(5, (torch.randint(7, ()),)).tolist() for _ in range(4)] for _ in range(3)]
    run = Run(Routed, VECTORS, compute_loss=partial(follow, routes), in_turn=True, accumulation=2)
    for result in run_on_hosts("aabb", run.train, stage):
        assert_equal(result, run.reference(4))
