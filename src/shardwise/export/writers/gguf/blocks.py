"""Packed matrices as GGUF's Q4_0, Q5_0 and Q8_0, which hold the same codes and scales in another order."""

import torch
from torch import Tensor

from shardwise.formats import UNIT, Packed, row_blocks, unpack

WIDTHS = (4, 5, 8)


def row_bytes(bits: int, inputs: int) -> int:
    return inputs // UNIT * (2 + 4 * bits)


def as_blocks(weight: Packed) -> Tensor:
    """Bytes [rows, row_bytes]. A block is a group's scale and then its codes."""
    bits, inputs = weight.format.bits, weight.in_features
    out = torch.empty(weight.out_features, row_bytes(bits, inputs), dtype=torch.uint8, device="cpu")
    for start, stop in row_blocks(*weight.shape, weight.device):
        rows = weight.rows(start, stop)
        codes = unpack(rows.codes, bits, inputs).unflatten(1, (-1, UNIT))
        scales = rows.scales.contiguous().view(torch.uint8).unflatten(1, (-1, 2))
        out[start:stop] = torch.cat([scales, *_codes(codes, bits)], 2).flatten(1)
    return out


def _codes(codes: Tensor, bits: int) -> list[Tensor]:
    if bits == 8:
        return [codes ^ 128]  # signed
    nibbles = codes[..., :16] & 15 | codes[..., 16:] << 4
    if bits == 4:
        return [nibbles]
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)
    return [((codes >> 4).unflatten(2, (4, 8)) << places).sum(3, dtype=torch.uint8), nibbles]
