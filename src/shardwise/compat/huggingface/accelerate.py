"""Corrects how accelerate sees CPU ranks, and what it does to the optimizer and the engine that it prepares."""

import functools
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from shardwise.errors import ConfigError

_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def name_the_ranks() -> None:
    """Accelerate reads only torchrun's variables, and transformers needs a process group even for one rank."""
    from shardwise.config.launchers import adopt_launcher_variables  # every switched process imports this module

    adopt_launcher_variables()
    if "WORLD_SIZE" not in os.environ:
        os.environ.update(_ALONE)


def adjust_state(module: ModuleType) -> None:
    """Takes `accelerate.state`, freshly imported.

    Left alone, it takes each CPU rank for a job of its own, or quietly leaves DeepSpeed out.
    """
    kinds = module.DistributedType
    choose, construct = module.PartialState._prepare_backend, module.AcceleratorState.__init__

    @functools.wraps(choose)
    def choose_backend(self: Any, *args: Any, **kwargs: Any) -> Any:
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            name_the_ranks()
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

    usual_mesh, for_metrics = module.Accelerator._prepare_device_mesh, module.Accelerator.gather_for_metrics

    @functools.wraps(usual_mesh)
    def mesh_of_loaders(self: Any) -> Any:
        """The ranks of a sequence group get one batch, as accelerate knows those of a tensor group to."""
        config = _config_of(self)
        if sequence_size(config) == 1:
            return usual_mesh(self)
        if "mesh_of_loaders" not in vars(self):
            shape = self.num_processes // _partners(self), _partners(self)
            vars(self)["mesh_of_loaders"] = module.torch.distributed.init_device_mesh(
                self.device.type, shape, mesh_dim_names=("dp", "tp")
            )
        return vars(self)["mesh_of_loaders"]

    @functools.wraps(for_metrics)
    def each_sample_once(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (partners := _partners(self)) == 1:
            return for_metrics(self, *args, **kwargs)
        gather, groups = self.gather, self.num_processes // partners

        def of_first_partners(tensor: Any) -> Any:
            return tensor.unflatten(0, (groups, partners, -1))[:, 0].flatten(0, 1)

        vars(self)["gather"] = lambda values: module.recursively_apply(of_first_partners, gather(values))
        try:
            return for_metrics(self, *args, **kwargs)
        finally:
            del vars(self)["gather"]

    module.Accelerator._prepare_device_mesh, module.Accelerator.gather_for_metrics = mesh_of_loaders, each_sample_once
    module.Accelerator._prepare_deepspeed = prepare_to_overwrite
    module.map_pytorch_optim_to_deepspeed = same_optimizer  # type: ignore[attr-defined]


def sequence_size(config: Mapping[str, Any]) -> int:
    size = config.get("sequence_parallel_size")
    return max(1, size) if isinstance(size, int) else 1


def _config_of(accelerator: Any) -> Mapping[str, Any]:
    return getattr(accelerator.state.deepspeed_plugin, "deepspeed_config", None) or {}


def _partners(accelerator: Any) -> int:
    """The ranks that get the same batch."""
    config = _config_of(accelerator)
    return sequence_size(config) * ((config.get("tensor_parallel") or {}).get("autotp_size") or 1)


def _is_plain_adam(optimizer: Any) -> bool:
    from torch.optim import Adam, AdamW

    return type(optimizer) in (Adam, AdamW) and not any(
        group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"] != isinstance(optimizer, AdamW)
        for group in optimizer.param_groups
    )
