"""What the process holds, and not only what its tensors add up to."""

import ctypes
import gc
import os
from contextlib import closing
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwise as sw
from shardwise.config.quantization import Quantization
from shardwise.export.sources.packed import from_weights
from shardwise.export.writers.quantized import write_quantized
from shardwise.loading import open_weights
from shardwise.quant.targets import choose_formats, find_targets
from tests.loading.support import on_meta

pytestmark = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "malloc_trim"), reason="needs glibc")


def tied(width):
    model = nn.Sequential(nn.Embedding(16 * width, width), *(nn.Linear(width, width) for _ in range(12)))
    model.append(nn.Linear(width, 16 * width, bias=False))[-1].weight = model[0].weight
    return model


def resident(process=psutil.Process()):  # noqa: B008
    return process.memory_info().rss


def growth(width, checkpoint, **settings):
    """At the end of a call, and at its most while reading."""
    model, preadv = on_meta(tied, width), os.preadv
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    sizes = [resident()]
    with mock.patch("os.preadv", lambda *args: sizes.append(resident()) or preadv(*args)):
        engine = sw.init_inference(model, checkpoint=checkpoint, **settings)
    engine(torch.tensor([3]))
    return resident() - sizes[0], max(sizes) - sizes[0]


def test_a_process_grows_by_the_packed_weights_alone(tmp_path):
    for width in (64, 1024):  # the first pays for the code
        model, floats = on_meta(tied, width), tmp_path / "model.safetensors"
        row = torch.randn(width).bfloat16()
        save_file({name: row.expand(param.shape).clone() for name, param in model.named_parameters()}, floats)
        with closing(open_weights(model, floats)) as weights:
            exported = from_weights(model, weights, choose_formats(find_targets(model), Quantization(8)))
            (out := tmp_path / str(width)).mkdir()
            write_quantized(exported, out)
        grown = [*growth(width, floats, dtype=torch.int8), *growth(width, out)]
    assert max(grown) <= 1.2 * 28 * 1024**2 * 8.5 / 8, grown
    floats.unlink()
