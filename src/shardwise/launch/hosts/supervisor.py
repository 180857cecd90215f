"""Starts an agent on each host, and makes one outcome of theirs. It runs where the command was given."""

import math
import queue
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardwise.config.launchers import LOOPBACK
from shardwise.launch.agent.orders import Outcome
from shardwise.launch.events import Note, Report
from shardwise.launch.hosts.link import AgentLink, Reports, ssh_command
from shardwise.launch.hosts.plan import LaunchPlan
from shardwise.launch.signals import before_abrupt_exit
from shardwise.launch.stopping import stop_request

_TICK_SECONDS = 0.25
_LAST_WORDS_SECONDS = 5.0  # for the other hosts to tell their side of a failure


class Supervisor:
    def __init__(self, plan: LaunchPlan, report: Report) -> None:
        self._plan, self._report = plan, report
        self._links: dict[str, AgentLink] = {}
        self._reports: Reports = queue.SimpleQueue()
        self._least = plan.elastic[0] if plan.elastic else len(plan.slots)
        self.lost: list[str] = []
        self.rounds: list[int] = []  # the number of ranks at each start

    def run(self) -> Outcome:
        """However it ends, no rank is left running. An elastic job outlives even the host of torchrun's store."""
        while True:
            self._links, self._reports = {}, queue.SimpleQueue()
            with before_abrupt_exit(self._close):
                try:
                    outcome = self._start() or self._watch()
                finally:
                    self._close()
            if outcome is not None:
                return outcome

    def _start(self) -> Outcome | None:
        plan, flags = self._plan, self._plan.flags
        hosts = [host for host in plan.slots if host not in self.lost]
        for host in [hosts[flags.node_rank]] if flags.no_ssh else hosts:
            ssh = ssh_command(host, flags, plan.variables, plan.host_timeout) if host in plan.remote else None
            self._links[host] = AgentLink(host, ssh, plan.variables, self._reports)
        connections: dict[str, list[str]] = {}
        deadline = time.monotonic() + plan.host_timeout + 60
        for host, kind, content in self._listen():
            if kind == "hello":
                connections[host] = content
            if stop_request.number:
                return Outcome(128 + stop_request.number)
            unheard = [each for each in self._links if each not in connections and each not in self.lost]
            for each in [host] if kind == "closed" else unheard if time.monotonic() > deadline else []:
                advice = f"Check that `ssh {each}` needs no password, and that this folder and this Python are there."
                if failure := self._lose(each, f"cannot start the ranks on {each}. {advice * (each in plan.remote)}"):
                    return failure
            if self._links.keys() <= {*connections, *self.lost}:
                break
        hosts = [host for host in hosts if host not in self.lost]
        master = self._master(hosts, connections)
        for host in self._links.keys() - self.lost:
            self._links[host].order(plan.orders(host, hosts, master))
        return None

    def _master(self, hosts: list[str], connections: dict[str, list[str]]) -> str:
        """The first host's name may be known to ssh alone, so its address is taken from SSH_CONNECTION."""
        first = hosts[0]
        if self._plan.flags.master_addr and first == next(iter(self._plan.slots)):
            return self._plan.flags.master_addr
        if len(hosts) == 1:
            return LOOPBACK
        seen = [each[2] for each in [connections.get(first, [])] if len(each) == 4]
        if first not in self._plan.remote or (seen and seen[0] in (LOOPBACK, "::1")):  # where the others see us
            seen = [each[0] for each in connections.values() if len(each) == 4 and each[0] not in (LOOPBACK, "::1")]
        return seen[0] if seen else first.rpartition("@")[2]

    def _watch(self) -> Outcome | None:
        """None if the job is to start again without its first host."""
        running = [host for host in self._links if host not in self.lost]
        first, outcomes, deadline, passed_on = running[0], dict[str, Outcome](), math.inf, False
        rounds_before = len(self.rounds)
        for host, kind, content in self._listen():
            if stop_request.number and not passed_on:
                passed_on = True
                for link in self._links.values():
                    link.send(str(stop_request.number))
            if kind == "round" and rounds_before + content[0] >= len(self.rounds):
                self._note_round(*content[1:])
            elif kind == "outcome":
                outcomes[host] = Outcome(**content)
            elif kind == "closed" and host in running:
                running.remove(host)
                if passed_on or any(not each.apart for each in outcomes.values()):
                    pass  # the job is ending anyway
                elif host in outcomes:
                    self._report(Note(f"Warning: {outcomes[host].message}"))
                elif failure := self._lose(host, f"lost {host}: its launcher or its connection ended ({content})."):
                    outcomes[host] = failure
                elif host == first:
                    return None
            now, decided = time.monotonic(), any(not each.apart for each in outcomes.values())
            if decided and not passed_on:
                deadline = min(deadline, now + _LAST_WORDS_SECONDS)
            elif len(running) < self._least and not self._plan.flags.no_ssh and not passed_on:
                deadline = min(deadline, now + 2 * self._plan.host_timeout)  # unless the first host turns out lost
            if not running or now > deadline:
                break
        self.lost += [host for host, outcome in outcomes.items() if outcome.apart and outcome.status]
        cause = min(outcomes.values(), key=lambda outcome: outcome.doubt, default=Outcome(1, "no host reported."))
        return replace(cause, apart=False)

    def _note_round(self, ranks: int, hosts: int, cause: str) -> None:
        again = f"Restart {len(self.rounds)}" if self.rounds else "Starting"
        self._report(Note(f"{again}: {ranks} rank(s) on {hosts} host(s){f', as {cause}' if cause else '.'}"))
        self.rounds.append(ranks)

    def _lose(self, host: str, message: str) -> Outcome | None:
        """The job's failure, unless it can go on."""
        self.lost.append(host)
        self._links[host].hang_up()
        if self._plan.flags.no_ssh or len(self._plan.slots) - len(self.lost) < self._least:
            return Outcome(1, message.strip())
        self._report(Note(f"Warning: {message.strip()}"))
        return None

    def _listen(self) -> Iterator[tuple[str, str, Any]]:
        """The agents' reports, and empty ones between them. Meanwhile it shows the agents that it lives."""
        shown = -math.inf
        while True:
            if time.monotonic() - shown > _TICK_SECONDS:
                shown = time.monotonic()
                for link in self._links.values():
                    link.send("")
            try:
                yield self._reports.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                yield "", "", None

    def _close(self) -> None:
        links, deadline = list(self._links.values()), time.monotonic() + _LAST_WORDS_SECONDS
        for link in links:
            link.hang_up()
        for link in links:
            link.finish(max(0, deadline - time.monotonic()))
