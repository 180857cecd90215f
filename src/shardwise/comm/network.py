"""What the system can tell about the network: the way to another host, and whether that host is still there."""

import ipaddress
import os
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


def address_towards(host: str) -> str | None:
    """This host's address on the route to `host`. Nothing is sent."""
    with suppress(OSError, UnicodeError):
        family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    return None


def is_loopback(address: str | None) -> bool:
    return address is None or ipaddress.ip_address(address).is_loopback


def interface_with(address: str) -> str | None:
    found = ((name, own) for name, each in psutil.net_if_addrs().items() for own in each)
    return next((name for name, own in found if own.family == socket.AF_INET and own.address == address), None)


def give_up_after(connection: socket.socket, seconds: float) -> None:
    """Lets the system end a connection whose other host is silent. A busy process is not: its kernel answers."""
    idle = min(max(1, int(seconds / 6)), 600)
    options = {"TCP_KEEPIDLE": idle, "TCP_KEEPINTVL": idle, "TCP_USER_TIMEOUT": min(int(seconds * 1000), 2**31 - 1)}
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


@contextmanager
def noticing_silence(seconds: float) -> Iterator[list[str]]:
    """Applies `give_up_after` to the connections to other hosts that this block opens, and lists our ends' addresses.

    Gloo and torch's store have no such option, and would wait for a host that lost its power or its link.
    """
    before, addresses = _open_sockets(), list[str]()
    yield addresses
    for descriptor, _ in _open_sockets() - before:
        with suppress(OSError):
            blocking = os.get_blocking(descriptor)  # which wrapping it changes, if a default time-out is set
            connection = socket.socket(fileno=descriptor)
            try:
                if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.type == socket.SOCK_STREAM:
                    own = connection.getsockname()[0]
                    if own != connection.getpeername()[0]:
                        give_up_after(connection, seconds)
                    addresses.append(own)
            finally:
                os.set_blocking(connection.detach(), blocking)


def _open_sockets() -> set[tuple[int, str]]:
    """psutil would read the whole host's table of connections, which can skip entries while it changes."""
    found = set()
    for name in os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else ():
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:"):
                found.add((int(name), target))
    return found


class Lifeline:
    """An idle connection to a process on another host, which breaks when that process or its host is gone."""

    def __init__(self, host: str, port: int, seconds: float) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setblocking(False)
        give_up_after(self._socket, seconds)
        self._socket.connect_ex((host, port))

    @property
    def broken(self) -> bool:
        waiter = select.poll()
        waiter.register(self._socket, select.POLLIN)  # nothing is ever sent, so any event is the end
        return bool(waiter.poll(0))
