"""What a rank holds while it reads."""

import os
from contextlib import closing
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from shardwise.layout import Cut, Part
from shardwise.loading import open_weights
from tests.loading.support import on_meta
from tests.support.layouts import layout_of

SHAPE = (64, 300_000)  # half of it in fp32 is more than malloc ever keeps for reuse


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "list.pt"])
def test_a_converted_cut_is_never_held_a_second_time(tmp_path, name):
    weight = torch.arange(SHAPE[0] * SHAPE[1], dtype=torch.float32).view(SHAPE) % 251
    if name == "model.safetensors":
        save_file({"weight": weight}, tmp_path / name)
    else:
        torch.save({"weight": weight}, tmp_path / name, _use_new_zipfile_serialization=name == "list.pt")
    model, process, preadv = on_meta(nn.Linear, *SHAPE[::-1], bias=False), psutil.Process(), os.preadv
    for dim in (0, 1):
        layout = layout_of(SHAPE, tensor_size=2, cut=Cut(dim, (Part(SHAPE[dim]),)))
        out = torch.ones(layout.unsharded.shard_shape(1), dtype=torch.bfloat16)
        sizes = [process.memory_info().rss]

        def watched(*args, sizes=sizes):
            count = preadv(*args)
            sizes.append(process.memory_info().rss)
            return count

        checkpoint = tmp_path / name if name == "list.pt" else tmp_path
        with mock.patch("os.preadv", watched), closing(open_weights(model, checkpoint)) as weights:
            weights.fill("weight", layout.pieces(1), out)
        assert len(sizes) > 1
        assert max(sizes) - sizes[0] < 0.2 * out.nbytes
        assert torch.equal(out, weight.chunk(2, dim)[1].bfloat16())
    (tmp_path / name).unlink()
