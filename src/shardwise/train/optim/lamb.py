"""Lamb, with DeepSpeed's rule and defaults. The two norms of each weight are summed over the ranks in one exchange."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.train.offload.swap import editing, fetched
from shardwise.train.zero.params import ShardedParam

MOMENTS = ("exp_avg", "exp_avg_sq")


class Lamb(torch.optim.Optimizer):
    """Adam's direction, scaled for each tensor by its norm over the direction's, within `min_coeff` and `max_coeff`."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if amsgrad or max_grad_norm:
            raise ValueError("Lamb has no amsgrad, and gradient_clipping takes the place of max_grad_norm")
        if not (min(lr, eps, weight_decay) >= 0 and 0 <= min_coeff <= max_coeff and all(0 <= b < 1 for b in betas)):
            raise ValueError("lr, eps and weight_decay must not be negative, betas in [0, 1), and min_coeff the lesser")
        options = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        options |= {"eps_inside_sqrt": eps_inside_sqrt, "weight_decay": weight_decay}
        super().__init__(params, options | {"max_coeff": max_coeff, "min_coeff": min_coeff})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """On whole tensors. An engine calls `lamb_step` instead."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                if not (state := self.state[param]):
                    state.update({key: torch.zeros_like(param) for key in MOMENTS}, step=torch.zeros(()))
                _advance(group, state, param.grad)
                direction = _direction(group, state, param)
                param.sub_(direction, alpha=_rate(group, state, float(param.norm()), float(direction.norm())))
        return loss


def lamb_step(
    optimizer: Lamb, members: Sequence[tuple[dict[str, Any], ShardedParam]], mesh: Mesh, grad_scale: float
) -> None:
    """Collective. Each direction is computed twice, so that no more than one is held."""
    members = sorted(members, key=lambda member: member[1].name)
    squares = torch.zeros(len(members), 2, dtype=torch.float64, device=mesh.device)
    for sums, (group, sharded) in zip(squares, members, strict=True):
        _advance(group, state := optimizer.state[sharded.param], fetched(sharded.grad) * grad_scale)
        weight = fetched(sharded.precise)
        direction = _direction(group, state, weight)
        for piece in (piece for piece in sharded.layout.pieces(mesh.rank) if piece.primary):
            norms = [torch.linalg.vector_norm(each[piece.local.slices]) for each in (weight, direction)]
            sums += torch.stack(norms).to(sums).square()
    for norms, (group, sharded) in zip(mesh.all_reduce(squares).sqrt().tolist(), members, strict=True):
        state = optimizer.state[sharded.param]
        with editing(sharded.precise) as master:
            master.sub_(_direction(group, state, master), alpha=_rate(group, state, *norms))
            if sharded.needs_separate_master and sharded.rounding is None:
                sharded.working.copy_(master)


def _advance(group: dict[str, Any], state: dict[str, Any], grad: Tensor) -> None:
    first, second = group["betas"]
    state["step"] = state["step"] + 1
    with editing(state["exp_avg"]) as mean, editing(state["exp_avg_sq"]) as variance:
        mean.lerp_(grad, 1 - first)
        variance.mul_(second).addcmul_(grad, grad, value=1 - second)


def _direction(group: dict[str, Any], state: dict[str, Any], weight: Tensor) -> Tensor:
    mean, variance = (fetched(state[key]) for key in MOMENTS)
    root = (variance + group["eps"]).sqrt_() if group["eps_inside_sqrt"] else variance.sqrt().add_(group["eps"])
    return (mean / root).add_(weight, alpha=group["weight_decay"])


def _rate(group: dict[str, Any], state: dict[str, Any], weight_norm: float, direction_norm: float) -> float:
    (first, second), step, rate = group["betas"], int(state["step"]), float(group["lr"])
    if group["bias_correction"]:
        rate *= math.sqrt(1 - second**step) / (1 - first**step)
    if not (weight_norm and direction_norm):
        return rate
    return rate * min(group["max_coeff"], max(group["min_coeff"], weight_norm / direction_norm))
