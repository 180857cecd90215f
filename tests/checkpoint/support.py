"""Shared by the checkpoint tests: an engine's whole state, and ways to harm a file."""

import logging
from contextlib import contextmanager

import torch

from shardwise.storage import SafetensorsReader
from tests.support import models
from tests.support.training import Run, describe_engine

MLP = Run(models.MLP, models.batches(models.vector_batch, steps=4, rows=6))
LLAMA = Run(models.llama, models.batches(models.token_batch, steps=4, rows=6))


def half_frozen():
    model = models.MLP()
    model.layers[0].requires_grad_(False)
    return model


def trained(stage=2, steps=2, run=MLP, **options):
    engine = run.engine(stage, **options)
    for step in range(steps):
        run.step(engine, step)
    return engine


def state_of(engine):
    """All that a load may change, in a form that `assert_identical` compares."""
    described = describe_engine(engine)
    counters = [engine.global_steps, engine.global_samples, engine.skipped_steps, *engine.get_lr()]
    return {
        "weights": described["weights"],
        "state": described["state"],
        "buffers": {name: buffer.cpu().clone() for name, buffer in engine.module.named_buffers()},
        "counters": torch.tensor(counters, dtype=torch.float64),
    }


def rank_file(folder, rank):
    (path,) = folder.glob(f"rank-{rank:05d}.*.safetensors")
    return path


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def damage_tensor(path, prefix):
    """Flips one bit in the last tensor of a rank's file whose name starts with `prefix`."""
    with SafetensorsReader(path) as file:
        offset = max(extent.offset for name, extent in file._extents.items() if name.startswith(prefix))
    flip_bit(path, offset)


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@contextmanager
def logged():
    """The library's warnings. Unlike pytest's `caplog`, this works in a rank's process."""
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("shardwise").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("shardwise").removeHandler(handler)
