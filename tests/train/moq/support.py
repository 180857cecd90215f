"""MoQ configs, and the grids in plain PyTorch on whole tensors, which is the oracle."""

import numpy
import torch

import shardwise as sw
from shardwise.train.zero import whole
from tests.support.models import batches, llama, token_batch
from tests.support.training import Run


def first(start=8, target=4, period=1, offset=0, **keys):
    bits = {"start_bits": start, "target_bits": target}
    schedule = {"quantize_period": period, "schedule_offset": offset}
    return {"quantize_training": {"enabled": True, "quantize_bits": bits, "quantize_schedule": schedule, **keys}}


def group(modules="*", start=8, target=4, period=1, **params):
    widths = {"start_bits": start, "target_bits": target, "quantization_period": period}
    return {"params": widths | params, "modules": [modules] if isinstance(modules, str) else modules}


def second(*groups, **shared):
    named = {f"group{number}": each for number, each in enumerate(groups or [group()])}
    block = {"shared_parameters": {"enabled": True, **shared}, "different_groups": named}
    return {"compression_training": {"weight_quantization": block}}


def run_of(config, make_model=llama, steps=8, make_batch=token_batch, **options):
    return Run(make_model, batches(make_batch, steps), config=config, **options)


def stored_step(step, bits):
    if bits > 8:
        return step
    half = numpy.float16(step)
    return torch.tensor(float(half if float(half) >= step else numpy.nextafter(half, numpy.float16("inf"))))


def rounded_group(x, bits, symmetric):
    if bits == 1:
        return torch.where(x >= 0, 1.0, -1.0) * stored_step(x.double().abs().mean(), bits)
    if bits == 2:
        survivors = x.abs() > 0.7 * x.abs().mean()
        return x.sign() * survivors * stored_step(x.double().abs()[survivors].mean().nan_to_num(), bits)
    step = stored_step(
        (2 * x.abs().max() if symmetric else max(x.max() - x.min(), x.abs().max() / 128)) / 2**bits, bits
    )
    if not step:
        return x
    lowest = -(2 ** (bits - 1)) if symmetric else int((x.min() / step).round())
    return (x / step).round().clamp(lowest, lowest + 2**bits - 1) * step


def rounded(weight, bits, symmetric=True, groups=1, group_size=None, transposed=False):
    if bits is None:
        return weight
    if transposed and group_size:
        return rounded(weight.T, bits, symmetric, groups, group_size).T
    lines = weight.flatten(1) if group_size else weight.reshape(1, -1)
    size = group_size or -(-weight.numel() // groups)
    return torch.cat([rounded_group(x, bits, symmetric) for line in lines for x in line.split(size)]).view_as(weight)


def masters(engine):
    return {name: sw.utils.safe_get_full_fp32_param(param) for name, param in engine.module.named_parameters()}


def computed_with(engine):
    places = {name: whole.locate(param) for name, param in engine.module.named_parameters()}
    return {name: whole.assemble_logical(zero, sharded, sharded.working) for name, (zero, sharded) in places.items()}


def widths(engine):
    return set(engine.quantization_bits().values())


def assert_on_grids(engine, **grid):
    bits, unrounded = engine.quantization_bits(), masters(engine)
    for name, weight in computed_with(engine).items():
        assert torch.equal(weight, rounded(unrounded[name], bits.get(name), **grid).to(weight.dtype)), name
