"""Carries edits of 16-bit weights over to their fp32 master copy."""

from __future__ import annotations

import torch

from shardwise.kernels import native

_BLOCK = 1 << 22  # bounds the twin's temporaries


def adopt_edits(master: torch.Tensor, edited: torch.Tensor) -> None:
    """Where `edited` is not `master` rounded, `master` becomes it. Elsewhere it keeps its precision."""
    library, numel = native.library(), master.numel()
    if library is None or not native.is_plain(master, torch.float32, numel) or not native.is_plain_half(edited, numel):
        adopt_edits_twin(master, edited)
    else:
        library.sw_adopt_edits(master.data_ptr(), edited.data_ptr(), native.DTYPE_CODES[edited.dtype], numel)


def adopt_edits_twin(master: torch.Tensor, edited: torch.Tensor) -> None:
    for wide, narrow in zip(master.view(-1).split(_BLOCK), edited.reshape(-1).split(_BLOCK), strict=True):
        torch.where(wide.to(narrow.dtype) == narrow, wide, narrow, out=wide)
