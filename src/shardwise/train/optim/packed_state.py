"""`optimizer_state: int8`: a moment that is kept in blocks of 8-bit codes, and passes for its fp32 values.

So scripts, checkpoints and other meshes see plain Adam's state. Only the update works on the codes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm.buffers import Spec
from shardwise.errors import UsageError
from shardwise.kernels.moments import BLOCK, pack, unpack
from shardwise.torch_internals import forbid_data_ptr, make_wrapper, no_torch_function, schema_of, tree_map_only
from shardwise.train.offload.swap import editing, fetched
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.specs import MOMENT_CODES, packed_specs

_aten: Any = torch.ops.aten
_SAME_VALUES = (_aten.detach.default, _aten.alias.default, _aten.view.default, _aten.slice.Tensor)


class PackedMoment(Tensor):
    """It has views of whole blocks. Any other view is a copy, which the engine only reads."""

    __torch_function__ = no_torch_function
    codes: Tensor  # in its shape
    scales: Tensor  # flat

    def __new__(cls, codes: Tensor, scales: Tensor) -> PackedMoment:
        with torch.inference_mode(False):
            moment = make_wrapper(cls, codes.shape, dtype=torch.float32, device=codes.device)
        forbid_data_ptr(moment)
        moment.codes, moment.scales = codes, scales
        return moment

    def values(self) -> Tensor:
        return unpack(fetched(self.codes), fetched(self.scales))

    def assign(self, values: Tensor) -> None:
        with editing(self.codes, reads=False) as codes, editing(self.scales, reads=False) as scales:
            pack(values.to(self.device).expand(self.shape), codes, scales)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if func in _SAME_VALUES and (view := first._view(func, args[1:])) is not None:
            return view
        if func is _aten.copy_.default and isinstance(first, cls):
            first.assign(args[1].contiguous())
            return first
        plain, options = tree_map_only(cls, cls.values, (args, kwargs or {}))
        result = func(*plain, **options)
        if isinstance(first, cls) and schema_of(func).is_mutable and result is plain[0]:
            first.assign(result)
            return first
        return result

    def _view(self, func: Any, rest: Sequence[Any]) -> PackedMoment | None:
        codes = func(self.codes, *rest)
        start = codes.storage_offset() - self.codes.storage_offset()
        is_one_stretch = func is not _aten.slice.Tensor or codes.numel() == self.numel() or rest[0] == 0
        if not is_one_stretch or start % BLOCK or codes.numel() % BLOCK or tuple(rest[3:]) not in ((), (1,)):
            return None
        return PackedMoment(codes, self.scales[start // BLOCK :][: codes.numel() // BLOCK])

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.values()

    def data_ptr(self) -> int:
        raise UsageError("A packed moment has no address. Clone it, or set optimizer_state to fp32.")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedMoment(shape={tuple(self.shape)})"


def packed_zeros(
    sharded: ShardedParam, key: str, zeros: Callable[[Sequence[Spec]], list[Tensor]]
) -> PackedMoment | None:
    """None if this entry of the parameter's state is not to be packed."""
    if not sharded.packs_state or key not in MOMENT_CODES:
        return None
    return PackedMoment(*zeros(packed_specs(sharded, key)))
