"""Tests wait for a condition, never for a time. The limit only turns a hang into a failure."""

import time


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.01)
