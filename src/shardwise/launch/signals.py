"""The first signal asks the job to stop. A second one, or the end of its time, ends the process at once."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from shardwise.config.environment import stop_timeout_seconds
from shardwise.launch.events import Note, Report
from shardwise.launch.stopping import Interrupted, stop_request

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Slurm, systemd and `timeout` signal every process, and a launcher passes the signal on too: one request, told twice.
ECHO_SECONDS = 1.0
_UNHARMED = "Checkpoints that were complete are unharmed."

_cleanups: list[Callable[[], object]] = []


@contextmanager
def before_abrupt_exit(cleanup: Callable[[], object]) -> Iterator[None]:
    """An abrupt exit unwinds nothing. If it comes during this block, it calls `cleanup`, from another thread."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        _cleanups.remove(cleanup)


@contextmanager
def watching_signals(report: Report, tell: Callable[[Interrupted], None]) -> Iterator[None]:
    """Turns signals into `stop_request`. `tell` gets the reason for an abrupt exit."""
    seconds = stop_timeout_seconds()
    # An ignored signal stays ignored, or nohup would not work.
    usual = (signal.SIG_DFL, signal.default_int_handler)
    handlers = {number: handler for number in STOP_SIGNALS if (handler := signal.getsignal(number)) in usual}

    def watch() -> None:
        if reason := _wait_for_impatience(arrivals, seconds, report):
            try:
                for cleanup in _cleanups[::-1]:
                    with suppress(Exception):
                        cleanup()
                tell(reason)
            finally:
                os._exit(128 + reason.number)

    # Python runs a handler only between bytecodes, and a stuck job never gets there. This pipe is written at once.
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    outer_wakeup = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    watcher = threading.Thread(target=watch, name="shardwise-signals", daemon=True)
    watcher.start()
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: stop_request.ask(number))
        yield
    finally:
        # A late echo must not break into the exit that the first signal began.
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_IGN if stop_request.number or stop_request.settled else handler)
        signal.set_wakeup_fd(outer_wakeup)
        os.close(wakeup)
        watcher.join()  # if it is ending the process, what its cleanups broke here goes untold
        os.close(arrivals)
        stop_request.clear()


def _wait_for_impatience(arrivals: int, seconds: float, report: Report) -> Interrupted | None:
    """Why the process must end now, or None if it ends by itself."""
    first, began = 0, 0.0
    while select.select([arrivals], [], [], max(0, began + seconds - time.monotonic()) if first else None)[0]:
        byte = os.read(arrivals, 1)
        if not byte:
            return None
        if byte[0] not in STOP_SIGNALS or stop_request.settled:
            continue
        if not first:
            first, began = byte[0], time.monotonic()
            if notice := stop_request.notice:
                with suppress(OSError):
                    report(Note(notice))
        elif time.monotonic() - began > ECHO_SECONDS:
            return Interrupted(first, f", at once, on a second signal. {_UNHARMED}")
    return Interrupted(first, f", by force, as {seconds:g} s were not enough (SHARDWISE_STOP_TIMEOUT). {_UNHARMED}")
