"""Counts what a piece of code would ask of a device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_FREE = {aten.empty, aten.empty_like, aten.new_empty, aten.set_, aten.lift_fresh, aten.promote_types}


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.largest = Counter(), Counter()  # by operator; the bytes of a result, by dtype

    @property
    def reads(self):
        return self.operations[aten._local_scalar_dense]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.overloadpacket not in _FREE:
            self.operations[func.overloadpacket] += 1
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor):
                    self.largest[each.dtype] = max(self.largest[each.dtype], each.nbytes)
        return result
