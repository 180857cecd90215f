"""Corrects how accelerate sees CPU ranks, and what it does to the optimizer and the engine that it prepares."""

import functools
import os
from types import ModuleType
from typing import Any

from shardwise.errors import ConfigError


def adjust_state(module: ModuleType) -> None:
    """Takes `accelerate.state`, freshly imported.

    Left alone, it takes each CPU rank for a job of its own, or quietly leaves DeepSpeed out.
    """
    kinds = module.DistributedType
    choose, construct = module.PartialState._prepare_backend, module.AcceleratorState.__init__

    @functools.wraps(choose)
    def choose_backend(self: Any, *args: Any, **kwargs: Any) -> Any:
        backend, kind = choose(self, *args, **kwargs)
        return ("gloo", kinds.MULTI_CPU) if kind == kinds.NO and "LOCAL_RANK" in os.environ else (backend, kind)

    @functools.wraps(construct)
    def construct_checked(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if kwargs.get("deepspeed_plugin") is not None and self.distributed_type != kinds.DEEPSPEED:
            raise ConfigError(
                "accelerate would ignore the DeepSpeed config, and shard nothing. It does so with ACCELERATE_USE_CPU "
                "or Accelerator(cpu=True), and after an earlier Accelerator that had no such config. Remove that; to "
                "train on the CPU, set CUDA_VISIBLE_DEVICES to an empty string."
            )

    module.PartialState._prepare_backend = choose_backend
    module.AcceleratorState.__init__ = construct_checked


def adjust_accelerator(module: ModuleType) -> None:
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
