"""How the hosts' agents find each other: torchrun's rendezvous, on a store that the first host serves."""

import math
import os
import socket
import time
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousHandler
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shardwise.comm.network import address_towards, interface_with, is_loopback, noticing_silence
from shardwise.launch.agent.orders import Orders, Outcome
from shardwise.launch.failure import MISTAKE

_ARRIVAL_TIMEOUTS = 10  # hosts that are started one by one, or import torch from a busy disk, come far apart


class Refusal(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def open_rendezvous(orders: Orders) -> RendezvousHandler:
    """Also sets the variables that tell the ranks how to connect."""
    own = address_towards(orders.master_addr)
    if own is None:
        advice = "Give --master_addr, an address of the first host that all hosts reach."
        raise Refusal(Outcome(1, f"{orders.host} has no route to {orders.master_addr}. {advice}", apart=True))
    if (orders.hosts == 1 or not is_loopback(own)) and (interface := interface_with(own)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    patience = max(120, _ARRIVAL_TIMEOUTS * orders.host_timeout)
    store = _open_store(orders, patience)
    if orders.elastic is None:
        static = StaticTCPRendezvous(
            orders.master_addr, store.port, orders.host_number, orders.hosts, orders.job, math.ceil(patience)
        )
        static._store = store
        return static
    # With one store for all restarts, ranks would read the addresses that the last ones left there.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    _await_arrivals(store, orders, orders.host_timeout + 60)
    beat = min(5, orders.host_timeout / 4)
    return DynamicRendezvousHandler.from_backend(
        orders.job,
        store,
        C10dRendezvousBackend(store, orders.job),
        orders.elastic[0],
        orders.elastic[1],
        local_addr=own,
        timeout=RendezvousTimeout(join=timedelta(seconds=patience), last_call=timedelta(seconds=min(5, 2 * beat))),
        keep_alive_interval=beat,  # type: ignore[arg-type]
        keep_alive_max_attempt=math.ceil(orders.host_timeout / beat),
    )


def _open_store(orders: Orders, patience: float) -> TCPStore:
    address, port, descriptor = orders.master_addr, orders.master_port, None
    try:
        if orders.host_number == 0:  # a job on one host listens at that address alone, which is usually loopback
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address if orders.hosts == 1 else "", port), family=family, backlog=4096)
            port, descriptor = listener.getsockname()[1], listener.detach()
    except OSError as error:
        message = f"cannot listen at port {port} of {orders.host}: {os.strerror(error.errno or 0)}."
        raise Refusal(Outcome(MISTAKE, f"{message} Choose another --master_port.")) from error
    try:
        with noticing_silence(orders.host_timeout):
            timeout, serving = timedelta(seconds=patience), descriptor is not None
            return TCPStore(address, port, None, serving, timeout, wait_for_workers=False, master_listen_fd=descriptor)
    except RuntimeError as error:
        message = f"{orders.host} cannot reach the first host at {address}, port {port}."
        raise Refusal(Outcome(1, f"{message} Check --master_addr and any firewall.", apart=True)) from error


def _await_arrivals(store: TCPStore, orders: Orders, seconds: float) -> None:
    """Or the first hosts would start without the others, only to start again."""
    key, deadline = f"{orders.job}/arrived", time.monotonic() + seconds
    store.add(key, 1)
    while store.add(key, 0) < orders.hosts and time.monotonic() < deadline:
        time.sleep(0.1)
