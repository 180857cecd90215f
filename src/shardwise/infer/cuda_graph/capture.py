"""Captures a function of fixed buffers. `record` is the only code of this package that needs a GPU."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.infer.decoding import Declined
from shardwise.torch_internals import TorchDispatchMode

Step = Callable[[], Tensor]
_one_at_a_time = threading.Lock()  # torch allows one capture in a process


class _NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
        if func is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if reads:
            raise Declined(f"its step reads a tensor's values on the host ({func})")
        return func(*args, **(kwargs or {}))


def capture(step: Step, device: torch.device) -> Step:
    """What replays `step`, whose result each replay overwrites. Running `step` must do no harm."""
    step()  # kernels are compiled and checked in their first call
    with _NoHostReads():  # a capture that fails halfway can leave torch's CUDA state unusable
        step()
    return record(step, device)


def record(step: Step, device: torch.device) -> Step:
    if device.type != "cuda":
        raise Declined("the model is not on a GPU")
    graph = torch.cuda.CUDAGraph()
    with _one_at_a_time:
        side, main = _stream(device), torch.cuda.current_stream(device)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                step()  # libraries set up a workspace for each stream
                with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                    output = step()
        finally:
            main.wait_stream(side)

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
