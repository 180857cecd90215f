"""Reads single parts of an injected model: how a layer keeps its weights, where the heads lie, and their positions."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.infer.decoding import FIXED_ROTARY, Declined
from shardwise.kernels.decoder.specs import HeadOffsets, LinearSpec, RotarySpec, UpdateSpec
from shardwise.kernels.matrices import is_native
from shardwise.nn.frozen import Frozen, only_multiplies
from shardwise.nn.low_rank import LowRank
from shardwise.nn.quantized_weight import QuantizedWeight, Span
from shardwise.policy.splitting.cuts import CODEGEN_BLOCKS
from shardwise.policy.tree import base_layer, conv1d_class
from shardwise.torch_internals import buffers_of, forward_hooks, parameters_of


def read_linear(name: str, module: nn.Module) -> LinearSpec:
    layer = base_layer(module)
    if not (isinstance(layer, Frozen) or only_multiplies(layer)):
        raise Declined(f"{name} is a {type(layer).__name__}, and no plain linear layer")
    return _read(name, module, getattr(layer, "transposed", conv1d_class(layer) is not None))


def read_embedding(name: str, module: nn.Module) -> LinearSpec:
    layer = base_layer(module)
    if not isinstance(layer, nn.Embedding) or layer.max_norm is not None:
        raise Declined(f"{name} is a {type(layer).__name__}, and no plain embedding")
    return _read(name, module, False)


def _read(name: str, module: nn.Module, transposed: bool) -> LinearSpec:
    held = parameters_of(base_layer(module))
    weight, own = read_weight(name, held.get("weight"), transposed)
    return LinearSpec(weight, held.get("bias"), _update(name, module), own)


def read_weight(name: str, weight: Any, transposed: bool) -> tuple[Any, Sequence[Span] | None]:
    """[rows, inputs], with stacked experts one under the other; and the columns that are inputs, unless all are."""
    own = None
    if isinstance(weight, QuantizedWeight) and weight.transposed == transposed:
        weight, own = weight.matrix.packed, weight.matrix.own
    elif type(weight) is nn.Parameter and weight.dim() > 1:
        weight = _stored_by_output(weight) if transposed else weight.detach()
        weight = weight.flatten(0, -2) if weight.dim() == 2 or weight.is_contiguous() else None  # never a copy
    if weight is None or not is_native(weight):
        raise Declined(f"the weight of {name} is no packed, fp32, bf16 or fp16 matrix in the CPU's memory")
    return weight, own


def _stored_by_output(weight: Tensor) -> Tensor:
    """Rearranges a weight [inputs, outputs] once and for all. Its layer goes on seeing it as it was."""
    if weight.is_cpu and weight.stride(-2) != 1:
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.mT.contiguous().mT
    return weight.detach().mT


def _update(name: str, module: nn.Module) -> UpdateSpec | None:
    updates = [UpdateSpec(down.detach(), up.detach(), scale) for down, up, scale in _low_ranks(name, module)]
    if len(updates) < 2:
        return next(iter(updates), None)
    down = torch.cat([update.down.float() * update.scale for update in updates])
    return UpdateSpec(down, torch.cat([update.up.float() for update in updates], 1), 1.0)


def _low_ranks(name: str, module: Any) -> Iterator[tuple[Tensor, Tensor, float]]:
    layer = base_layer(module)
    hooked = (getattr(hook, "__self__", None) for hook in forward_hooks(layer))
    for update in (*getattr(layer, "updates", ()), *hooked):
        if isinstance(update, LowRank):
            yield update.down, update.up, update.scale
    if layer is module:
        return
    if type(module).__module__ not in ("peft.tuners.lora.layer", "shardwise.nn.parallel_layers") or module.lora_variant:
        raise Declined(f"the adapter on {name} is no plain LoRA")
    if module.disable_adapters and module.merged:
        raise Declined(f"the adapter on {name} is merged but disabled")
    for active in () if module.disable_adapters or module.merged else module.active_adapters:
        if active in module.lora_embedding_A:
            yield module.lora_embedding_A[active], module.lora_embedding_B[active], module.scaling[active]
        elif active in module.lora_A:
            if module.lora_B[active].bias is not None:
                raise Declined(f"the adapter on {name} has a bias")
            yield module.lora_A[active].weight, module.lora_B[active].weight, module.scaling[active]


def local_heads(attention: Any, outputs: int, width: int, first_head: int) -> HeadOffsets:
    """`outputs` is what the QKV layers give on this rank, and `width` what its output layer takes."""
    size = attention.head_size
    queries, keys = width // size, (outputs - width) // (2 * size)
    if (queries + 2 * keys) * size != outputs or width % size or (queries and (keys < 1 or queries % keys)):
        raise Declined("its attention's layers do not have the sizes that its policy gives")
    if not queries:
        return HeadOffsets(size, (), (), ())
    if attention.layout == "interleaved":
        order = ("q" * (queries // keys) + "kv") * keys
    elif attention.layout == "codegen":
        order = "".join(kind * (queries // CODEGEN_BLOCKS) for kind in "qvk") * CODEGEN_BLOCKS
    else:
        order = "q" * queries + "k" * keys + "v" * keys
    q, k, v = (tuple(index * size for index, found in enumerate(order) if found == kind) for kind in "qkv")
    slopes = _alibi_slopes(attention.heads)[first_head : first_head + queries] if attention.positions == "alibi" else ()
    return HeadOffsets(size, q, k, v, slopes)


def _alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Further heads fall between its terms."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(1, whole + 1), *(index + 0.5 for index in range(heads - whole))]
    return tuple(2 ** (-8 * step / whole) for step in steps)


def read_rotary(declared: Any, backbone: nn.Module) -> RotarySpec:
    """The frequencies are those of the model's own buffer, where it has one."""
    tables: list[Any] = [module for module in backbone.modules() if buffers_of(module).get("inv_freq") is not None]
    for variant in (declared.variant, *(getattr(table, "rope_type", "default") for table in tables)):
        if variant not in FIXED_ROTARY:
            raise Declined(f"its rotary positions are of the kind {variant!r}")
    if not tables:
        if declared.variant != "default":
            raise Declined(f"it has no buffer with the frequencies of its {declared.variant!r} rotary positions")
        steps = torch.arange(0, declared.size, 2, dtype=torch.float32, device="cpu")
        return RotarySpec(1.0 / declared.base ** (steps / declared.size), 1.0, declared.pairs == "neighbours")
    first, *others = tables
    if not all(torch.equal(first.inv_freq, other.inv_freq) for other in others):
        raise Declined("its layers have different rotary frequencies")
    if first.inv_freq.shape != (declared.size / 2,):
        raise Declined("its rotary frequencies are not as many as its policy says")
    return RotarySpec(first.inv_freq, float(getattr(first, "attention_scaling", 1.0)), declared.pairs == "neighbours")
