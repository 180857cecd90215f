"""Loads the native library, if the install could build one, and chooses its instruction set."""

import ctypes
import functools
import os
from contextlib import suppress
from ctypes import c_char_p, c_double, c_float, c_int, c_int32, c_int64, c_uint32, c_void_p
from importlib.util import find_spec
from typing import Any

import torch

from shardwise.errors import ConfigError
from shardwise.torch_internals import NATIVE_LIBRARY

ABI_VERSION = 7
MAX_RANKS = 64
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
INSTRUCTION_SETS = ("avx512", "avx2", "portable")


class AdamSettings(ctypes.Structure):
    _fields_ = tuple(
        (name, c_float)
        for name in ("grad_scale", "l2", "keep", "gain1", "beta2", "gain2", "step_size", "root_correction", "eps")
    )


class Channel(ctypes.Structure):
    _fields_ = (
        ("segment", c_void_p),
        ("mailbox_bytes", c_int64),
        ("progress", c_int64),
        ("rank", c_int32),
        ("size", c_int32),
        ("round", c_uint32),
        ("published", c_int32),
    )


_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "sw_select": (c_int, [c_char_p]),
    "sw_borrow_threads": (None, [c_void_p]),
    "sw_packed_adam": (None, [*[c_void_p] * 9, c_int, c_int64, c_int]),
    "sw_adam": (None, [*[c_void_p] * 6, c_int, c_int64, c_int]),
    "sw_sum_squares": (c_double, [c_void_p, c_int64, c_int]),
    "sw_sum": (None, [c_void_p, c_int, c_int, c_void_p, c_int64, c_double, c_int]),
    "sw_adopt_edits": (None, [c_void_p, c_void_p, c_int, c_int64]),
    "sw_linear": (c_int, [c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_int]),
    "sw_quantize": (c_int, [c_void_p, c_void_p, c_void_p, c_int]),
    "sw_dequantize": (None, [c_void_p, c_void_p, c_int]),
    "sw_channel_bytes": (c_int64, [c_int, c_int64]),
    "sw_all_gather": (c_int, [c_void_p, c_void_p, c_void_p, c_int64, c_int64]),
    "sw_all_to_all": (c_int, [c_void_p] * 5),
    "sw_all_reduce": (c_int, [c_void_p, c_void_p, c_int64, c_int]),
    "sw_reduce_scatter": (c_int, [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int, c_double, c_int]),
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """The native library, or None where the PyTorch twins must serve. `SHARDWISE_KERNELS` forces the choice."""
    wanted = os.environ.get("SHARDWISE_KERNELS") or "auto"
    if wanted not in ("auto", "torch", *INSTRUCTION_SETS):
        raise ConfigError(f"SHARDWISE_KERNELS is {wanted!r}. Use auto, torch, {', '.join(INSTRUCTION_SETS)}.")
    if wanted == "torch":
        return None
    loaded = _load()
    choices = INSTRUCTION_SETS if wanted == "auto" else (wanted,)
    if loaded is not None and any(loaded.sw_select(choice.encode()) for choice in choices):
        return loaded
    if wanted == "auto":
        return None
    cause = "shardwise was installed without a C compiler" if loaded is None else "this processor lacks it"
    raise ConfigError(f"SHARDWISE_KERNELS asks for {wanted}, but {cause}. Unset the variable.")


def _load() -> ctypes.CDLL | None:
    spec = find_spec("shardwise.kernels._native")
    if spec is None or spec.origin is None:
        return None
    loaded = ctypes.CDLL(spec.origin)
    if loaded.sw_abi_version() != ABI_VERSION:
        raise ConfigError(f"{spec.origin} was built from another version of shardwise. Install shardwise again.")
    for name, (result, arguments) in _SIGNATURES.items():
        if hasattr(loaded, name):  # the channel exists on Linux only
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    with suppress(AttributeError, OSError):  # a torch without OpenMP: the kernels use one thread
        loaded.sw_borrow_threads(ctypes.cast(ctypes.CDLL(NATIVE_LIBRARY).GOMP_parallel, c_void_p))
    return loaded


def is_plain(tensor: torch.Tensor, dtype: torch.dtype, numel: int) -> bool:
    """Whether native code may treat the tensor as an array of `numel` values."""
    return tensor.is_cpu and tensor.dtype == dtype and tensor.numel() == numel and tensor.is_contiguous()


def is_plain_half(tensor: torch.Tensor, numel: int) -> bool:
    return is_plain(tensor, torch.bfloat16, numel) or is_plain(tensor, torch.float16, numel)
