"""Chooses the transport of a group by its ranks' devices and hosts."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwise.comm.network import noticing_silence
from shardwise.comm.peers import Peers
from shardwise.comm.transports.base import Transport
from shardwise.comm.transports.process_group import Bucketed, PointToPoint
from shardwise.comm.transports.shared_memory import SharedMemory
from shardwise.comm.transports.two_level import TwoLevel
from shardwise.config.environment import host_timeout_seconds

_LOOK_SECONDS = 1.0


def connect(
    groups: Sequence[tuple[int, ...]], device: torch.device, peers: Peers, use_shared_memory: bool
) -> Transport:
    """Collective over all ranks. A transport for the one of `groups` that holds this rank."""
    if device.type == "cuda":
        transport = Bucketed(_own_group(groups, "nccl", peers), peers, device)
        _finish_in_time(functools.partial(_first_collective, transport, device), peers)
        return transport
    group = _own_group(groups, "gloo", peers)
    network = PointToPoint(group, peers, device)
    hosts_of = {ranks: _hosts_of(ranks, peers) for ranks in groups}
    mixed = [ranks for ranks in groups if 1 < len(hosts_of[ranks]) < len(ranks)]
    leaders = _own_group([[ranks[host[0]] for host in hosts_of[ranks]] for ranks in mixed], "gloo", peers)

    ranks = next(ranks for ranks in groups if peers.rank in ranks)
    hosts = hosts_of[ranks]
    wanted_by_all, _ = network.extremes(use_shared_memory)
    if not wanted_by_all or len(hosts) == len(ranks):
        return network
    (here,) = (host for host in hosts if network.rank in host)
    local = SharedMemory.connect(ranks[here.start : here.stop], peers, network)
    if local is None:
        return network
    if len(hosts) == 1:
        local.extremes(0)  # all ranks are done with the group
        dist.destroy_process_group(group)  # whose thread would go on waking a hundred times a second
        return local
    return TwoLevel(hosts, local, network, None if leaders is None else PointToPoint(leaders, peers, device))


def _first_collective(transport: Transport, device: torch.device) -> None:
    with torch.cuda.device(device):
        transport.all_reduce(torch.zeros(1, device=device))
        torch.cuda.current_stream().synchronize()


def _finish_in_time(call: Callable[[], None], peers: Peers) -> None:
    """NCCL connects in its first collective, where it would wait without end for a rank that is gone."""
    outcome, deadline = Future[None](), time.monotonic() + peers.timeout

    def run() -> None:
        try:
            call()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="shardwise-connect", daemon=True).start()
    while not wait([outcome], _LOOK_SECONDS).done:
        is_late = time.monotonic() > deadline
        if is_late or any(peers.has_ended(rank) for rank in range(peers.size) if rank != peers.rank):
            raise peers.lost(timed_out=is_late, detail="NCCL was connecting")
    outcome.result()


def _hosts_of(ranks: Sequence[int], peers: Peers) -> list[range]:
    """The runs of a group's ranks that lie on one host, by their places in the group."""
    lengths = [len(list(run)) for _, run in itertools.groupby(ranks, peers.host_of)]
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(lengths, initial=0))))


def _own_group(groups: Sequence[Sequence[int]], backend: str, peers: Peers) -> Any:
    """None on a rank that is in none of them."""
    if not groups:
        return None
    with peers.watching():
        with noticing_silence(host_timeout_seconds()) as addresses:
            timeout = timedelta(seconds=peers.timeout)
            group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups], timeout, backend)
        if addresses and backend == "gloo":
            peers.offer_lifeline(addresses[0])
    return group
