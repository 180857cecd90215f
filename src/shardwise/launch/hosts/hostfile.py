"""Which slots of which hosts get a rank."""

import re
from pathlib import Path

from shardwise.config import did_you_mean
from shardwise.config.text import read_lines
from shardwise.errors import ConfigError

Slots = dict[str, list[int]]  # by host, in the order of the ranks

MAX_SLOTS = 1024
# It cannot begin with a hyphen or hold what a shell acts on, since ssh puts it into options and commands.
_HOST = re.compile(r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]*@)?[A-Za-z0-9_:][A-Za-z0-9_.:-]{0,252}")
_LINE = re.compile(r"(\S+)\s+slots\s*=\s*([0-9]{1,9})(?:\s+max[_-]slots=[0-9]+)?\s*(?:#.*)?")
_CHOICE = re.compile(r"([^:]+)(?::([0-9]{1,9}(?:,[0-9]{1,9})*))?")


def check_host(name: str, where: str) -> str:
    if not _HOST.fullmatch(name):
        raise ConfigError(f"{where}: {name[:80]!r} is not a host's name or address. Correct it.")
    return name


def check_slot_count(count: int, where: str) -> list[int]:
    if count > MAX_SLOTS:
        raise ConfigError(f"{where}: a host has at most {MAX_SLOTS:,} slots, not {count:,}. Correct it.")
    return list(range(count))


def read_hostfile(path: Path) -> Slots:
    hosts: Slots = {}
    for where, line in read_lines(path, "hostfile"):
        if not (match := _LINE.fullmatch(line)):
            raise ConfigError(f"{where}: cannot read {line[:80]!r}. Write a host a line, as in `worker-1 slots=8`.")
        if check_host(match[1], where) in hosts:
            raise ConfigError(f"{where}: {match[1]} is listed twice. Keep one line.")
        hosts[match[1]] = check_slot_count(int(match[2]), where)
    if not any(hosts.values()):
        raise ConfigError(f"{path} has no host with a slot. Write a host a line, as in `worker-1 slots=8`.")
    return hosts


def choose(hosts: Slots, include: str, exclude: str) -> Slots:
    flag, text = ("--include", include) if include else ("--exclude", exclude)
    named: dict[str, set[int]] = {}
    for choice in text.split("@") if text else ():
        if not (match := _CHOICE.fullmatch(choice.strip())):
            raise ConfigError(f"{flag}: cannot read {choice!r}. Write it as in worker-0@worker-1:0,2.")
        if (name := match[1]) not in hosts:
            raise ConfigError(f"{flag}: {name!r} is not among the hosts. {did_you_mean(name, hosts)}")
        slots = set(map(int, match[2].split(",")) if match[2] else hosts[name])
        if missing := slots.difference(hosts[name]):
            raise ConfigError(
                f"{flag}: {name} has {len(hosts[name])} slot(s), from 0, so no {min(missing)}. Correct it."
            )
        named.setdefault(name, set()).update(slots)
    chosen = {name: [s for s in slots if (s in named.get(name, ())) == bool(include)] for name, slots in hosts.items()}
    if not any(chosen.values()):
        raise ConfigError(f"{flag} leaves no slot for a rank. Correct it.")
    return {name: slots for name, slots in chosen.items() if slots}
