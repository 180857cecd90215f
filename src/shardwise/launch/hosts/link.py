"""The supervisor's line to one host's agent: two pipes here, or ssh.

The supervisor writes lines: the `Orders`, then empty ones to show that it lives, and perhaps a signal's number. When
they end, the agent kills its ranks. Its reports share ssh's error stream with the ranks' output, so each has a mark.
"""

import json
import math
import os
import queue
import shlex
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import psutil

from shardwise.errors import ConfigError
from shardwise.launch.agent.orders import Orders
from shardwise.launch.hosts.flags import LaunchFlags

Reports = queue.SimpleQueue[tuple[str, str, Any]]  # host, kind, content; a link's last is "closed"

_MARK = b"\0shardwise:"
_AGENT = [sys.executable, "-P", "-m", "shardwise.launch.hosts.control"]
# Python needs these to start. The others travel with the orders, where no list of processes shows them.
_AT_START = ("PYTHONPATH", "LD_LIBRARY_PATH")


def is_this_host(name: str) -> bool:
    if name in ("localhost", socket.gethostname()):
        return True
    with suppress(OSError, UnicodeError):
        address = socket.getaddrinfo(name, 0, type=socket.SOCK_DGRAM)[0][4][0]
        return any(own.address == address for each in psutil.net_if_addrs().values() for own in each)
    return False


def ssh_command(host: str, flags: LaunchFlags, variables: dict[str, str], timeout: float) -> list[str]:
    options = ["-T", "-oBatchMode=yes", f"-oConnectTimeout={math.ceil(timeout)}"]
    options += f"-oServerAliveInterval={math.ceil(timeout / 4)}", "-oServerAliveCountMax=3"
    start = ["env", *(f"{name}={variables[name]}" for name in _AT_START if name in variables), *_AGENT, "0", "2"]
    steps = [f"cd {shlex.quote(os.getcwd())}", f"exec {shlex.join(start)}"]
    if flags.venv_script:
        steps.insert(1, f". {shlex.quote(os.path.abspath(os.path.expanduser(flags.venv_script)))}")
    port = ["-p", str(flags.ssh_port)] if flags.ssh_port else []
    return ["ssh", *options, *port, "--", host, " && ".join(steps)]


def send_report(descriptor: int, kind: str, content: Any) -> None:
    os.write(descriptor, _MARK + json.dumps([kind, content]).encode() + b"\n")  # one short write is not torn apart


def split_reports(data: bytes) -> tuple[bytes, list[Any], bytes]:
    """Output to pass on, reports, and an end that may be the start of a report."""
    output, reports = b"", list[Any]()
    while True:
        before, mark, rest = data.partition(_MARK)
        if not mark:
            cut = data.rfind(b"\0", -len(_MARK))
            cut = cut if cut >= 0 and _MARK.startswith(data[cut:]) else len(data)
            return output + data[:cut], reports, data[cut:]
        output += before
        text, newline, data = rest.partition(b"\n")
        if not newline:
            return output, reports, mark + rest
        try:
            kind, content = json.loads(text)
            reports.append((kind, content))
        except (ValueError, TypeError):
            output += mark + text + newline


class AgentLink:
    def __init__(self, host: str, ssh: list[str] | None, variables: dict[str, str], reports: Reports) -> None:
        self.host, self._reports, self._lock = host, reports, threading.Lock()
        (their_orders, orders), (self._stream, their_reports) = os.pipe(), os.pipe()
        self._orders: int | None = orders
        try:  # in a session of its own, so that Ctrl-C reaches only the supervisor
            if ssh:
                self._process = subprocess.Popen(ssh, stdin=their_orders, stderr=their_reports, start_new_session=True)
            else:
                ends = their_orders, their_reports
                command, environment = [*_AGENT, *map(str, ends)], os.environ | variables
                self._process = subprocess.Popen(command, env=environment, pass_fds=ends, start_new_session=True)
        except OSError as error:
            raise ConfigError(
                f"cannot run {'ssh' if ssh else 'Python'} to reach {host}: {error.strerror}. Install it, or start "
                "each host's ranks there, with --no_ssh."
            ) from error
        finally:
            os.close(their_orders)
            os.close(their_reports)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._await_end, daemon=True).start()

    def order(self, orders: Orders) -> None:
        self.send(json.dumps(asdict(orders)))
        if self._orders is not None:
            os.set_blocking(self._orders, False)  # from now on, a link that is stuck must not hold up the others

    def send(self, line: str) -> None:
        data = f"{line}\n".encode()
        with suppress(OSError):  # its end is reported
            while data and self._orders is not None:
                data = data[os.write(self._orders, data) :]

    def hang_up(self) -> None:
        """At this the agent kills its ranks."""
        with self._lock:
            orders, self._orders = self._orders, None
        if orders is not None:
            os.close(orders)

    def finish(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._reader.join(0.5)

    def _read(self) -> None:
        rest = b""
        while data := os.read(self._stream, 1 << 16):
            output, reports, rest = split_reports(rest + data)
            with suppress(OSError):
                while output:
                    output = output[os.write(2, output) :]
            for kind, content in reports:
                self._reports.put((self.host, kind, content))
        os.close(self._stream)

    def _await_end(self) -> None:
        status = self._process.wait()
        self._reader.join(2)  # something that ssh or a rank left running may hold the stream open
        self._reports.put((self.host, "closed", status))
