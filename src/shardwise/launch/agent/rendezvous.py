"""How the hosts' agents find each other: on a store that the first host serves, by torchrun's rendezvous if elastic."""

import logging
import math
import os
import socket
from contextlib import suppress
from datetime import timedelta

from torch.distributed import PrefixStore, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousHandler
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from shardwise.comm.network import address_towards, interface_with, is_loopback, noticing_silence
from shardwise.launch.agent.orders import Orders, Outcome
from shardwise.launch.agent.round import Round, await_count
from shardwise.launch.failure import MISTAKE

_ARRIVAL_TIMEOUTS = 10  # hosts that are started one by one, or import torch from a busy disk, come far apart
_LINGER_SECONDS = 1.5


class NoRendezvous(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Rendezvous:
    def __init__(self, orders: Orders) -> None:
        own = address_towards(orders.master_addr)
        if own is None:
            advice = "Give --master_addr, an address of the first host that all hosts reach."
            raise NoRendezvous(Outcome(1, f"{orders.host} has no route to {orders.master_addr}. {advice}", apart=True))
        self.interface = interface_with(own) if orders.hosts == 1 or not is_loopback(own) else None
        patience = timedelta(seconds=max(120, _ARRIVAL_TIMEOUTS * orders.host_timeout))
        self._orders, self._store = orders, _open_store(orders, patience)
        self._elastic = _elastic_handler(orders, self._store, own, patience) if orders.elastic else None

    def next_round(self) -> Round:
        orders = self._orders
        if self._elastic is None:
            store = PrefixStore(orders.job, self._store)
            return Round(orders, store, orders.host_number, orders.hosts, orders.master_addr, self._store.port)
        found = self._elastic.next_rendezvous()
        master = found.bootstrap_store_info
        assert master is not None
        return Round(orders, found.store, found.rank, found.world_size, master.master_addr, master.master_port)

    def has_newcomers(self) -> bool:
        return self._elastic is not None and self._elastic.num_nodes_waiting() > 0

    def close(self) -> None:
        """Ends the job, also for hosts that stand by."""
        with suppress(RendezvousError, RuntimeError):
            if self._elastic is not None:
                self._elastic.shutdown()
            self._store.add(f"{self._orders.job}/closed", 1)

    def linger(self) -> None:
        """The others may have yet to read the outcome from this host's store."""
        if self._orders.host_number == 0 < self._orders.hosts - 1:
            await_count(self._store, f"{self._orders.job}/closed", self._orders.hosts, _LINGER_SECONDS)


def _open_store(orders: Orders, timeout: timedelta) -> TCPStore:
    """Given a bound socket, the store listens only where it should, and nobody can take the port first."""
    address, port, descriptor = orders.master_addr, orders.master_port, None
    try:
        if orders.host_number == 0:  # a job on one host listens at that address alone, which is usually loopback
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address if orders.hosts == 1 else "", port), family=family, backlog=4096)
            port, descriptor = listener.getsockname()[1], listener.detach()
    except OSError as error:
        message = f"cannot listen at port {port} of {orders.host}: {os.strerror(error.errno or 0)}."
        raise NoRendezvous(Outcome(MISTAKE, f"{message} Choose another --master_port.")) from error
    try:
        with noticing_silence(orders.host_timeout):
            serving = descriptor is not None
            return TCPStore(address, port, None, serving, timeout, wait_for_workers=False, master_listen_fd=descriptor)
    except RuntimeError as error:
        message = f"{orders.host} cannot reach the first host at {address}, port {port}."
        raise NoRendezvous(Outcome(1, f"{message} Check --master_addr and any firewall.", apart=True)) from error


def _elastic_handler(orders: Orders, store: TCPStore, own: str, patience: timedelta) -> RendezvousHandler:
    for name in list(logging.root.manager.loggerDict):  # they would tell each failure again
        if name.startswith("torch.distributed.elastic"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    # With one store for all restarts, ranks would read the addresses that the last ones left there.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    store.add(f"{orders.job}/arrived", 1)  # or the first hosts would start without the others, only to start again
    await_count(store, f"{orders.job}/arrived", orders.hosts, orders.host_timeout + 60)
    assert orders.elastic is not None
    (least, most), beat = orders.elastic, min(5, orders.host_timeout / 4)
    return DynamicRendezvousHandler.from_backend(
        orders.job,
        store,
        C10dRendezvousBackend(store, orders.job),
        least,
        most,
        local_addr=own,
        timeout=RendezvousTimeout(join=patience, last_call=timedelta(seconds=min(5, 2 * beat))),
        keep_alive_interval=beat,  # type: ignore[arg-type]
        keep_alive_max_attempt=math.ceil(orders.host_timeout / beat),
    )
