"""What the hosts of one round tell each other through the store: that they live, are done, or have failed."""

import json
import time
from dataclasses import asdict, replace
from typing import Any

from shardwise.launch.agent.orders import Outcome


class Pulse:
    """Each host watches the next. torchrun alone would wait for a silent host until its own ranks gave up."""

    def __init__(self, store: Any, name: str, number: int, hosts: int, timeout: float) -> None:
        self._store, self._number, self._hosts, self._timeout = store, number, hosts, timeout
        self._next, self._count, self._counted_at = (number + 1) % hosts, 0, time.monotonic()
        self._done = False
        store.set(f"pulse/name/{number}", name)

    def beat(self, done: bool) -> Outcome | None:
        """The round's outcome, once it has one. It succeeds when all hosts are done, so that they restart together."""
        store, now = self._store, time.monotonic()
        store.add(f"pulse/{self._number}", 1)
        finished, self._done = store.add("pulse/done", int(done and not self._done)), done
        if finished == self._hosts:
            return Outcome(0)
        if store.check(["pulse/failure"]):
            return replace(Outcome(**json.loads(store.get("pulse/failure"))), secondhand=True)
        if (count := store.add(f"pulse/{self._next}", 0)) != self._count:
            self._count, self._counted_at = count, now
        if now - self._counted_at <= self._timeout:
            return None
        key = f"pulse/name/{self._next}"
        name = store.get(key).decode() if store.check([key]) else "a host"
        return self.fail(Outcome(1, f"{name} has been silent for {self._timeout:g} s (SHARDWISE_HOST_TIMEOUT)."))

    def fail(self, outcome: Outcome) -> Outcome:
        """Tells the other hosts. Returns the likelier cause of this one and one that they have told."""
        first = Outcome(**json.loads(self._store.compare_set("pulse/failure", "", json.dumps(asdict(outcome)))))
        return outcome if first == outcome or outcome.doubt < first.doubt else replace(first, secondhand=True)
