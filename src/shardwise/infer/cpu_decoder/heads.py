"""Where this rank's heads lie among the outputs of its QKV layers, and how they learn of positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from shardwise.infer.cpu_decoder.layers import Declined
from shardwise.kernels.decoder import Heads, Rotary
from shardwise.torch_internals import buffers_of

_CODEGEN_BLOCKS = 4
_STATIC_VARIANTS = ("default", "linear", "llama3", "yarn")


def local_heads(attention: Any, outputs: int, width: int, first_head: int) -> Heads:
    """`outputs` is what the QKV layers give on this rank, and `width` what its output layer takes."""
    size = attention.head_size
    queries, keys = width // size, (outputs - width) // (2 * size)
    if (queries + 2 * keys) * size != outputs or width % size or (queries and (keys < 1 or queries % keys)):
        raise Declined("its attention's layers do not have the sizes that its policy gives")
    if not queries:
        return Heads(size, (), (), ())
    if attention.layout == "interleaved":
        order = ("q" * (queries // keys) + "kv") * keys
    elif attention.layout == "codegen":
        order = "".join(kind * (queries // _CODEGEN_BLOCKS) for kind in "qvk") * _CODEGEN_BLOCKS
    else:
        order = "q" * queries + "k" * keys + "v" * keys
    q, k, v = (tuple(index * size for index, found in enumerate(order) if found == kind) for kind in "qkv")
    slopes = _alibi_slopes(attention.heads)[first_head : first_head + queries] if attention.positions == "alibi" else ()
    return Heads(size, q, k, v, slopes)


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Further heads fall between its terms."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)


def read_rotary(declared: Any, backbone: nn.Module) -> Rotary:
    """The frequencies are those of the model's own buffer, where it has one."""
    tables: list[Any] = [module for module in backbone.modules() if buffers_of(module).get("inv_freq") is not None]
    for variant in (declared.variant, *(getattr(table, "rope_type", "default") for table in tables)):
        if variant not in _STATIC_VARIANTS:
            raise Declined(f"its rotary positions are of the kind {variant!r}")
    if not tables:
        if declared.variant != "default":
            raise Declined(f"it has no buffer with the frequencies of its {declared.variant!r} rotary positions")
        steps = torch.arange(0, declared.size, 2, dtype=torch.float32, device="cpu")
        return Rotary(1.0 / declared.base ** (steps / declared.size), 1.0, declared.pairs == "neighbours")
    first, *others = tables
    if not all(torch.equal(first.inv_freq, other.inv_freq) for other in others):
        raise Declined("its layers have different rotary frequencies")
    if first.inv_freq.shape != (declared.size / 2,):
        raise Declined("its rotary frequencies are not as many as its policy says")
    return Rotary(first.inv_freq, float(getattr(first, "attention_scaling", 1.0)), declared.pairs == "neighbours")
