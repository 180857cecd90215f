"""The sums that gradient reduction and clipping need."""

import ctypes
from collections.abc import Sequence

import torch

from shardwise.kernels import native
from shardwise.torch_internals import foreach_norm


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed and updated."""
    return torch.promote_types(dtype, torch.float32)


def sum_squares(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The sum of all squared elements, as a float64 scalar on `device`."""
    library = native.library()
    if library is None or not all(native.is_plain(tensor, torch.float32, tensor.numel()) for tensor in tensors):
        return sum_squares_twin(tensors, device)
    threads = torch.get_num_threads()
    total = sum(library.sw_sum_squares(tensor.data_ptr(), tensor.numel(), threads) for tensor in tensors)
    return torch.full((), total, dtype=torch.float64, device=device)


def sum_squares_twin(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if device.type == "cpu":  # torch's norm adds up in the tensor's own dtype there, and drifts over a long one
        tensors = [block for tensor in tensors for block in tensor.reshape(-1).split(1 << 16)]
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(foreach_norm(tensors)).double().square().sum()


def sum_into(out: torch.Tensor, terms: Sequence[torch.Tensor], scale: float, accumulate: bool) -> None:
    """Sets `out` to `scale` times the sum of `terms`, or adds that to it. The terms may be narrower than `out`."""
    library, dtype, numel = native.library(), terms[0].dtype, out.numel()
    if (
        library is None
        or dtype not in native.DTYPE_CODES
        or not native.is_plain(out, wide_dtype(dtype), numel)
        or not all(native.is_plain(term, dtype, numel) for term in terms)
    ):
        sum_into_twin(out, terms, scale, accumulate)
        return
    pointers = (ctypes.c_void_p * len(terms))(*(term.data_ptr() for term in terms))
    library.sw_sum(pointers, len(terms), native.DTYPE_CODES[dtype], out.data_ptr(), numel, scale, accumulate)


def sum_into_twin(out: torch.Tensor, terms: Sequence[torch.Tensor], scale: float, accumulate: bool) -> None:
    if not accumulate:
        out.zero_()
    for term in terms:
        out.add_(term.view(out.shape), alpha=scale)
