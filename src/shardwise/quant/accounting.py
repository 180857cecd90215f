"""The sizes in a report. Weights that stay in floats count too."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import torch
from torch import nn

from shardwise.formats import BlockFormat, Format, Packed
from shardwise.policy import find_blocks
from shardwise.quant.contents import bits_per_weight, in_blocks
from shardwise.quant.report import QuantizationReport
from shardwise.quant.report.entries import FloatReport, MatrixReport
from shardwise.quant.targets import Target


def size_of(target: Target, format: Format) -> int:
    return Packed.empty(format, *target.shape, device="meta").nbytes


def account(
    model: nn.Module,
    formats: Mapping[Target, Format],
    findings: Mapping[Target, tuple[float, float]] | None = None,
    stored_dtype: Callable[[str], torch.dtype | None] = lambda name: None,
) -> QuantizationReport:
    """Of a model that is still in floats, or on meta. `findings` are curvatures and predicted damages."""
    inner, blocks = set(in_blocks(model, list(formats))), find_blocks(model)
    homes = {module: name for name, block in reversed(blocks.items()) for module in block.modules()}
    if not all(target.layers[0] in homes for target in inner):  # a model with no matrix in a block is one itself
        homes = dict.fromkeys(model.modules(), "model")
    blocks_of = {id(param): name for module, name in homes.items() for param in module.parameters(recurse=False)}
    targets, matrices, floats, before, after = {id(target.param): target for target in formats}, [], [], 0, 0
    for name, param in model.named_parameters():
        width = (stored_dtype(name) or param.dtype).itemsize
        before += (size := param.numel() * width)
        if (target := targets.get(id(param))) is not None:
            format, found = formats[target], (findings or {}).get(target, (None, None))
            block, size = homes[target.layers[0]] if target in inner else None, size_of(target, format)
            layout = format.bits, format.group_size, format.symmetric, bits_per_weight({target: format})
            entry = MatrixReport(target.name, block, target.shape, *layout, *found)
            if isinstance(format, BlockFormat):
                grid = format.grid
                entry = replace(entry, group_size=grid.group, symmetric=not grid.has_offsets, gguf_type=grid.name)
            matrices.append(entry)
        elif id(param) in blocks_of and sum(length > 1 for length in param.shape) > 1:
            floats.append(FloatReport(name, blocks_of[id(param)], tuple(param.shape), 8 * width))
        after += size
    inside: float = sum(size_of(target, formats[target]) for target in inner) * 8
    inside += sum(each.bits_per_weight * math.prod(each.shape) for each in floats)
    count = sum(target.param.numel() for target in inner) + sum(math.prod(each.shape) for each in floats)
    parameters = sum(param.numel() for param in model.parameters())
    return QuantizationReport(
        tuple(matrices), inside / count, before, after, floats=tuple(floats), parameters=parameters
    )


def without(report: QuantizationReport, model: nn.Module, names: Collection[str]) -> QuantizationReport:
    """For a file that does not hold these parameters."""
    matrices = tuple(each for each in report.matrices if each.name not in names)
    floats = tuple(each for each in report.floats if each.name not in names)
    entries: tuple[MatrixReport | FloatReport, ...] = (*matrices, *floats)
    inside = [(math.prod(each.shape), each.bits_per_weight) for each in entries if each.block is not None]
    bits = sum(count * width for count, width in inside) / sum(count for count, _ in inside)
    parameters = sum(param.numel() for name, param in model.named_parameters() if name not in names)
    return replace(report, matrices=matrices, floats=floats, bits_per_weight=bits, parameters=parameters)
