"""The inference engine's side of the interface, in one process."""

import os
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from shardwise.loading import open_weights
from shardwise.materialize import OnDevice, materialize_buffers, replace_data
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.policy import make_plan
from tests.support.layouts import layout_of


def on_meta(build, *args, **kwargs):
    with OnDevice(torch.float32):
        return build(*args, **kwargs)


@contextmanager
def counted_reads():
    counts, preadv = [], os.preadv
    with mock.patch("os.preadv", lambda *args: counts.append(preadv(*args)) or counts[-1]):
        yield counts


def load(model, checkpoint, ranks=1, exact_reads=False, **options):
    """Fills each tensor rank's cuts in turn, and gives the model the cuts put together."""
    with closing(open_weights(model, checkpoint, **options)) as weights:
        plan = make_plan(model, ranks, options.get("policy"))
        split = TensorParallel(model, plan, SimpleNamespace(size=ranks, rank=0))
        for name, param in list(model.named_parameters()):
            if not weights.provides(name):
                continue
            layout = layout_of(tuple(param.shape), tensor_size=ranks, cut=split.cut_of(param))
            whole = torch.full(layout.shape, torch.nan, dtype=param.dtype)
            for rank in range(ranks):
                local, pieces = (
                    torch.empty(layout.unsharded.shard_shape(rank), dtype=param.dtype),
                    layout.pieces(rank),
                )
                with counted_reads() as counts:
                    weights.fill(name, pieces, local)
                if exact_reads:
                    assert sum(counts) == sum(piece.local.numel for piece in pieces) * local.itemsize, name
                for piece in pieces:
                    whole[piece.logical.slices] = local[piece.local.slices]
            replace_data(param, whole)
        materialize_buffers(model, weights, "cpu")
    return model.eval()
