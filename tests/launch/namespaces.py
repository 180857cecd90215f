"""Two hosts made of network namespaces, joined by one cable and to nothing else, and an ssh that enters them."""

import os
import shlex
import shutil
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

_SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
case "$2" in
{cases}
*) echo "ssh: connect to host $2 port 22: No route to host" >&2; exit 255 ;;
esac
cd / && exec $enter env -i PATH="$PATH" TMPDIR="$TMPDIR" SSH_CONNECTION="{client} 50000 $2 22" sh -c "$3"
"""


class NoNamespaces(Exception):
    pass


def write_ssh(folder, entries, client):
    """Like the real one, it starts in another folder with a bare environment. Returns a PATH that finds it."""
    cases = "\n".join(f"{host}) enter={shlex.quote(shlex.join(enter))} ;;" for host, enter in entries.items())
    path = Path(folder, "bin", "ssh")
    path.parent.mkdir(exist_ok=True)
    path.write_text(_SSH.format(cases=cases, client=client))
    path.chmod(0o755)
    return f"{path.parent}{os.pathsep}{os.environ['PATH']}"


def _ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class TwoHosts:
    addresses = ("192.0.2.1", "192.0.2.2")  # reserved for examples

    def __init__(self):
        self.names = [f"shardwise-{uuid.uuid4().hex[:8]}" for _ in self.addresses]

    def enter(self, host):
        return [shutil.which("ip"), "netns", "exec", self.names[host]]

    def ssh_path(self, folder):
        return write_ssh(
            folder, {each: self.enter(host) for host, each in enumerate(self.addresses)}, self.addresses[0]
        )

    def cut(self):
        """Silently: the first host keeps its route, and nothing tells it."""
        _ip(
            "-n",
            self.names[0],
            "neighbour",
            "replace",
            self.addresses[1],
            "lladdr",
            "02:00:00:00:00:01",
            "dev",
            "cable",
        )
        _ip("-n", self.names[1], "link", "set", "cable", "down")

    def bytes_crossed(self):
        counters = [f"/sys/class/net/cable/statistics/{way}_bytes" for way in ("rx", "tx")]
        return sum(map(int, _ip("netns", "exec", self.names[0], "cat", *counters).split()))


@contextmanager
def two_hosts():
    hosts, made = TwoHosts(), []
    try:
        try:
            for name in hosts.names:
                _ip("netns", "add", name)
                made.append(name)
            _ip("-n", made[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", made[1])
            for name, address in zip(made, hosts.addresses, strict=True):
                _ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
                for device in ("lo", "cable"):
                    _ip("-n", name, "link", "set", device, "up")
            hosts.bytes_crossed()
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespaces(f"network namespaces need root and iproute2: {error}") from error
        yield hosts
    finally:
        for name in made:
            _ip("netns", "delete", name)
