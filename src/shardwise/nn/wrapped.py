"""Finds the linear layers inside a PEFT wrapper, without importing PEFT."""

from __future__ import annotations

from typing import Any

from torch import nn

from shardwise.errors import ModelError
from shardwise.torch_internals import children_of


def base_layer(module: nn.Module) -> nn.Module:
    return children_of(module).get("base_layer") or module


def adapter_halves(name: str, module: Any, by_output: bool) -> list[nn.Module]:
    """Of each LoRA adapter on a layer, the matrix that makes its outputs, or the one that takes its inputs."""
    if base_layer(module) is module:
        return []
    kind = type(module)
    plain = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    variants = [type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()]
    if not plain or variants or base_layer(base_layer(module)) is not base_layer(module):
        found = variants[0] if variants else f"{kind.__module__}.{kind.__name__}"
        raise ModelError(
            f"{name} has an adapter that cannot be split ({found}). Tensor parallelism takes plain LoRA: use that, "
            "or ZeRO alone."
        )
    return list((module.lora_B if by_output else module.lora_A).values())
