"""The two threads that swap in and swap out, and the bounds on how far they go."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from shardwise.errors import ShardwiseError
from shardwise.train.offload.host import Heap, SideStream, SwapBuffers

BATCH_BYTES = 32 << 20  # what an update works on at a time
AHEAD_BYTES = 64 << 20  # no further read starts once so much waits to be used
BEHIND_BYTES = 64 << 20  # the caller waits while more than this, besides its last write, is still to be written


def stream_size() -> int:
    """The bytes in buffers while an update streams: what waits on either side, a batch in work, and the last write."""
    return AHEAD_BYTES + BEHIND_BYTES + 2 * BATCH_BYTES


def is_apart(device: torch.device) -> bool:
    """Whether the device has a memory of its own."""
    return device.type != "cpu"


class AsyncSwapper:
    def __init__(self, device: torch.device, pin: bool) -> None:
        self.device, self.apart = device, is_apart(device)
        self.buffers, self.heap = SwapBuffers(self.gpu_if(pin)), Heap(slack=BEHIND_BYTES)
        self.reading_stream, self.writing_stream = SideStream(device), SideStream(device)
        self.failure: str | None = None  # the first. It stays: some state is lost, or half updated
        self._reader = ThreadPoolExecutor(1, "shardwise-read")
        self._writer = ThreadPoolExecutor(1, "shardwise-write")
        self._behind: deque[tuple[Future[None], int]] = deque()

    def gpu_if(self, pin: bool) -> torch.device | None:
        """What host memory is to be pinned for."""
        return self.device if pin and self.device.type == "cuda" else None

    def prefetch(self, job: Callable[[], None]) -> Future[None]:
        return _submit(self._reader, job)

    def swap_out(self, job: Callable[[], None], size: int) -> Future[None]:
        future = _submit(self._writer, job)
        while sum(size for _, size in self._behind) > BEHIND_BYTES:
            self._behind[0][0].result()
            self._behind.popleft()
        self._behind.append((future, size))
        return future

    def drain(self) -> None:
        """Waits for all writes, and raises if any transfer has ever failed."""
        while self._behind:
            self._behind[0][0].result()
            self._behind.popleft()
        if self.failure is not None:
            raise ShardwiseError(self.failure)


def _submit(executor: ThreadPoolExecutor, job: Callable[[], None]) -> Future[None]:
    # The executor would keep the job, and with it the buffers, until after it has told of the result.
    jobs = [job]
    try:
        return executor.submit(lambda: jobs.pop()())
    except RuntimeError:  # the interpreter is exiting, and runs no more threads
        done: Future[None] = Future()
        job()
        done.set_result(None)
        return done
