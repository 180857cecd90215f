"""`deepspeed.comm`: `torch.distributed`, in which a rank that waits still serves the others' all-gathers.

Torch's own calls do not, so a barrier there hangs while another rank reads a stage-3 weight.
"""

import atexit
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from shardwise.comm import get_mesh, init_distributed
from shardwise.config.launchers import launcher_number
from shardwise.errors import RankError
from shardwise.torch_internals import in_backward

_OF_ALL_RANKS = [
    name
    for name in (
        *("barrier", "monitored_barrier", "broadcast", "broadcast_object_list", "all_reduce", "reduce"),
        *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_gather_object", "gather", "gather_object"),
        *(
            "reduce_scatter",
            "reduce_scatter_tensor",
            "reduce_scatter_single",
            "scatter",
            "all_to_all",
            "all_to_all_single",
        ),
    )
    if hasattr(dist, name)
]
_AS_THEY_ARE = ["send", "recv", "isend", "irecv", "new_group", "get_global_rank", "is_available"]
_IDLE_ALONE = ("barrier", "broadcast", "all_reduce")  # with no launcher the world is one rank, and has no group
_state = threading.local()


def is_initialized() -> bool:
    return dist.is_initialized()


def get_rank(group: Any = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else launcher_number("RANK", 0)


def get_world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else launcher_number("WORLD_SIZE", 1)


def get_local_rank() -> int:
    return launcher_number("LOCAL_RANK", 0)


def get_world_group() -> Any:
    return dist.group.WORLD


def serve_in_torchs_calls() -> None:
    """For a process whose libraries call `torch.distributed` themselves. All ranks call it at the same point."""
    _state.in_torchs_calls = True
    # For a script that no runner of ours ends. Registered late, it runs before the process group is left.
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)
    for name in (*_OF_ALL_RANKS, "destroy_process_group"):
        setattr(dist, name, globals()[name])


def finish(succeeded: bool) -> None:
    """A rank whose script has ended still serves one that saves or evaluates. One that failed must go."""
    waits, _state.in_torchs_calls = succeeded and getattr(_state, "in_torchs_calls", False), False
    if waits and dist.is_initialized():
        with suppress(RankError):  # the rank that is not done reports its own trouble, or just takes long
            _barrier("the end of its script")


def _finish_at_exit() -> None:
    finish(succeeded=not hasattr(sys, "last_value"))


def destroy_process_group(group: Any = None) -> None:
    if group is None or group is dist.group.WORLD:
        finish(succeeded=sys.exception() is None)
    dist.distributed_c10d.destroy_process_group(group)


def _barrier(label: str) -> None:
    """Serves all-gathers until all ranks are here. Raises on all if one is at another call."""
    is_scripts_turn = threading.current_thread() is threading.main_thread() or in_backward()  # CUDA's has a thread
    if is_scripts_turn and not getattr(_state, "in_barrier", False):
        _state.in_barrier = True  # connecting the ranks may come back here
        try:
            get_mesh().barrier(label)
        finally:
            _state.in_barrier = False


def _after_barrier(name: str) -> Callable[..., Any]:
    call = getattr(dist, name)
    place = list(inspect.signature(call).parameters).index("group")

    @functools.wraps(call)
    def collective(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            group = args[place] if len(args) > place else kwargs.get("group")
            if dist.is_initialized() and (group is None or group is dist.group.WORLD):
                _barrier(f"torch.distributed.{name}")
            elif not dist.is_initialized() and name in _IDLE_ALONE and launcher_number("WORLD_SIZE", 1) == 1:
                return None
        return call(*args, **kwargs)

    return collective


globals().update({name: _after_barrier(name) for name in _OF_ALL_RANKS})
globals().update({name: getattr(dist, name) for name in _AS_THEY_ARE})
__all__ = ["ReduceOp", "get_local_rank", "get_rank", "get_world_group", "get_world_size", "init_distributed"]
__all__ += ["destroy_process_group", "is_initialized", *_OF_ALL_RANKS, *_AS_THEY_ARE]
