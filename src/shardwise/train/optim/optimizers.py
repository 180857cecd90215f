"""Optimizers by their names in a config, with DeepSpeed's defaults."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardwise.config import Component, did_you_mean
from shardwise.errors import ConfigError
from shardwise.train.optim.arguments import construct
from shardwise.train.optim.lamb import Lamb
from shardwise.train.optim.muon import Muon

Parameters = Iterable[torch.Tensor] | Iterable[dict[str, Any]]

_REFUSED = {
    **dict.fromkeys(("muadam", "muadamw", "musgd"), "it takes its learning rates from the mup package"),
    **dict.fromkeys(("onebitadam", "zerooneadam", "onebitlamb"), "gradients are not compressed"),
    "lbfgs": "it evaluates the loss again inside a step",
    "sparseadam": "gradients are dense",
}


class Lion(torch.optim.Optimizer):
    """Steps by the sign of a blend of momentum and gradient, with decoupled weight decay."""

    def __init__(
        self, params: Parameters, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), weight_decay: float = 0.0
    ) -> None:
        if not (lr >= 0 and weight_decay >= 0 and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError("lr and weight_decay must not be negative, and betas must be two numbers in [0, 1)")
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            direction_beta, momentum_beta = group["betas"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    state["exp_avg"] = torch.zeros_like(param)
                direction = state["exp_avg"].lerp(param.grad, 1 - direction_beta).sign_()
                param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                state["exp_avg"].lerp_(param.grad, 1 - momentum_beta)
        return loss


class FusedAdam(torch.optim.Adam):
    """Torch's Adam with the arguments of DeepSpeed's class. `set_grad_none` changes nothing."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        first, second = map(float, betas)
        if not bias_correction and type(self) in PLAIN_ADAMS:
            self.__class__ = UncorrectedAdam
        super().__init__(params, lr, (first, second), eps, weight_decay, amsgrad, decoupled_weight_decay=adam_w_mode)
        corrects = not isinstance(self, UncorrectedAdam)
        if any(group.get("bias_correction", bias_correction) != corrects for group in self.param_groups):
            raise ConfigError(
                "bias_correction can be off only for all groups, and in no subclass. Give it to the class."
            )
        if amsgrad and not corrects:
            raise ConfigError("Adam without bias_correction has no amsgrad. Leave one of the two out.")


class UncorrectedAdam(FusedAdam):
    """What `bias_correction=False` makes of it. An engine takes the fused step, with no correction."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            (first, second), lr, decay = group["betas"], float(group["lr"]), group["weight_decay"]
            for param in (param for param in group["params"] if param.grad is not None):
                if not (state := self.state[param]):
                    state.update(
                        step=torch.zeros(()), exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param)
                    )
                grad = param.grad if group["decoupled_weight_decay"] else param.grad.add(param, alpha=decay)
                state["step"] = state["step"] + 1
                state["exp_avg"].lerp_(grad, 1 - first)
                root = state["exp_avg_sq"].mul_(second).addcmul_(grad, grad, value=1 - second).sqrt().add_(group["eps"])
                param.mul_(1 - lr * decay * group["decoupled_weight_decay"]).addcdiv_(state["exp_avg"], root, value=-lr)
        return loss


class DeepSpeedCPUAdam(FusedAdam):
    """The same under its other name. The config, and not this class, decides where the state lives."""

    def __init__(
        self,
        model_params: Parameters,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if not fp32_optimizer_states:
            raise ConfigError("The optimizer's state is always kept in fp32. Leave fp32_optimizer_states out.")
        super().__init__(model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)


# These very classes, and no subclass.
PLAIN_ADAMS = (torch.optim.Adam, torch.optim.AdamW, FusedAdam, DeepSpeedCPUAdam, UncorrectedAdam)


def build_optimizer(
    settings: Component, params_or_groups: Parameters, model: torch.nn.Module | None = None
) -> torch.optim.Optimizer:
    """The optimizer that the config's `optimizer` block describes. The parameters may still be on meta."""
    name, options = settings.type.lower().removeprefix("fused"), dict(settings.params)
    if name in _REFUSED:
        raise ConfigError(
            f"The optimizer '{settings.type}' is not supported: {_REFUSED[name]}. Use AdamW, Lion or SGD instead."
        )
    classes = _optimizer_classes()
    if name not in classes:
        choices = [cls.__name__ for key, cls in classes.items() if key not in _REFUSED]
        raise ConfigError(f"Unknown 'optimizer.type' '{settings.type}'. {did_you_mean(settings.type, choices)}")
    params: list[Any] = list(params_or_groups)
    if not params:
        raise ConfigError("The optimizer got no parameters. Leave at least one with requires_grad=True.")
    if isinstance(betas := options.get("betas"), list | tuple):
        if len(betas) != 2:
            raise ConfigError(f"'optimizer.params.betas' is {betas}. It should be two numbers, such as [0.9, 0.999].")
        options["betas"] = tuple(float(b) if isinstance(b, int) else b for b in betas)  # Hjson reads 0.0 as 0
    cls = _adam_class(name, options) if name in ("adam", "adamw") else classes[name]
    return construct("optimizer", cls, (params, model) if cls is Muon else params, options)


def _optimizer_classes() -> dict[str, type[torch.optim.Optimizer]]:
    found = (cls for cls in vars(torch.optim).values() if isinstance(cls, type) and cls is not torch.optim.Optimizer)
    return {cls.__name__.lower(): cls for cls in (*found, Lamb, Lion, Muon) if issubclass(cls, torch.optim.Optimizer)}


def _adam_class(name: str, options: dict[str, Any]) -> type[torch.optim.Optimizer]:
    """Picks torch's class, and rewrites DeepSpeed's own switches in `options` as that class's arguments."""

    def switch(key: str, default: bool) -> bool:
        if not isinstance(value := options.pop(key, default), bool):
            raise ConfigError(f"'optimizer.params.{key}' is {value!r}. It should be true or false.")
        return value

    if not switch("fp32_optimizer_states", True):
        raise ConfigError(
            "'optimizer.params.fp32_optimizer_states' is false, which shardwise does not support. Remove it."
        )
    if not switch("torch_adam", False):
        options.setdefault("weight_decay", 0.0)
    is_decoupled = switch("adam_w_mode", True) or name == "adamw"
    if not switch("bias_correction", True):
        options |= {"bias_correction": False, "adam_w_mode": is_decoupled}
        return FusedAdam
    return torch.optim.AdamW if is_decoupled else torch.optim.Adam
