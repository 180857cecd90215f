"""Stands in for a CUDA graph on the CPU: the operators of one run, repeated on the same memory without the model."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise.infer.cuda_graph import cache, capture
from shardwise.kernels.gpu import gpu_product
from shardwise.nn import frozen
from shardwise.nn.quantized_weight import PackedMatrix


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    """Every recording that a test has caused."""
    made = []

    def record(step, _):
        with Tape() as tape:
            output = step()
        made.append(tape)
        return lambda: tape.replay() or output

    monkeypatch.setattr(capture, "record", record)
    monkeypatch.setattr(cache, "SMALLEST_BUCKET", 8)
    # A tape does not see the CPU's native kernels.
    monkeypatch.setattr(frozen, "_suits_kernel", lambda *_: False)
    monkeypatch.setattr(PackedMatrix, "multiply", lambda self, x, bias: gpu_product(x, self.packed, bias))
    return made
