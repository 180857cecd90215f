"""Carries out a transport's collectives in order, on a thread of their own."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from shardwise.comm.transports.base import Work

_Tasks = queue.SimpleQueue[tuple[Callable[[], None], Future[None]]]


class Background:
    """Unlike a pool of `concurrent.futures`, it cannot hold up the exit while it waits for a rank that is gone."""

    def __init__(self) -> None:
        self._tasks: _Tasks | None = None
        self._last: Future[None] | None = None

    def start(self, task: Callable[[], None]) -> Work:
        if self._tasks is None:
            self._tasks = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._tasks,), name="shardwise-transport", daemon=True).start()
        self._last = Future()
        self._tasks.put((task, self._last))
        return Work(self._last.result)

    def drain(self) -> None:
        if self._last is not None:
            self._last.result()


@torch.inference_mode()  # in which tensors of either kind can be written
def _work(tasks: _Tasks) -> None:
    failure: BaseException | None = None
    while True:
        task, future = tasks.get()
        try:
            if failure is None:  # after one, the ranks are out of step
                task()
        except BaseException as error:
            failure = error
        del task  # buffers are reused only when no tensor refers to them
        if failure is None:
            future.set_result(None)
        else:
            future.set_exception(failure)
