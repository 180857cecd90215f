"""Finds a model's layers of experts, and says which rank holds which of their weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.config.schema import ExpertSettings
from shardwise.errors import ConfigError, ModelError
from shardwise.layout import Cut
from shardwise.nn.packed_base import packing_of
from shardwise.parallel.experts.exchange import Exchange
from shardwise.parallel.experts.listed import ListedExperts
from shardwise.parallel.experts.routing import check_routing
from shardwise.parallel.experts.stacked import StackedExperts
from shardwise.parallel.overrides import Override
from shardwise.policy.plan import Plan, Projection
from shardwise.policy.stacks import is_stacked
from shardwise.policy.tree import base_layer, is_peft


class ExpertParallel:
    """Constructing it checks the model and changes nothing. On one rank it takes on only packed or adapted ones."""

    def __init__(self, model: nn.Module, group: Group, settings: ExpertSettings | None = None) -> None:
        self.size, self._model, self._group = group.size, model, group
        settings = settings or ExpertSettings()
        self.unchecked_keys = check_routing(model, settings)
        self.layers = list(self._find(settings.expert_pattern))
        self._cuts = {id(param): cut for layer in self.layers if group.size > 1 for param, cut in layer.cuts()}
        self._homes = {id(param): layer.exchange.name for layer in self.layers for param, _ in layer.cuts()}
        if group.size > 1 and not self.layers:
            raise ModelError(
                f"{type(model).__name__} has no experts to split: neither stacked ones, as in transformers, nor a list "
                f"of modules that is called {settings.expert_pattern!r}. Train without expert parallelism, or name "
                "the list in 'expert_parallel.expert_pattern'."
            )

    def cut_of(self, param: Tensor) -> Cut | None:
        return self._cuts.get(id(param))

    def home_of(self, param: Tensor) -> str | None:
        return self._homes[id(param)] if id(param) in self._cuts else None

    def without_experts(self, plan: Plan) -> Plan:
        """Tensor parallelism leaves whole what is split here."""

        def stays(layer: Projection) -> bool:
            return not any(id(param) in self._cuts for param in self._model.get_submodule(layer.name).parameters())

        regions = tuple(region for region in plan.regions if stays(region.row))
        gathering, scattering = (tuple(filter(stays, layers)) for layers in (plan.gathering, plan.scattering))
        return replace(plan, regions=regions, gathering=gathering, scattering=scattering)

    def take_load(self) -> dict[str, list[int]]:
        """For each layer, the tokens that this rank has sent to each expert since the last call."""
        loads = {layer.exchange.name: layer.exchange.load for layer in self.layers if self.size > 1}
        for layer in self.layers:
            layer.exchange.load = [0] * layer.exchange.experts
        return loads

    def install(self) -> Iterator[Override]:
        for layer in self.layers:
            yield from (Override(module, "forward", around) for module, around in layer.forwards())
        for module in self._model.modules() if self.size > 1 else ():
            if any(kind.__name__ == "GenerationMixin" for kind in type(module).__mro__):
                yield Override(module, "generate", _generate_in_step)

    def _find(self, list_name: str) -> Iterator[StackedExperts | ListedExperts]:
        modules = dict(self._model.named_modules())
        for name, module in modules.items():
            parent, _, last = name.rpartition(".")
            if is_stacked(module):
                adapters = list(adapters_of(name, modules))
                if adapters or self.size > 1 or any(map(packing_of, module.parameters())):
                    count = len(module.get_parameter("down_proj"))
                    yield StackedExperts(module, self._exchange(name.replace(".base_layer", ""), count), adapters)
            elif self.size == 1 or last not in (list_name, "deepspeed_experts") or base_layer(module) is not module:
                continue
            elif isinstance(module, nn.ModuleList | nn.ModuleDict):
                experts, has_own_loop = list(module.children()), type(module).forward is not nn.Module.forward
                yield ListedExperts(
                    module if has_own_loop else modules[parent], experts, self._exchange(name, len(experts))
                )
            elif "deepspeed_experts" not in dict(module.named_children()):
                raise ModelError(
                    f"Cannot split {name}: a {type(module).__name__} holds its experts neither stacked, as most of "
                    "transformers' models do, nor as a list. Train without expert parallelism."
                )

    def _exchange(self, name: str, experts: int) -> Exchange:
        if experts < self.size:
            raise ConfigError(f"{name} has {experts} expert(s) for {self.size} ranks. Use fewer expert-parallel ranks.")
        return Exchange(name, experts, self._group)


def adapters_of(name: str, modules: Mapping[str, nn.Module]) -> Iterator[nn.Module]:
    while name.endswith(".base_layer"):
        name = name.removesuffix(".base_layer")
        if is_peft(modules[name]) and hasattr(modules[name], "get_delta_factors"):
            yield modules[name]


def _generate_in_step(generate: Any, *args: Any, **kwargs: Any) -> Any:
    """A rank whose text ends early must go on computing the others' tokens."""
    return generate(*args, **kwargs | {"synced_gpus": True})
