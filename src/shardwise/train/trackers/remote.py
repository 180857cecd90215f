"""A tracker with a server. Its client runs in a process of its own, `sender.py`, and the training never waits for it.

In a thread, a client would share the interpreter's lock, the console and the random state, and its exit handlers wait
for its server. Rows go through a nameless file, so those that a server has yet to take need no memory.
"""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

PATIENCE = 30.0  # seconds in which a client must answer before the user is told
CLOSING = 5.0  # seconds that closing waits, for all trackers together
LINGERING = 60.0  # seconds from closing after which a sender gives up
_LOGIN = re.compile(r'(?<=://)[^/\s"]*@')
logger = logging.getLogger("shardwise")


class RemoteTracker:
    def __init__(
        self, name: str, folder: Path, run_id: str, settings: dict[str, Any], done: int, place: dict[str, Any]
    ) -> None:
        self._name, self._warned = name, False
        self._rows = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        run = {"name": name, "folder": str(folder.absolute()), "run_id": run_id, "done": done, "place": place}
        settings = json.loads(_LOGIN.sub("", json.dumps(settings, default=str)))
        self._write({**run, "settings": settings, "patience": PATIENCE, "lingering": LINGERING})
        # By its path, since its package imports torch. In a session of its own, so that Ctrl-C leaves it to finish.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("sender.py")), str(self._rows.fileno())],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._rows.fileno()],
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._lifeline, self._news = self._process.stdin, self._process.stdout
        os.set_blocking(self._news.fileno(), False)

    def log(self, step: int, values: dict[str, float]) -> None:
        self._hear()
        if self._process.poll() is None:
            self._write({"step": step, "time": time.time(), "values": values})
        else:
            self._warn(f"has ended with status {self._process.returncode}. Training goes on without it.")

    def finish(self, failed: bool) -> None:
        with self._rows, self._lifeline:
            self._write({"failed": failed})

    def wait(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self._hear()
        self._news.close()
        if (status := self._process.poll()) is None:
            self._warn(f"has not yet taken all of the run. It is given up to {LINGERING:.0f} s in the background.")
            threading.Thread(target=self._process.wait, daemon=True).start()
        elif status:
            self._warn(f"has ended with status {status}, and may lack the last steps.")

    def _write(self, row: dict[str, Any]) -> None:
        self._rows.write(f"{json.dumps(row)}\n".encode())

    def _hear(self) -> None:
        for line in (self._news.read() or b"").splitlines():  # each is written at once, so none comes in part
            kind, _, text = _LOGIN.sub("", line.decode(errors="replace")).partition(" ")
            if kind == "link":
                logger.warning("The tracker %s shows this run at %s", self._name, text)
            else:
                self._warn(f"is not taking the run: {text.rstrip('.')}. Training goes on, and it is tried again.")

    def _warn(self, text: str) -> None:
        if not self._warned:
            logger.warning("Warning: the tracker %s %s", self._name, text)
        self._warned = True


def wait_for_all(trackers: list[RemoteTracker]) -> None:
    deadline = time.monotonic() + CLOSING
    for tracker in trackers:
        tracker.wait(deadline)
