"""Keeps the ranks' copies of a model one model when training changes its buffers, as batch norm does."""

import zlib

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.policy.bytecode import names_used
from shardwise.torch_internals import buffers_of, is_persistent, version_of

_WITHOUT_TRACE = {"data", "batch_norm", "instance_norm"}  # these may write and leave the version as it is


class SharedBuffers:
    """After an update every rank has rank 0's persistent buffers, as under DDP: those are the ones that are saved.

    A rank that sees a change asks for a service, so a model whose buffers stay as they are costs no exchange.
    Constructing it is collective.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._mesh = mesh
        modules = model.modules() if mesh.world_size > 1 else ()
        self._holders = [_Holder(module) for module in modules if _persistent_names(module)]
        self._number = mesh.lockstep.register(self._serve) if self._holders else -1

    def share(self) -> None:
        """Call it when no rank is in a pass, with a barrier right after."""
        if any(holder.may_have_changed() for holder in self._holders):
            self._mesh.lockstep.gather(self._number)

    def _serve(self, _: int) -> None:
        reports = self._mesh.lockstep.share([(each.may_have_changed(), each.outline()) for each in self._holders])
        buffers = []
        for holder, *theirs in zip(self._holders, *reports, strict=True):
            changed, outlines = zip(*theirs, strict=True)
            if any(changed) and len(set(outlines)) == 1:  # shapes that differ are each rank's own by design
                buffers += holder.buffers()
        if buffers:
            self._broadcast(buffers)
        for holder in self._holders:
            holder.seen = holder.stamps()

    def _broadcast(self, buffers: list[torch.Tensor]) -> None:
        """In one message. The widest come first, so that each starts at a multiple of its item size."""
        buffers.sort(key=lambda buffer: -buffer.itemsize)
        flat = [each.detach().to(self._mesh.device).contiguous().view(-1).view(torch.uint8) for each in buffers]
        packed = torch.cat(flat)
        self._mesh.everyone.broadcast(packed, 0)
        with torch.inference_mode():  # in which a buffer that was made there can be written too
            for buffer, values in zip(buffers, packed.split([len(each) for each in flat]), strict=True):
                buffer.copy_(values.view(buffer.dtype).view(buffer.shape))


class _Holder:
    """A module with persistent buffers. They go together: batch norm leaves a trace only on its counter."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._names = module, _persistent_names(module)
        self._writes_unseen = not _WITHOUT_TRACE.isdisjoint(names_used(module))
        self.seen = self.stamps()

    def buffers(self) -> list[torch.Tensor]:
        held = buffers_of(self._module)
        found = (held[name] for name in self._names if name in held)
        return [buffer for buffer in found if buffer is not None and _is_writable(buffer)]

    def stamps(self) -> list[tuple[torch.Tensor, int, int]]:
        """Each holds its tensor, whose address could otherwise pass to the one that replaces it."""
        return [(each, each.data_ptr(), version_of(each)) for each in self.buffers()]

    def may_have_changed(self) -> bool:
        if self._writes_unseen and self._module.training:
            return True
        return [stamp[1:] for stamp in self.stamps()] != [stamp[1:] for stamp in self.seen]

    def outline(self) -> int:
        return zlib.crc32(repr([(buffer.shape, buffer.dtype) for buffer in self.buffers()]).encode())


def _persistent_names(module: nn.Module) -> list[str]:
    return [name for name in buffers_of(module).keys() if is_persistent(module, name)]  # noqa: SIM118


def _is_writable(buffer: torch.Tensor) -> bool:
    if buffer.layout != torch.strided or buffer.is_quantized or not buffer.numel():
        return False
    return all(stride or size == 1 for size, stride in zip(buffer.shape, buffer.stride(), strict=True))
