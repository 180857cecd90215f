"""LoRA under MoQ. A quantized layer computes with `round(base + adapter)`, so the merged model is on the grid.

After each update the adapter is folded into the working weight. Its own path then adds nothing to the output, and
only carries the straight-through gradient to its two factors: the base needs no gradient and no optimizer state.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError, UsageError
from shardwise.loading.merging import adapter_layers
from shardwise.policy.tree import Tree
from shardwise.train.offload.swap import fetched
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.state import Zero
from shardwise.train.zero.whole import assemble


class FoldedAdapter:
    def __init__(self, name: str, layer: Any, params: Mapping[int, ShardedParam]) -> None:
        self._name, self._layer, (self._active,) = name, layer, _active_in(layer)
        self._halves = layer.lora_A[self._active], layer.lora_B[self._active]
        self.base = params[id(layer.get_base_layer().weight)]
        self.down, self.up = (params[id(half.weight)] for half in self._halves)

    def attach(self, zero: Zero) -> None:
        self._zero, (down, up) = zero, self._halves
        zero.followers |= {self.down: self.base, self.up: self.base}
        self._hooks = [
            self._layer.register_forward_pre_hook(functools.partial(_check_in_use, self._name, self._active)),
            down.register_forward_pre_hook(_without_input_gradient),
            up.register_forward_hook(_gradient_only),
        ]
        if zero.stage3 is None:  # at stage 3 a model stays with its engine
            zero.attachments.append(self)

    def remove(self) -> None:
        """The base keeps the adapter, which therefore starts again from zero."""
        for hook in self._hooks:
            hook.remove()
        with torch.no_grad():
            self.up.leaf.data.zero_()

    def gather(self) -> None:
        """Collective. Takes the adapter as it is now. Under tensor parallelism its factors are cut as the base is."""
        down, up = (assemble(self._zero, each, fetched(each.precise)) for each in (self.down, self.up))
        self._factors = up, down, self._layer.scaling[self._active]

    def update(self) -> Tensor:
        """For the base's kept part. In float64, so that the order of the sums does not show in the rounded weights."""
        up, down, scaling = self._factors
        left, right = (down.T, up.T) if self._layer.fan_in_fan_out else (up, down)
        return self.base.kept_of(((left.double() * scaling) @ right.double()).float())


def folded_adapters(
    model: nn.Module, params: Mapping[int, ShardedParam], rounded: Collection[ShardedParam]
) -> list[FoldedAdapter]:
    """Those on the `rounded` weights. The others stay as they are."""
    from peft.tuners.lora.layer import Linear

    tree, found = Tree(model), []
    configs = (each for module in model.modules() for each in (vars(module).get("peft_config") or {}).values())
    if other := next((config.peft_type.value for config in configs if config.peft_type != "LORA"), None):
        raise ConfigError(f"MoQ can fold only LoRA into its rounded weights, and this is {other}. Switch one off.")
    for layer in adapter_layers(model):
        weights = [each for each in layer.get_base_layer().parameters() if params[id(each)] in rounded]
        if not weights or not (active := _active_in(layer)):
            continue
        is_plain = isinstance(layer, Linear) and not layer.lora_variant and not any(layer.lora_bias.values())
        if not is_plain or len(active) > 1 or layer.merged or len(tree.holders(weights[0])) > 1:
            raise ConfigError(
                f"MoQ cannot fold the adapter of {tree.label(layer)} into its rounded weight. That takes one plain, "
                "unmerged LoRA on a linear layer that is tied to no other. Leave that layer out of one of the two."
            )
        found.append(FoldedAdapter(tree.name(layer), layer, params))
    return found


def _active_in(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.r]


def _check_in_use(name: str, active: str, layer: Any, _: Any) -> None:
    if layer.disable_adapters or layer.merged or _active_in(layer) != [active]:
        raise UsageError(
            f"Under MoQ the adapter {active!r} is part of the rounded weight of {name}, so it cannot be disabled, "
            "merged or exchanged. Load a second model for that."
        )


def _without_input_gradient(_: nn.Module, args: tuple[Tensor]) -> Tensor:
    """The working weight gives all of that."""
    return args[0].detach()


def _gradient_only(_: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output - output.detach()
