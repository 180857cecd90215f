"""Which of torch's functions a tensor can answer while it has a shape but no values."""

import inspect
from typing import Any

import torch
from torch import nn

from shardwise.torch_internals import SAVING_METHOD


def attributes(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split()]


_NEED_NO_VALUES = {
    *attributes(torch.Tensor, "size dim ndimension numel nelement element_size get_device is_inference"),
    *attributes(torch.Tensor, "is_floating_point is_complex is_signed is_conj is_neg __len__ __hash__ __dir__"),
    *attributes(torch.Tensor, "new_empty new_zeros new_ones new_full new_tensor"),
    *attributes(torch, "numel is_floating_point is_complex _has_compatible_shallow_copy_type"),
    *attributes(torch, "empty_like zeros_like ones_like full_like rand_like randn_like"),
}
_VALUE_PROPERTIES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_ACCESSORS = ("__get__", "__set__", "__delete__")


def accessed_property(func: Any) -> str | None:
    """The name of the property that `func`, as `__torch_function__` gets it, reads or writes."""
    if getattr(func, "__name__", "") not in _ACCESSORS:
        return None
    return getattr(getattr(func, "__self__", None), "__name__", "")


def needs_no_values(func: Any) -> bool:
    accessed = accessed_property(func)
    return func in _NEED_NO_VALUES or (accessed is not None and accessed not in _VALUE_PROPERTIES)


def poison(dtype: torch.dtype) -> float:
    """What code that gets past the gathering reads, so that it cannot pass for a weight."""
    return torch.nan if dtype.is_floating_point or dtype.is_complex else 0


def is_listing_state() -> bool:
    """Whether `state_dict()` is the caller of the `__torch_function__` under way."""
    frame = inspect.currentframe()
    for _ in range(7):
        frame = frame and frame.f_back
        if frame is not None and frame.f_code is getattr(nn.Module, SAVING_METHOD).__code__:
            return True
    return False
