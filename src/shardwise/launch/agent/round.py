"""One start of a job's ranks. Its hosts tell each other through the store that they live, are done, or have failed."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from shardwise.launch.agent.orders import Orders, Outcome


class Round:
    """Each host watches the next. Otherwise a silent host would be waited for until the ranks gave up."""

    def __init__(self, orders: Orders, store: Any, number: int, hosts: int, address: str, port: int) -> None:
        """Waits for all its hosts, of which this one is `number`. The ranks' own store is at `address` and `port`."""
        store.set(f"host/{number}", json.dumps([orders.host, orders.ranks]))
        names, counts = zip(*map(json.loads, store.multi_get([f"host/{each}" for each in range(hosts)])), strict=True)
        self.hosts, self.ranks, self.first_rank = hosts, sum(counts), sum(counts[:number])
        self.variables = {  # under torchrun's names, and under those of DeepSpeed's launcher
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self.ranks),
            **dict.fromkeys(("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), orders.ranks),
            **dict.fromkeys(("GROUP_WORLD_SIZE", "CROSS_SIZE"), hosts),
            **dict.fromkeys(("GROUP_RANK", "CROSS_RANK"), number),
            "ROLE_NAME": "default",
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "TORCHELASTIC_RUN_ID": orders.job,
            "TORCHELASTIC_MAX_RESTARTS": orders.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": orders.elastic is None,
        }
        self._store, self._number, self._timeout, self._done = store, number, orders.host_timeout, False
        self._next, self._count, self._counted_at = (number + 1) % hosts, 0, time.monotonic()
        self._next_name = names[self._next]

    def beat(self, done: bool) -> Outcome | None:
        """The round's outcome, once it has one. It succeeds when all hosts are done, so that they restart together."""
        store, now = self._store, time.monotonic()
        store.add(f"pulse/{self._number}", 1)
        finished, self._done = store.add("done", int(done and not self._done)), done
        if finished == self.hosts:
            with suppress(RuntimeError):  # the store must stay until all have read that
                store.add("told", 1)
                await_count(store, "told", self.hosts, self._timeout)
            return Outcome(0)
        if store.check(["failure"]):
            return replace(Outcome(**json.loads(store.get("failure"))), secondhand=True)
        if (count := store.add(f"pulse/{self._next}", 0)) != self._count:
            self._count, self._counted_at = count, now
        if now - self._counted_at <= self._timeout:
            return None
        message = f"{self._next_name} has been silent for {self._timeout:g} s (SHARDWISE_HOST_TIMEOUT)."
        return self.fail(Outcome(1, message))

    def fail(self, outcome: Outcome) -> Outcome:
        """Tells the other hosts. Returns the likelier cause of this one and one that they have told."""
        first = Outcome(**json.loads(self._store.compare_set("failure", "", json.dumps(asdict(outcome)))))
        return outcome if first == outcome or outcome.doubt < first.doubt else replace(first, secondhand=True)


def await_count(store: Any, key: str, count: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while store.add(key, 0) < count and time.monotonic() < deadline:
        time.sleep(0.05)
