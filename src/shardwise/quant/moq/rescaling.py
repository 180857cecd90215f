"""Packed matrices whose scales train while their codes stay, so that the format holds every step's model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.formats import LARGEST_SCALE, BlockFormat, Packed, in_groups
from shardwise.kernels import dequantize
from shardwise.nn.parallel_layers import become
from shardwise.quant.targets import Target
from shardwise.torch_internals import parameters_of


def rescaled(packed: Packed, gains: Tensor) -> Packed:
    """The matrix with each group's values times `1 + gains`. In a type of GGUF, a group is a block."""
    factors = 1 + gains.to(packed.device, torch.float32)
    if not isinstance(packed.format, BlockFormat):
        return replace(packed, scales=_halved(packed.scales * factors))
    scales, levels = packed.format.grid.unpack(packed.codes)
    units = _halved(scales.units * factors[..., None, None]).float()
    return replace(packed, codes=packed.format.grid.pack(scales._replace(units=units), levels))


def train_scales(target: Target, packed: Packed, dtype: torch.dtype) -> nn.Parameter:
    """Takes the target's parameter out of its layers, which compute it whenever it is read. Returns the gains."""
    groups = -(-packed.in_features // packed.format.group_size)
    gains = nn.Parameter(torch.zeros(packed.out_features, groups, dtype=torch.float32, device=packed.device))
    for layer in target.layers:
        del parameters_of(layer)[target.attribute]
        layer.register_parameter(f"{target.attribute}_gains", gains)
        matrices = vars(layer).get("matrices", {}) | {target.attribute: (target, packed, dtype)}
        become(layer, _Rescaled, matrices=matrices)
    return gains


def _halved(scales: Tensor) -> Tensor:
    return scales.clamp(-LARGEST_SCALE, LARGEST_SCALE).half()


class _Rescaled(nn.Module):
    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("matrices", ()):
            return super().__getattr__(name)
        target, packed, dtype = self.matrices[name]
        return target.as_stored(_Values.apply(getattr(self, f"{name}_gains"), packed).to(dtype))


class _Values(torch.autograd.Function):
    """Saves only its result, which the layer saves anyway."""

    @staticmethod
    def forward(ctx: Any, gains: Tensor, packed: Packed) -> Tensor:
        ctx.size, factors = min(packed.format.group_size, packed.in_features), 1 + gains
        values = in_groups(dequantize(packed), ctx.size).mul_(factors[..., None]).flatten(1)[:, : packed.in_features]
        ctx.save_for_backward(values, factors)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        values, factors = ctx.saved_tensors
        return in_groups(grad * values, ctx.size).sum(-1) / factors, None
