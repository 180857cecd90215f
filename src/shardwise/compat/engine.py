"""The methods of DeepSpeed's engine that only its users and their libraries call."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardwise.comm.lockstep import EndOf
from shardwise.errors import ConfigError
from shardwise.materialize.marks import MarkedAsSharded
from shardwise.torch_internals import is_compiled
from shardwise.train import Engine
from shardwise.train.zero.access.tensors import link_of
from shardwise.train.zero.params import ShardedParam


class DeepSpeedEngine(Engine):
    """What `initialize` returns. It has no state beyond the engine's."""

    @property
    def dp_world_size(self) -> int:
        return self.data_size

    @property
    def mp_world_size(self) -> int:
        return self.tensor_size

    def zero_optimization(self) -> bool:
        return self.zero.stage > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero.stage > 1

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero.stage > 2

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self.optim.settings.gather_16bit_on_save

    def steps_per_print(self) -> Any:
        return self.config.get("steps_per_print")

    def save_fp16_model(self, save_dir: Any, save_filename: str = "pytorch_model.bin") -> bool:
        return self.save_16bit_model(save_dir, save_filename)

    def compile(  # type: ignore[override]
        self, backend: Any = "inductor", compile_kwargs: Mapping[str, Any] | None = None, schedule: None = None
    ) -> None:
        """Compiles each block, or the whole of a model that has none. Gathering and reducing stay outside."""
        if schedule is not None:
            raise ConfigError("A schedule of compiler passes (DeepCompile) is not supported. Leave it out.")
        homes = [self.module.get_submodule(unit.name) for unit in self.zero.units if unit.name]
        blocks = [home for home in homes if any(True for child in home.children() for _ in child.parameters())]
        whole = self.zero.stage < 3 and self.tensor_size == 1
        for module in blocks or ([self.module] if whole else homes):
            if not is_compiled(module.forward):
                module.forward = torch.compile(module.forward, **{"backend": backend, **(compile_kwargs or {})})

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        """The whole state dict on rank 0's CPU, and None on the others, which need only serve its all-gathers."""
        zero, first = self.zero, self.global_rank == 0
        wholes: dict[ShardedParam, torch.Tensor | None] = {}
        state = {}
        for name, value in self.module.state_dict(keep_vars=True).items():
            sharded = zero.params.get(id(value))
            if sharded is None:
                state[name] = value.detach().cpu() if isinstance(value, torch.Tensor) else value
            elif value.requires_grad or not exclude_frozen_parameters:
                if sharded not in wholes:
                    wholes[sharded] = sharded.param.detach().to("cpu", copy=True) if first else None
                state[name] = wholes[sharded]
        zero.mesh.lockstep.end_of(EndOf.GENERATE)
        return state if first else None

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict


class _MarkedAtStage3(MarkedAsSharded):
    def _is_pinned(self) -> bool:
        source, mirrors = link_of(self).follow()
        return mirrors.is_pinned(source)

    @property
    def ds_id(self) -> int:
        sharded = link_of(self).follow()[0].sharded
        return (sharded.unit.number << 20) + sharded.unit.params.index(sharded)

    @property
    def ds_tensor(self) -> torch.Tensor:
        return link_of(self).follow()[0].sharded.working.view(-1)


def mark_parameters(engine: Engine) -> None:
    """Gives stage-3 parameters the attributes that libraries look for."""
    if engine.zero_optimization_stage() == 3:
        for param in engine.module.parameters():
            param.__class__ = _marked(type(param))


@functools.cache
def _marked(kind: type[nn.Parameter]) -> Any:
    return type(kind.__name__, (_MarkedAtStage3, kind), {"__module__": kind.__module__})
