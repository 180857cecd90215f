"""Turns a model's layers into those of inference, in place. Its names, its objects and its own forward code stay."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from shardwise.comm import Mesh
from shardwise.errors import UsageError
from shardwise.formats import Format
from shardwise.infer.group import ServingGroup
from shardwise.infer.placement import FusedStorage, PackedStorage, Placement
from shardwise.loading import Weights
from shardwise.materialize.buffers import place_buffers
from shardwise.nn.frozen import (
    INJECTED,
    Frozen,
    FrozenWhole,
    Fused,
    Multiplier,
    is_in_training_engine,
    is_injected,
    only_multiplies,
)
from shardwise.nn.low_rank import AdaptableEmbedding, SharedAllReduce
from shardwise.nn.parallel_layers import become
from shardwise.parallel.experts.serving import run_adapters_apart, split_experts
from shardwise.parallel.tensor_parallel import TensorParallel, check_not_split
from shardwise.policy.plan import Plan
from shardwise.policy.tree import base_layer, conv1d_class
from shardwise.quant.targets import Target
from shardwise.torch_internals import parameters_of


def check_untouched(model: nn.Module) -> None:
    if is_injected(model):
        raise UsageError("This model has been through init_inference already. Use that engine, or build it anew.")
    if is_in_training_engine(model):
        raise UsageError(
            "This model belongs to a training engine, which can generate as it is. For an inference engine, call "
            "engine.export(folder) or engine.save_checkpoint(folder), and give init_inference that folder."
        )
    check_not_split(model)


class Injection:
    """Constructing it checks the model and changes nothing."""

    def __init__(
        self, model: nn.Module, plan: Plan, dtype: torch.dtype | None, formats: dict[Target, Format], mesh: Mesh
    ) -> None:
        self._model, self._plan, self._dtype, self._mesh = model, plan, dtype, mesh
        self.group = ServingGroup(mesh)
        self.split = TensorParallel(model, plan, self.group)
        split_experts(model, self.split, self.group)
        self._packing = PackedStorage(formats, self.split, mesh)
        self.placement = Placement(model, self.split, dtype, self._packing, mesh)
        self._layers = dict(self._linear_layers())  # with whether each stores its weight transposed
        self._matrices = list(self._fusions())

    def commit(self, weights: Weights) -> None:
        """Collective."""
        model, is_split = self._model, self.group.size > 1
        vars(model)[INJECTED] = True
        place_buffers(model, weights, self._dtype, self._mesh)
        self.placement.commit(weights)
        for name in (name for vocabulary in self._plan.vocabularies for name in vocabulary.embeddings if is_split):
            become(model.get_submodule(name), AdaptableEmbedding)
        self.split.install(trainable=False)
        run_adapters_apart(model, self.group)
        for layer, transposed in self._layers.items():
            become(layer, Frozen if is_split else FrozenWhole, transposed=transposed, multiply=Multiplier())
        for layer in filter(only_multiplies, self._packing.layers()):  # those that the plan does not name
            become(layer, FrozenWhole, transposed=conv1d_class(layer) is not None, multiply=Multiplier())
        for matrix in self._matrices:
            fused = Fused(matrix.layers, matrix.weight, matrix.bias, matrix.widths)
            for layer in matrix.layers:
                layer.fused = fused
        model.eval()
        self._record_dtype()
        if is_split:
            self._share_all_reduces_with_peft()
            self._keep_generation_in_step()

    def _linear_layers(self) -> Iterator[tuple[nn.Module, bool]]:
        plan = self._plan
        inside = (projection for region in plan.regions for projection in (*region.columns, region.row))
        named = [
            (projection.name, projection.transposed) for projection in (*inside, *plan.gathering, *plan.scattering)
        ]
        for name, transposed in (*named, *((name, False) for each in plan.vocabularies for name in each.heads)):
            layer = base_layer(self._model.get_submodule(name))
            if self.group.size > 1:
                yield layer, transposed
            elif only_multiplies(layer) and id(layer.weight) in self.placement.targets:
                yield layer, conv1d_class(layer) is not None

    def _fusions(self) -> Iterator[FusedStorage]:
        holders = Counter(id(param) for module in self._model.modules() for param in parameters_of(module).values())
        fused: set[nn.Module] = set()
        for region in self._plan.regions:
            layers = [base_layer(self._model.get_submodule(column.name)) for column in region.columns]
            if not region.same_input or len(layers) < 2 or not self._layers.keys() - fused >= set(layers):
                continue
            params = [param for layer in layers for param in layer.parameters(recurse=False)]
            if any(id(param) in self._packing.windows for param in params):
                continue  # each keeps its own width, and its place in a mapped file
            dtypes = {self.placement.targets[id(param)].dtype for param in params}
            is_plain = all(parameters_of(layer).keys() <= {"weight", "bias"} for layer in layers)
            if is_plain and len(dtypes) == 1 and all(holders[id(param)] == 1 for param in params):
                fused.update(layers)
                yield self.placement.fuse([(layer, self._layers[layer]) for layer in layers])

    def _record_dtype(self) -> None:
        configs = (vars(module).get("config") for module in self._model.modules())
        for config in configs if self._dtype is not None else ():
            if hasattr(type(config), "model_type"):
                config.dtype = self._dtype  # type: ignore[union-attr]

    def _share_all_reduces_with_peft(self) -> None:
        for row in (*(region.row for region in self._plan.regions), *self._plan.scattering):
            wrapper = self._model.get_submodule(row.name)
            if base_layer(wrapper) is not wrapper:
                become(wrapper, SharedAllReduce)

    def _keep_generation_in_step(self) -> None:
        for module in self._model.modules():
            if hasattr(type(module), "_get_stopping_criteria"):
                from shardwise.infer.generate.agreement import keep_in_step

                keep_in_step(module, self.group)
