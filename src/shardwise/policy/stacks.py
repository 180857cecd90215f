"""Finds the experts that transformers keeps stacked, one tensor for each kind of matrix, and their routers."""

from typing import Any

from torch import Tensor, nn

from shardwise.torch_internals import parameters_of

MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_UNROUTED = "Llama4TextExperts"  # gets every token for every expert, as zeros unless it was chosen


def is_stacked(module: nn.Module) -> bool:
    return "down_proj" in parameters_of(module) and ("has_gate" in vars(module) or type(module).__name__ == _UNROUTED)


def stacks_of(module: nn.Module) -> dict[str, bool]:
    """The attribute of each stack, and whether that is [experts, inputs, outputs]. Empty for any other module."""
    if not is_stacked(module):
        return {}
    held = parameters_of(module)
    return {name: getattr(module, "is_transposed", True) for name in MATRICES if held.get(name) is not None}


def is_routed(module: nn.Module) -> bool:
    """Whether it is told each token's experts."""
    return "has_gate" in vars(module)


def between_products(module: Any, hidden: Tensor) -> Tensor:
    """From the outputs of an expert's first matrix to the inputs of its last."""
    if not is_routed(module):
        gate, up = hidden.chunk(2, -1)
        return up * module.act_fn(gate)
    return module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)


def routers_of(model: nn.Module) -> set[nn.Module]:
    """All modules that choose or weigh experts. A small error in one sends a token to another expert altogether."""
    found: set[nn.Module] = set()
    for parent in model.modules():
        children = dict(parent.named_children())
        has_experts = "experts" in children or any(map(is_stacked, children.values()))
        for name, child in children.items():
            if type(child).__name__.endswith("Router") or (has_experts and name.endswith(("gate", "router"))):
                found.update(child.modules())
    return found
