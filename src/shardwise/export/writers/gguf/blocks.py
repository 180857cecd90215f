"""Packed matrices as GGUF's blocks. Q4_0, Q5_0 and Q8_0 hold our codes and scales in another order."""

import torch
from torch import Tensor

from shardwise.formats import BLOCK_FORMATS, UNIT, BlockFormat, Format, Packed, row_blocks, unpack

TYPES = {Format(bits): f"Q{bits}_0" for bits in (4, 5, 8)} | {format: name for name, format in BLOCK_FORMATS.items()}


def row_bytes(format: Format, inputs: int) -> int:
    return format.row_bytes(inputs) + 2 * format.groups(inputs)


def as_blocks(weight: Packed) -> Tensor:
    """Bytes [rows, row_bytes]. A block of the plain types is a group's scale and then its codes."""
    if isinstance(weight.format, BlockFormat):
        return weight.codes
    bits, inputs = weight.format.bits, weight.in_features
    out = torch.empty(weight.out_features, row_bytes(weight.format, inputs), dtype=torch.uint8, device="cpu")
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
