"""Building a model sharded, and its whole weights for the length of a block."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from shardwise.comm import get_mesh
from shardwise.config import ConfigSource, read_config
from shardwise.config.catalog import is_on
from shardwise.errors import ConfigError
from shardwise.materialize.marks import ZeroParamStatus
from shardwise.materialize.spread import Spread, pinned, spread_of
from shardwise.materialize.zero_init import spreading
from shardwise.torch_internals import parameters_of
from shardwise.train.zero.params import ShardedParam
from shardwise.train.zero.pinning import gathered
from shardwise.train.zero.state import Zero, owner_of

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]


class Init:
    """A collective context in which each new parameter is cut into shards, so that no rank holds the whole model.

    Until `initialize` a parameter is gathered whenever it is used, and rank 0's edits count. With `module`, its
    parameters are cut at once. `dtype` casts them as the block ends; with a config that enables neither bf16 nor fp16,
    it is fp32 by default. The other arguments are DeepSpeed's: offload and 16-bit precision start at `initialize`.
    """

    def __init__(
        self,
        module: torch.nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: ConfigSource | None = None,
        config: ConfigSource | None = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: None = None,
        **unsupported: Any,
    ) -> None:
        self._enabled, self._dtype = enabled, dtype
        self._open: list[ExitStack] = []
        if not enabled:
            return
        if mpu is not None or data_parallel_group not in (None, torch.distributed.group.WORLD):
            raise ConfigError("zero.Init shards over all ranks. Leave mpu and data_parallel_group out.")
        if given := [name for name, value in unsupported.items() if value is not None and value is not False]:
            raise ConfigError(f"zero.Init does not support {given[0]}. Leave it out.")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ConfigError(f"zero.Init needs a floating dtype such as torch.bfloat16, not {dtype!r}.")
        for source in (config_dict_or_path, config):
            if source is not None and not _asks_for_16_bits(read_config(source)):
                self._dtype = dtype or torch.float32  # even where transformers builds in its checkpoint's bf16
        if module is not None:
            with self:
                for owner in module.modules():
                    for name, param in list(parameters_of(owner).items()):
                        owner.register_parameter(name, param)

    def __enter__(self) -> None:
        stack = ExitStack()
        if self._enabled:
            stack.enter_context(spreading(get_mesh(), self._dtype))
        self._open.append(stack)

    def __exit__(self, *exception: Any) -> None:
        self._open.pop().__exit__(*exception)


def _asks_for_16_bits(config: Mapping[str, Any]) -> bool:
    blocks = (config.get(name) for name in ("bf16", "bfloat16", "fp16"))
    return any(isinstance(block, Mapping) and is_on(block.get("enabled")) for block in blocks)


def register_external_parameter(module: torch.nn.Module, parameter: torch.Tensor) -> None:
    """Not needed: a parameter that is used outside its own module is gathered then."""


class GatheredParameters:
    """A collective context in which these parameters are whole, and any one rank may use them alone.

    At the end, the values on `modifier_rank` become every rank's. With none, all ranks must make the same edits.
    Tensors that are not sharded are passed over. `fwd_module` is accepted for DeepSpeed's sake and not needed.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: torch.nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        self._modifier_rank = modifier_rank
        self._params: dict[Zero, dict[ShardedParam, None]] = {}
        self._spreads: list[Spread] = []
        self._open: list[ExitStack] = []
        if params is None or not enabled:
            return
        for param in [params] if isinstance(params, torch.Tensor) else params:
            if (zero := owner_of(param)) is not None:
                self._params.setdefault(zero, {})[zero.params[id(param)]] = None
            elif isinstance(param, torch.Tensor) and (spread := spread_of(param)) is not None:
                self._spreads.append(spread)

    def __enter__(self) -> None:
        with ExitStack() as stack:
            if self._spreads:
                stack.enter_context(pinned(self._spreads, self._modifier_rank))
            # Callers pass sets, whose order differs from rank to rank.
            for zero in sorted(self._params, key=lambda zero: zero.units[0].number):
                params = sorted(self._params[zero], key=lambda sharded: (sharded.unit.number, sharded.name))
                stack.enter_context(gathered(zero, params, self._modifier_rank))
            self._open.append(stack.pop_all())

    def __exit__(self, *exception: Any) -> None:
        self._open.pop().__exit__(*exception)


def __getattr__(name: str) -> Any:
    return import_module("shardwise.compat.names").look_up("shardwise", "zero", name)
