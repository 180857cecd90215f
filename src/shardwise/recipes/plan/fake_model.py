"""A model as its first rank holds it, made of fake tensors. That rank gets whatever an uneven cut leaves over."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from shardwise.comm.buffers import Spec, sizes_of
from shardwise.comm.dry_run import DryMesh
from shardwise.config.schema import StepSettings
from shardwise.layout import EXPERT, SEQUENCE, TENSOR, Cut, MeshShape
from shardwise.materialize.precision import cast_dtypes
from shardwise.nn.packed_base import PackedSplit, install_packed, packing_of
from shardwise.parallel.experts import ExpertParallel
from shardwise.parallel.sequence.blocks import SequenceParallel
from shardwise.parallel.tensor_parallel import TensorParallel
from shardwise.policy import find_blocks, make_plan
from shardwise.policy.plan import Plan
from shardwise.recipes.plan.hardware import Hardware
from shardwise.torch_internals import FakeTensorMode, buffers_of, parameters_of
from shardwise.train.zero.params import ShardedParam, Unit, make_unit, unit_members
from shardwise.train.zero.vocabulary import larger_than_blocks

Specs = Callable[[Sequence[ShardedParam]], Sequence[Spec]]


@dataclass(frozen=True)
class RankUnits:
    """The engine's units on one mesh and at one stage, before they get any memory."""

    mesh: DryMesh
    counts: dict[Unit, int]  # one of each kind, with the number that it stands for
    blocks: list[Unit]  # with those of their split experts

    def by_mesh(self) -> Iterator["RankUnits"]:
        """Apart from the others, those of the split experts."""
        for mesh in dict.fromkeys(unit.params[0].mesh for unit in self.counts):
            counts = {unit: count for unit, count in self.counts.items() if unit.params[0].mesh is mesh}
            yield RankUnits(cast(DryMesh, mesh), counts, [unit for unit in self.blocks if unit in counts])

    def total(self, specs: Specs, trained: bool = False, blocks: bool = False) -> int:
        """The bytes of `specs` over all units or only the `blocks`, of all parameters or only the `trained`."""
        return sum(self.counts[unit] * size for unit, size in self._sizes(specs, trained, blocks))

    def largest(self, specs: Specs, trained: bool = False, blocks: bool = False) -> int:
        return max((size for _, size in self._sizes(specs, trained, blocks)), default=0)

    def _sizes(self, specs: Specs, trained: bool, blocks: bool) -> Iterator[tuple[Unit, int]]:
        for unit in self.blocks if blocks else self.counts:
            yield unit, sum(sizes_of(specs(unit.trained if trained else unit.params)))


class FakeModel:
    """Takes over `model`, which is on meta, and splits it over a mesh of this `shape` as `initialize` would."""

    def __init__(
        self, model: Any, shape: MeshShape, expert_size: int, hardware: Hardware, dtype: torch.dtype, step: StepSettings
    ) -> None:
        self.module, self.dtype, self._hardware, self._step = model, dtype, hardware, step
        self.mesh, self.blocks = self._mesh_of(shape), find_blocks(model)
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        group = self.mesh.group(TENSOR)
        self._experts = ExpertParallel(model, self.mesh.of_experts(expert_size).group(EXPERT))
        plan = self._experts.without_experts(make_plan(model, group.size) if group.size > 1 else Plan(1))
        self._split = TensorParallel(model, plan, group)
        self.sequence = SequenceParallel(model, self.blocks, self.mesh.group(SEQUENCE))
        self._members, self._dtypes = unit_members(model, self.blocks, self._experts), cast_dtypes(model, dtype)
        self._alike, self._units = self._group_units(), dict[tuple[MeshShape, int], RankUnits]()
        self.parameter_count = sum(param.numel() for members in self._members.values() for param in members.values())
        self.has_adapter = hasattr(model, "peft_config")
        self.buffer_bytes = sum(buffer.nbytes for buffer in model.buffers())
        units = self.units(shape, stage=0)
        tables = (each for each in larger_than_blocks(units.counts, self.blocks) if each in each.unit.trained)
        self.table_size = max((each.numel * each.dtype.itemsize for each in tables), default=0)
        self.kinds = self._group_blocks()
        self.trained = self._make_fake(units)
        self._split.install(checks_calls=False)
        install_packed(model)
        list(self._experts.install())
        list(self.sequence.install_attention())
        for layer in model.modules():
            if isinstance(layer, PackedSplit):  # in one go, where the real one loops over blocks of rows
                vars(layer)["unpack"] = lambda rows, _, inputs, dtype: rows.new_empty(len(rows), inputs, dtype=dtype)

    def units(self, shape: MeshShape, stage: int) -> RankUnits:
        """On a mesh that splits the model as its own does."""
        if (shape, stage) not in self._units:
            mesh, counts = self._mesh_of(shape), {}
            for name, alike in self._alike.items():
                unit = make_unit(name, self._members[name], self._dtypes, mesh, stage, self._split, self._experts)
                unit.trained = [sharded for sharded in unit.params if sharded.param.requires_grad]
                for sharded in unit.trained:
                    sharded.packs_state = self._step.optimizer_state == "int8" and sharded.has_whole_blocks
                counts[unit] = len(alike)
            blocks = [unit for unit in counts if unit.name in self.blocks or unit.params[0].is_expert]
            self._units[shape, stage] = RankUnits(mesh, counts, blocks)
        return self._units[shape, stage]

    def _cut_of(self, param: nn.Parameter) -> Cut | None:
        return self._experts.cut_of(param) or self._split.cut_of(param)

    def _mesh_of(self, shape: MeshShape) -> DryMesh:
        return DryMesh(shape, torch.device(self._hardware.device), self._hardware.ranks_per_host)

    def _group_units(self) -> dict[str, list[str]]:
        """The names of the units that have the same sizes on every mesh, under the first of them."""
        kinds = defaultdict(list)
        for home, members in self._members.items():
            facts = (
                (param.shape, self._dtypes[name], param.requires_grad, self._cut_of(param), packing_of(param))
                for name, param in members.items()
            )
            kinds[home in self.blocks, *facts].append(home)
        return {names[0]: names for names in kinds.values()}

    def _group_blocks(self) -> list[dict[nn.Module, int]]:
        """The blocks that are built alike, each with the number that it stands for: the second, for all inner ones."""
        # A kind of attention shows only in the config.
        layer_types = getattr(self.module.config.get_text_config(), "layer_types", None) or ()
        kinds = defaultdict(list)
        for index, block in enumerate(self.blocks.values()):
            params = [(name, param.shape, param.requires_grad) for name, param in block.named_parameters()]
            kinds[type(block), *params, *layer_types[index : index + 1]].append(block)
        return [
            dict.fromkeys(blocks, 0) | dict.fromkeys(blocks[1:2], len(blocks) - 2) | {blocks[0]: 1, blocks[-1]: 1}
            for blocks in kinds.values()
        ]

    def _make_fake(self, units: RankUnits) -> list[list[nn.Parameter]]:
        """Returns each unit's trained parameters.

        A tied weight becomes two, whose gradients autograd would add out of place only because they are fake.
        """
        places = {
            id(param): (home, like)
            for unit in units.counts
            for home in self._alike[unit.name]
            for param, like in zip(self._members[home].values(), unit.params, strict=True)
        }
        trained: dict[str, list[nn.Parameter]] = defaultdict(list)
        idle = {part for kind in self.kinds for block, count in kind.items() if not count for part in block.modules()}
        with self.fake_mode:
            for module in (module for module in self.module.modules() if module not in idle):
                for key, param in parameters_of(module).items():
                    if param is not None:
                        home, like = places[id(param)]
                        fake = nn.Parameter(torch.empty(like.shape, dtype=like.dtype), param.requires_grad)
                        vars(fake).update(vars(param))
                        trained[home] += [fake] * param.requires_grad
                        parameters_of(module)[key] = fake
                held: Any
                for held in buffers_of(module), vars(module):
                    for key, value in held.items():
                        if isinstance(value, torch.Tensor):
                            dtype = self.dtype if value.is_floating_point() else value.dtype
                            held[key] = torch.empty(value.shape, dtype=dtype)
        return list(trained.values())
