"""Which matrices a budget of bits is about, and what plain rounding costs them."""

from collections.abc import Iterable, Mapping

from torch import nn

from shardwise.errors import ConfigError, ModelError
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


def costs_within(budget: float, targets: list[Target], widths: Iterable[int]) -> tuple[int, dict[int, float]]:
    """The widest width that fits, and the bits a weight that each takes."""
    if not targets:
        raise ModelError("This model has no linear layer or embedding with 32 or more inputs. Keep it in floats.")
    costs = {bits: bits_per_weight(dict.fromkeys(targets, Format(bits))) for bits in widths}
    if not (fitting := [bits for bits, cost in costs.items() if round(cost, 4) <= budget]):
        raise ConfigError(
            f"{budget:g} bits a weight are too few: the narrowest codes, of {min(costs)} bits, take "
            f"{round(min(costs.values()), 4):g} with their scales. Allow at least that."
        )
    return max(fitting), costs
