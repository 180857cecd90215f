"""Makes accelerate see CPU ranks. Left alone, it takes each for a job of its own, or quietly leaves DeepSpeed out."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from shardwise.errors import ConfigError


def adjust(module: ModuleType) -> None:
    """Takes `accelerate.state`, freshly imported."""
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
