"""The linear layers of inference. Each is mixed into the class of a model's own layer, split or whole."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.kernels import Product, native
from shardwise.kernels.matrices import FLOATS, is_native
from shardwise.nn import _linear
from shardwise.nn.low_rank import LowRank
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.policy.tree import conv1d_class
from shardwise.torch_internals import is_tracing, parameters_of, version_of

# Beyond this many rows of input, torch's libraries catch up: they repack the weight, and can use wider vectors.
_FEW_ROWS = {"AVX2": 256, "AVX512": 16}
INJECTED = "_injected_by_shardwise"  # an attribute of the model, which may have none of these layers


class Multiplier:
    """`functional.linear` for one layer. It remembers the weight, which the kernel checks only once."""

    def __init__(self) -> None:
        self._bound: tuple[Tensor | None, Tensor | None, Product | None] = (None, None, None)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or not _suits_kernel(input, weight):
            return functional.linear(input, weight, bias)
        known_weight, known_bias, product = self._bound
        if known_weight is not weight or known_bias is not bias:
            product = Product(weight, bias) if is_native(weight) else None
            self._bound = weight, bias, product
        if product is None or (bias is not None and bias.requires_grad):
            return functional.linear(input, weight, bias)
        return product(input)


def _suits_kernel(input: Tensor, weight: Tensor) -> bool:
    dtype = input.dtype
    if type(input) is not Tensor or not input.is_cpu or input.is_nested or dtype is not weight.dtype:
        return False
    if input.requires_grad or weight.requires_grad or torch.is_autocast_enabled("cpu") or is_tracing():
        return False
    return input.dim() > 0 and 0 < input.numel() <= _most_rows(dtype) * input.shape[-1]


@functools.cache
def _most_rows(dtype: torch.dtype) -> float:
    few = _FEW_ROWS.get(torch.backends.cpu.get_cpu_capability(), 0)
    if not few or dtype not in FLOATS or native.library() is None:
        return 0
    if dtype is torch.float32:
        return few
    # Where the processor has no arithmetic in this dtype, torch falls back on loops that are six times slower.
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    in_hardware = torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()
    return few if in_hardware else math.inf


class Fused:
    """Layers with one input, whose weights are stretches of one matrix. The first that is called computes for all."""

    def __init__(self, layers: Sequence[Any], weight: Tensor, bias: Tensor | None, widths: Sequence[int]) -> None:
        self.weight, self.bias, self.widths = weight, bias, list(widths)  # the weight is [outputs, inputs]
        self._layers, self._multiply = list(layers), Multiplier()
        self._parameters = [parameters_of(layer) for layer in layers]
        self._addresses = self._current_addresses()
        self._waiting: tuple[Tensor | None, int, dict[nn.Module, Tensor]] = (None, 0, {})

    def output(self, layer: nn.Module, input: Tensor) -> Tensor | None:
        """None once a layer has other weights, as after `model.half()`, or trains. Each then multiplies alone."""
        known, version, outputs = self._waiting
        if known is not input or version != version_of(input) or (output := outputs.pop(layer, None)) is None:
            if self._addresses != self._current_addresses():
                for each in self._layers:
                    each.fused = None
                return None
            stretches = self._multiply(input, self.weight, self.bias).split_with_sizes(self.widths, -1)
            outputs = dict(zip(self._layers, stretches, strict=True))
            output = outputs.pop(layer)
            self._waiting = input, version_of(input), outputs
        if not outputs:
            self._waiting = None, 0, outputs
        return output.contiguous()  # the model's own code may view it in any way

    def _current_addresses(self) -> list[int]:
        params = [param for held in self._parameters for param in held.values() if param is not None]
        return [0 if param.requires_grad else param.data_ptr() for param in params]


class Frozen(nn.Module):
    """Goes over a tensor-parallel layer, and computes its `product`: all that lies between the collectives."""

    multiply: Multiplier
    transposed = False
    fused: Fused | None = None
    updates: tuple[LowRank, ...] = ()

    def product(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output, fused = None, self.fused
        if fused is not None and not input.requires_grad and not torch.compiler.is_compiling():
            output = fused.output(self, input)
        if type(weight) is QuantizedWeight and not input.requires_grad:
            output = weight.matrix.multiply(input, bias)
        elif output is None:
            output = self.multiply(input, weight.T if self.transposed else weight, bias)
        for update in self.updates:
            output = update.added(self, input, output)
        return output


class FrozenWhole(Frozen):
    """The same for a layer that is not split."""

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self._parameters["weight"], self._parameters.get("bias"))  # type: ignore[arg-type]


def is_injected(model: nn.Module) -> bool:
    return any(INJECTED in vars(module) or isinstance(module, Frozen) for module in model.modules())


def only_multiplies(layer: nn.Module) -> bool:
    """Whether a whole layer's own forward is the plain product with its own parameters."""
    plain = [kind.forward for kind in (nn.Linear, _linear.Linear, conv1d_class(layer)) if kind is not None]
    held = parameters_of(layer)
    stored = held.get("weight") is not None and held.get("bias") is getattr(layer, "bias", None)
    return type(layer).forward in plain and "forward" not in vars(layer) and stored


def is_in_training_engine(model: nn.Module) -> bool:
    training = sys.modules.get("shardwise.train.zero.state")  # without it there is no training engine
    owners = [] if training is None else [training.owner_of(param) for param in model.parameters()]
    return any(owner is not None and (not owner.released or bool(owner.weights)) for owner in owners)
