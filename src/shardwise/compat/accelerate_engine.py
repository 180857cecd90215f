"""Corrects what accelerate does to the optimizer and the engine that it prepares."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any


def adjust(module: ModuleType) -> None:
    """Takes `accelerate.accelerator`, freshly imported."""
    to_cpu_adam, prepare = module.map_pytorch_optim_to_deepspeed, module.Accelerator._prepare_deepspeed

    @functools.wraps(prepare)
    def prepare_to_overwrite(self: Any, *objects: Any) -> Any:
        """A new run in an old `output_dir` replaces its checkpoints on purpose, and cannot pass the keyword."""
        from shardwise.train import Engine

        prepared = prepare(self, *objects)
        for engine in (each for each in prepared if isinstance(each, Engine)):
            vars(engine)["save_checkpoint"] = functools.partial(engine.save_checkpoint, overwrite=True)
        return prepared

    @functools.wraps(to_cpu_adam)
    def same_optimizer(optimizer: Any) -> Any:
        """For offload accelerate makes Adam of nearly any optimizer, where shardwise offloads each as it is."""
        return to_cpu_adam(optimizer) if _is_plain_adam(optimizer) else optimizer

    module.Accelerator._prepare_deepspeed = prepare_to_overwrite
    module.map_pytorch_optim_to_deepspeed = same_optimizer  # type: ignore[attr-defined]


def _is_plain_adam(optimizer: Any) -> bool:
    from torch.optim import Adam, AdamW

    return type(optimizer) in (Adam, AdamW) and not any(
        group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"] != isinstance(optimizer, AdamW)
        for group in optimizer.param_groups
    )
