"""The other side of the Hessian: where the loss feels a matrix's outputs together, rows can make up for each other.

That is so for the queries and the keys of a head, which meet the rest of the model only in their products.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

BAND = 64  # neighbouring rows that are looked at together
TURN = 8  # of which so many are rounded at a time
_WORTHWHILE = 0.75  # a smaller gain is mostly chance


def in_bands(values: Tensor) -> Tensor:
    """[..., rows] as [..., bands, BAND]."""
    return pad(values, (0, -values.shape[-1] % BAND)).unflatten(-1, (-1, BAND))


def band_moments(gradients: Tensor) -> Tensor:
    """[bands, BAND, BAND] of gradients [tokens, rows]. Those of drawn labels have heavy tails, which are tempered."""
    lengths = gradients.norm(dim=1, keepdim=True)
    bands = in_bands(gradients * lengths.rsqrt().where(lengths > 0, 0)).transpose(0, 1)
    return bands.mT @ bands


@dataclass(frozen=True, eq=False)
class Coupling:
    order: Tensor  # [bands, BAND]: rows of the matrix, padded to whole bands, in the order of their turns
    feedback: Tensor  # [bands, BAND, BAND]: how much of an earlier turn's error each row takes on
    remaining: float  # the share of the damage that this leaves


def couple(moments: Tensor, weight: Tensor) -> Coupling | None:
    """None where it is not worth the time."""
    noise, variances = in_bands(weight.square().mean(1)), moments.diagonal(dim1=1, dim2=2)
    if not (plain := float((variances * noise).sum())) > 0:
        return None
    order = (variances * noise).argsort(dim=1, descending=True, stable=True)
    bands = torch.arange(len(order), device=order.device)[:, None]
    moments = moments[bands[..., None], order[..., None], order[:, None]] / variances.mean()
    moments += torch.diag_embed(0.1 * moments.diagonal(dim1=1, dim2=2) + 1e-6)
    feedback = torch.zeros_like(moments)
    for end in range(TURN, BAND, TURN):
        turn = slice(end - TURN, end)
        feedback[:, end:, turn] = torch.linalg.solve(moments[:, end:, end:], moments[:, end:, turn])
    spread = torch.eye(BAND, device=order.device, dtype=moments.dtype) - feedback
    left = ((moments @ spread) * spread).sum(1)
    remaining = float((left * noise[bands, order]).sum() * variances.mean()) / (1.1 * plain)
    return Coupling(order + BAND * bands, feedback, remaining) if remaining < _WORTHWHILE else None
