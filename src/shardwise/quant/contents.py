"""Which matrices a budget of bits is about, and what plain rounding costs them."""

from collections.abc import Mapping

from torch import nn

from shardwise.formats import UNIT, BlockFormat, Format, Packed
from shardwise.policy import find_blocks
from shardwise.quant.targets import Target


def in_blocks(model: nn.Module, targets: list[Target]) -> list[Target]:
    """Those that a budget is about. In a model without blocks, all."""
    inside = {module for block in find_blocks(model).values() for module in block.modules()}
    return [target for target in targets if inside.issuperset(target.layers)] or targets


def bits_per_weight(formats: Mapping[Target, Format]) -> float:
    """The mean, with scales, zero points and the padding of rows."""
    size = sum(Packed.empty(format, *target.shape, device="meta").nbytes for target, format in formats.items())
    return 8 * size / sum(target.param.numel() for target in formats)


def is_plain_format(format: Format) -> bool:
    """Whether plain rounding may choose it."""
    return isinstance(format, BlockFormat) or (format.symmetric and format.group_size == UNIT)
