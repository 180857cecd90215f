"""The linear layers of inference. Each is mixed into the class of a model's own layer, split or whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.nn import _linear
from shardwise.nn.low_rank import LowRank
from shardwise.nn.product import Multiplier
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.torch_internals import parameters_of, version_of

INJECTED = "_injected_by_shardwise"  # an attribute of the model, which may have none of these layers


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


def conv1d_class(layer: nn.Module) -> Any:
    """Transformers' `Conv1D`, which stores [inputs, outputs], if the layer is one."""
    return next((kind for kind in type(layer).__mro__ if kind.__name__ == "Conv1D"), None)


def only_multiplies(layer: nn.Module) -> bool:
    """Whether a whole layer's own forward is the plain product with its own parameters."""
    plain = [kind.forward for kind in (nn.Linear, _linear.Linear, conv1d_class(layer)) if kind is not None]
    held = parameters_of(layer)
    stored = held.get("weight") is not None and held.get("bias") is getattr(layer, "bias", None)
    return type(layer).forward in plain and "forward" not in vars(layer) and stored
