"""DeepSpeed's `Eigenvalue`: block sensitivities from the gradients that `backward(create_graph=True)` left."""

import logging
import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import ConfigError, UsageError
from shardwise.quant.curvature.graph import ONCE_DIFFERENTIABLE, lacks_derivative, walk
from shardwise.quant.curvature.hessian import Operator
from shardwise.quant.curvature.lanczos import top_eigenvalue
from shardwise.quant.curvature.measure import WeightOwner, check_amount, check_count, default_blocks, module_named
from shardwise.quant.curvature.modes import without_hooks
from shardwise.quant.curvature.weights import Holder, refuse_sharded
from shardwise.torch_internals import accumulation_hooks

logger = logging.getLogger("shardwise")
_USE_CURVATURE = "Use shardwise.curvature(engine, loss_fn), which works at every stage and tensor-parallel size."


def relative(values: Iterable[float], stability: float = 0.0) -> list[float]:
    """Magnitudes over the largest. A block that gave no usable value counts as the sharpest, so it keeps its bits."""
    sizes = [abs(value) if stability < abs(value) < math.inf else 0.0 for value in values]
    return [size / max(sizes) if size else 1.0 for size in sizes]


class Eigenvalue:
    """For a plain model with eager or math attention. `shardwise.curvature` has none of these limits.

    `layer_name` is the dotted path to the list of blocks, of which the first `layer_num` are measured. By default the
    blocks are found, and all are measured. An eigenvalue no larger than `stability` counts as zero.
    `gas_boundary_resolution` is kept for the caller, whose loop decides when to measure.
    """

    def __init__(
        self,
        verbose: bool = False,
        max_iter: int = 100,
        tol: float = 1e-2,
        stability: float = 0,
        gas_boundary_resolution: int = 1,
        layer_name: str = "",
        layer_num: int = 0,
    ) -> None:
        check_count("max_iter", max_iter)
        check_amount("tol", tol)
        check_amount("stability", stability)
        check_count("gas_boundary_resolution", gas_boundary_resolution)
        check_count("layer_num", layer_num, least=0)
        if not isinstance(layer_name, str):
            raise ConfigError(f"layer_name is {layer_name!r}. Give a dotted path, such as 'bert.encoder.layer'.")
        self.verbose, self.max_iter, self.tol, self.stability = verbose, max_iter, tol, stability
        self.gas_boundary_resolution, self.layer_name, self.layer_num = gas_boundary_resolution, layer_name, layer_num

    def compute_eigenvalue(
        self, module: nn.Module, device: torch.device | str | None = None, scale: float = 1.0
    ) -> dict[int, tuple[float, int]]:
        """`{id(param): (value, block index)}`, with values up to 1. `scale` is what the loss was multiplied by.

        The products run where the weights are, so `device` changes no result.
        """
        _refuse_engines(module)
        check_amount("scale", scale)
        if not scale:
            raise ConfigError("scale is 0. Give the factor that the loss was multiplied by, or leave it out.")
        blocks, holder = self._blocks(module), Holder(module)
        members = [[each for each in holder.weights_of(block) if _graph_of(each.param) is not None] for block in blocks]
        params = [weight.param for weights in members for weight in weights]
        if not params:
            warnings.warn(
                "No gradient of these blocks has a graph, so no eigenvalue was computed. Call "
                "loss.backward(create_graph=True) first, or use shardwise.curvature.",
                stacklevel=2,
            )
            return {}
        if any(node.name() == ONCE_DIFFERENTIABLE for node in walk(map(_graph_of, params), set())):
            raise _fused("a custom function is once_differentiable")
        values = []
        with without_hooks(params):
            for index, weights in enumerate(members):
                top = top_eigenvalue(Operator(holder, weights, 0, _product), self.tol, self.max_iter)
                values.append(top.value / scale)
                if not top.converged and math.isfinite(top.value):
                    logger.warning("The eigenvalue of block %d has not converged. Raise max_iter or tol.", index)
                if self.verbose:
                    print(f"Block {index}: eigenvalue {values[-1]:.6g} after {top.products} products")
        return {
            id(param): (value, index)
            for index, value in enumerate(relative(values, self.stability))
            for param in blocks[index].parameters()
        }

    def _blocks(self, module: nn.Module) -> list[nn.Module]:
        if not self.layer_name:
            blocks = list(default_blocks(module).values())
        elif isinstance(parent := module_named(module, self.layer_name), nn.ModuleList | nn.Sequential):
            blocks = list(parent)
        else:
            raise ConfigError(
                f"layer_name {self.layer_name!r} is a {type(parent).__name__}. Name the ModuleList of the blocks."
            )
        if self.layer_num > len(blocks):
            raise ConfigError(f"layer_num is {self.layer_num}, but there are {len(blocks)} blocks. Give 0 for all.")
        return blocks[: self.layer_num or None]


def _graph_of(param: Tensor) -> Any:
    return None if param.grad is None else param.grad.grad_fn


def _product(operator: Operator, vector: Tensor) -> Tensor:
    result, parts = torch.zeros_like(vector), operator.parts(vector)
    params = [weight.param for weight in parts]
    gradients: list[Any] = [param.grad for param in params]
    directions = [part.to(weight.param.device, weight.param.dtype) for weight, part in parts.items()]
    try:
        terms = torch.autograd.grad(gradients, params, directions, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if lacks_derivative(error):
            raise _fused(str(error)) from error
        raise
    for part, term in zip(operator.parts(result).values(), terms, strict=True):
        if term is not None:
            part.copy_(term.to_dense())
    return result


def _fused(cause: str) -> UsageError:
    return UsageError(
        f"These gradients have no derivative: {cause}. Eigenvalue needs eager or math attention in the forward pass. "
        "Use shardwise.curvature(model, loss_fn), which selects it itself."
    )


def _refuse_engines(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise ConfigError(f"compute_eigenvalue needs a torch.nn.Module, not {type(module).__name__}.")
    refuse_sharded(module, _USE_CURVATURE)
    hooks = (hook for param in module.parameters() for hook in accumulation_hooks(param).values())
    homes = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    if isinstance(module, WeightOwner) or any(home.startswith("shardwise.") for home in homes):
        raise UsageError(f"An engine moves each gradient into its shards, so Eigenvalue finds none. {_USE_CURVATURE}")
