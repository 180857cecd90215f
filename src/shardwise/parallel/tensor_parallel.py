"""Carries out a plan on a model: the cut of each parameter, and the layers that compute with the cut weights."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.errors import ModelError, UsageError
from shardwise.layout import Cut
from shardwise.nn.low_rank import adapter_halves
from shardwise.nn.parallel_layers import (
    ColumnParallel,
    HeadParallel,
    LayerSplit,
    OutputParallel,
    RegionInput,
    RowParallel,
    VocabularyParallel,
    WidthParallel,
    become,
    share_outputs,
)
from shardwise.parallel.agreement import CallCheck, OwnDropout, entry_points
from shardwise.parallel.cuts import ReadsCuts, UsesCuts
from shardwise.parallel.sizes import apply_setting, slice_head_argument
from shardwise.policy.plan import Plan, Projection, Region, Vocabulary
from shardwise.policy.tree import base_layer
from shardwise.torch_internals import parameters_of


class TensorParallel:
    """Constructing it checks the model and changes nothing. On one rank there is nothing to change."""

    def __init__(self, model: nn.Module, plan: Plan, group: Group) -> None:
        self._model, self._plan, self._group = model, plan, group
        self._cuts: dict[int, Cut] = {}
        self._holders: dict[tuple[int, str], nn.Module] = {}  # by module and attribute, where cut weights are expected
        self._changes: list[Callable[[], object]] = []
        self._regions: list[tuple[Region, RegionInput]] = []
        if group.size == 1:
            return
        check_not_split(model)
        for region in plan.regions:
            self._add_region(region)
        for vocabulary in plan.vocabularies:
            self._add_vocabulary(vocabulary)
        for projection in plan.gathering:
            self._add_projection(projection, ColumnParallel, whole=True)
        for projection in plan.scattering:
            self._add_projection(projection, RowParallel, whole=True)
        self._check_ties()

    def cut_of(self, param: Tensor) -> Cut | None:
        return self._cuts.get(id(param))

    def add(self, name: str, cuts: Iterable[tuple[Tensor, Cut]], change: Callable[[], object]) -> None:
        """For a module that the plan leaves whole, and that computes with these cuts after the `change`."""
        module, by_id = self._at(name), {id(param): cut for param, cut in cuts}
        for attribute, param in parameters_of(module).items():
            if id(param) in by_id:
                self._cut(name, module, attribute, by_id[id(param)])
        self._changes.append(change)

    def install(self, trainable: bool = True, checks_calls: bool = True) -> None:
        """Once the parameters have their local shapes. A model that is not `trainable` must stay in eval mode.

        Comparing the ranks' inputs takes values, which a dry run lacks.
        """
        if self._group.size == 1:
            return
        for change in self._changes:
            change()
        for holder in dict.fromkeys(self._holders.values()):
            holder.register_state_dict_pre_hook(_refuse_state_dict)
        for region, entry in self._regions if trainable else ():
            columns = [self._at(column.name) for column in region.columns]
            owner, whole = self._at(region.owner), [self._at(each.module) for each in region.shared]
            OwnDropout(self._group.rank, entry).attach(owner, columns, self._at(region.row.name), whole)
            for layer, each in zip(whole, region.shared, strict=True):
                layer.register_forward_hook(functools.partial(share_outputs, each.count, self._group))
            inner = {each.module.removeprefix(f"{region.owner}.") for each in region.head_parameters}
            if read := sorted(name for name in inner - {region.owner} if name in dict(owner.named_children())):
                become(owner, ReadsCuts, reads=tuple(read))
        for module in entry_points(self._model, self._holders.values()) if checks_calls else ():
            heads = [inner for inner in module.modules() if isinstance(inner, OutputParallel)]
            check = CallCheck(self._group, heads, outermost=module is self._model)
            module.register_forward_pre_hook(check, with_kwargs=True, prepend=True)
            vars(module).update({name: method for name, method in _OVERRIDES.items() if hasattr(type(module), name)})
        for module in self._model.modules() if trainable and checks_calls else ():
            if isinstance(module, VocabularyParallel):  # called on its own, to make `inputs_embeds`
                module.register_forward_pre_hook(CallCheck(self._group, (), outermost=False), with_kwargs=True)

    def _at(self, name: str) -> nn.Module:
        return self._model.get_submodule(name)

    def _add_region(self, region: Region) -> None:
        group, entry = self._group, RegionInput(self._group)
        idle = Cut(0, region.row.parts).local_size(group.size, group.rank) == 0
        self._regions.append((region, entry))
        for column in region.columns:
            self._add_projection(column, ColumnParallel, entry, idle)
        self._add_projection(region.row, RowParallel, idle=idle)
        for name in (*region.head_norms, *(norm.module for norm in region.width_norms)):
            for module in self._at(name).modules():
                if parameters_of(module):
                    self._later(become, module, HeadParallel, group=group)
        for norm in region.width_norms:
            self._later(become, self._at(norm.module), WidthParallel, group=group, part=norm.part)
        for parameter in region.head_parameters:
            module = self._at(parameter.module)
            self._cut(parameter.module, module, parameter.attribute, parameter.cut)
        for argument in region.head_arguments:
            self._later(slice_head_argument, self._at(argument.module), argument, group)
        for setting in region.settings:
            self._later(apply_setting, self._at(setting.module), setting.attribute, setting.values[group.rank])

    def _add_projection(
        self,
        projection: Projection,
        layer: type,
        entry: RegionInput | None = None,
        idle: bool = False,
        whole: bool = False,
    ) -> None:
        """An adapter is split by its half that touches the cut features. The other half stays whole."""
        outer, by_output = self._at(projection.name), layer is ColumnParallel
        halves = [(half, False, None) for half in adapter_halves(projection.name, outer, by_output)]
        for module, transposed, shared_entry in [(base_layer(outer), projection.transposed, entry), *halves]:
            if "forward" in vars(module):
                raise ModelError(f"The forward of {projection.name} was replaced, so it cannot be split. Restore it.")
            cut = Cut(int(by_output == transposed), projection.parts)
            self._cut(projection.name, module, "weight", cut)
            if by_output:
                self._cut(projection.name, module, "bias", replace(cut, dim=0))
            share = LayerSplit(
                self._group, cut, transposed, shared_entry, projection.idle_width if idle else None, whole
            )
            self._later(become, module, layer, share=share)

    def _add_vocabulary(self, vocabulary: Vocabulary) -> None:
        share = LayerSplit(self._group, vocabulary.cut)
        start, stop = share.span
        for name in vocabulary.embeddings:
            module: Any = self._at(name)
            self._cut(name, module, "weight", share.cut)
            own = module.padding_idx is not None and start <= module.padding_idx < stop
            padding = module.padding_idx - start if own else None
            self._later(become, module, VocabularyParallel, share=share, padding_idx=padding)
        for name in vocabulary.heads:
            module, parent = self._at(name), self._at(name.rpartition(".")[0])
            self._cut(name, module, "weight", share.cut)
            self._cut(name, module, "bias", share.cut)
            if module.bias is not None and parameters_of(parent).get("bias") is module.bias:  # BERT keeps it twice
                self._cut(name, parent, "bias", share.cut)
            self._later(become, module, OutputParallel, share=share)

    def _later(self, change: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        self._changes.append(functools.partial(change, *args, **kwargs))

    def _cut(self, name: str, module: nn.Module, attribute: str, cut: Cut) -> None:
        if attribute not in parameters_of(module):
            raise ModelError(
                f"The {attribute} of {name} is computed, not stored, so it cannot be split. Remove its "
                "parametrization, pruning or weight norm first."
            )
        param = parameters_of(module)[attribute]
        if param is None:
            return
        if cut.dim >= param.dim() or param.shape[cut.dim] != cut.size:
            raise ModelError(
                f"The {attribute} of {name} has the shape {tuple(param.shape)}, but the policy expects {cut.size} in "
                f"dimension {cut.dim}. Check the policy's sizes and its storage."
            )
        if self._cuts.setdefault(id(param), cut) != cut:
            raise ModelError(f"The {attribute} of {name} is tied to a weight that is cut another way. Untie them.")
        self._holders[id(module), attribute] = module

    def _check_ties(self) -> None:
        for name, module in self._model.named_modules():
            for attribute, param in parameters_of(module).items():
                if id(param) in self._cuts and (id(module), attribute) not in self._holders:
                    raise ModelError(
                        f"{name}.{attribute} is tied to a weight that the policy splits, but its own layer is not "
                        "split. Untie them, or leave both out of the policy."
                    )


def is_split(model: nn.Module) -> bool:
    return any(isinstance(vars(module).get("share"), LayerSplit) for module in model.modules())


def check_not_split(model: nn.Module) -> None:
    if is_split(model):
        raise UsageError("This model is already split over tensor-parallel ranks. Use its engine, or build it anew.")


def _refuse_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not keep_vars and not isinstance(module, UsesCuts):
        raise UsageError(
            f"Each tensor-parallel rank has only a part of {prefix.rstrip('.') or 'this layer'}, so a state dict would "
            "be no model. Take it before init_inference."
        )


def _refuse_resizing(*_: Any, **__: Any) -> None:
    raise UsageError(
        "Each tensor-parallel rank has only a part of the vocabulary, so it cannot be resized. Call "
        "resize_token_embeddings before initialize or init_inference."
    )


def _unknown(*_: Any, **__: Any) -> None:
    return None


# Methods of transformers' models that would take a rank's part for the whole.
_OVERRIDES = {"resize_token_embeddings": _refuse_resizing, "_get_static_cache_init_shape": _unknown}
