"""`offload_activations`: what the blocks save for the backward pass waits in the host's memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from shardwise.torch_internals import saved_tensors_hooks
from shardwise.train.zero.saved import check_unchanged, keep_with_version

SMALLEST = 1 << 16  # bytes; less is not worth a copy


class OnHost:
    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None, earlier: OnHost | None) -> None:
        self._device, self._stream = tensor.device, stream
        self._earlier = None if earlier is None else weakref.ref(earlier)
        self._copy = torch.empty_like(tensor, device="cpu", pin_memory=stream is not None)  # with the same strides
        self._fetched: tuple[Tensor, Any] | None = None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(self._device))
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            self._copy.copy_(tensor.detach(), non_blocking=True)

    def fetch(self) -> Tensor:
        """The backward pass asks in about the reverse order, so the one that was saved before sets out too."""
        tensor, arrival = self._fetched or self._start()
        self._fetched = None
        if self._earlier is not None and (earlier := self._earlier()) is not None and earlier._fetched is None:
            earlier._fetched = earlier._start()
        if arrival is not None:
            torch.cuda.current_stream(self._device).wait_event(arrival)
            tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor

    def _start(self) -> tuple[Tensor, Any]:
        with torch.cuda.stream(self._stream):
            tensor = self._copy.to(self._device, non_blocking=True, copy=True)
        return tensor, self._stream and self._stream.record_event()


class HostActivations:
    """The copies run on a stream of their own, beside the computing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._last: weakref.ref[OnHost] | None = None

    def put(self, tensor: Tensor) -> Tensor | OnHost:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.nbytes < SMALLEST:
            return tensor.detach()
        if tensor.nbytes != tensor.untyped_storage().nbytes() or 0 in tensor.stride():  # a copy has other strides
            return tensor.detach()
        moved = OnHost(tensor, self._stream, None if self._last is None else self._last())
        self._last = weakref.ref(moved)
        return moved

    def saving(self, stays: Callable[[Tensor], bool]) -> AbstractContextManager[Any]:
        """In this block saved tensors are moved, but for those that `stays` tells, such as weights."""
        outer_pack, outer_unpack = saved_tensors_hooks() or (keep_with_version, check_unchanged)

        def pack(tensor: Tensor) -> Any:
            moved = None if type(tensor) is not Tensor or stays(tensor) else self.put(tensor)
            return moved if isinstance(moved, OnHost) else [outer_pack(tensor)]

        def unpack(packed: Any) -> Tensor:
            return packed.fetch() if isinstance(packed, OnHost) else outer_unpack(packed[0])

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
