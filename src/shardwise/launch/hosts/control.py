"""The process of one host's agent: python -m shardwise.launch.hosts.control ORDERS_FD REPORTS_FD"""

import json
import os
import queue
import select
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NoReturn

from shardwise.launch.agent.orders import Orders, Outcome
from shardwise.launch.hosts.link import send_report
from shardwise.launch.signals import STOP_SIGNALS


class _Control:
    """Listens to the supervisor and to signals on a thread of its own, since the main one blocks inside torch."""

    def __init__(self, orders: int, reports: int) -> None:
        self._over_ssh = orders == 0
        self._stream, self._reports = os.dup(orders), os.dup(reports)  # copies, which no rank inherits
        if self._over_ssh:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        else:
            os.close(orders)
            os.close(reports)
        self.orders: queue.SimpleQueue[Orders] = queue.SimpleQueue()
        self.agent: Any = None
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        threading.Thread(target=self._listen, daemon=True).start()

    def report(self, kind: str, content: Any) -> None:
        with suppress(OSError):
            send_report(self._reports, kind, content)

    def leave(self, outcome: Outcome | None = None) -> NoReturn:
        try:
            if self.agent is not None:
                self.agent.ranks.kill()
            if outcome is not None:
                self.report("outcome", asdict(outcome))
        finally:
            os._exit(0)

    def _listen(self) -> None:
        patience, rest = None, b""
        while ready := select.select([self._stream, self._signals], [], [], patience)[0]:
            if self._signals in ready:
                self._stop(os.read(self._signals, 1)[0])
                continue
            if not (data := os.read(self._stream, 1 << 16)):
                break
            *lines, rest = (rest + data).split(b"\n")
            for line in filter(None, lines):
                if line.isdigit():
                    self._stop(int(line))
                    continue
                self.orders.put(orders := Orders(**json.loads(line)))
                patience = orders.host_timeout if self._over_ssh else None  # a pipe cannot go silent
        self.leave()

    def _stop(self, number: int) -> None:
        if self.agent is None or not self.agent.stop(number):
            self.leave(Outcome(128 + number, f"the launcher's agent got {signal.Signals(number).name}."))


def main(control: _Control) -> NoReturn:
    control.report("hello", os.environ.get("SSH_CONNECTION", "").split() if sys.argv[1] == "0" else [])
    orders = control.orders.get()
    os.environ.update(orders.variables)
    level = os.environ.get("TORCH_CPP_LOG_LEVEL")
    os.environ["TORCH_CPP_LOG_LEVEL"] = level or "FATAL"  # torch reads it once; the ranks keep their warnings
    from shardwise.launch.agent.agent import Agent

    if level is None:
        del os.environ["TORCH_CPP_LOG_LEVEL"]
    control.agent = Agent(orders, on_round=lambda *facts: control.report("round", facts))
    control.leave(control.agent.run())


if __name__ == "__main__":
    main(_Control(int(sys.argv[1]), int(sys.argv[2])))
