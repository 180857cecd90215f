"""What a checkpoint records so that it can be exported without the model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from shardwise.checkpoint.contents import ExportStep, RunState, SavedAdapter
from shardwise.checkpoint.folder import logger
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.state_dict import read_state_dict
from shardwise.errors import ModelError
from shardwise.export.sources.adapters import describe_adapters
from shardwise.export.sources.steps import describe_model, export_steps
from shardwise.layout import Shape
from shardwise.loading.adapters import is_adapted
from shardwise.materialize.conversion import is_transformers_model
from shardwise.materialize.model_tensors import model_tensors


class ExportNotes:
    """Works the slow parts out again only when the model has other tensors, or trains others."""

    def __init__(self, transforms: Sequence[Any] | None) -> None:
        self._transforms = transforms
        self._made_for: object = None
        self._keys: dict[str, str | None] | None = None
        self._steps: list[ExportStep] = []
        self._adapters: dict[str, SavedAdapter] = {}

    def add_to(self, run: RunState, module: nn.Module, shapes: Mapping[int, Shape]) -> None:
        model: Any = getattr(module, "_orig_mod", module)
        try:
            names = [name for held in model_tensors(model) for name in held.saved_names]
            if self._made_for != (names, run.frozen):
                self._work_out(model, names, run, shapes)
                self._made_for = names, run.frozen
            run.state_dict_keys, run.adapters = self._keys, self._adapters
            run.huggingface = describe_model(model, self._steps) if is_transformers_model(model) else None
            base = model.get_base_model() if self._adapters and hasattr(model, "get_base_model") else model
            if self._adapters and is_transformers_model(base):
                run.base_config = describe_model(base, []).config
        except Exception as error:  # an odd config or hook must not cost the run its checkpoints
            logger.warning("The checkpoint will resume, but only engine.export can export it: %s", error)

    def _work_out(self, model: Any, names: list[str], run: RunState, shapes: Mapping[int, Shape]) -> None:
        state = read_state_dict(model)
        keys: dict[str, str | None] = {logical_name(key): None for key in state.computed}
        for key, held in state.held.items():
            own = list(map(logical_name, held.names))
            keys[logical_name(key)] = logical_name(key) if logical_name(key) in own else own[0]
        self._keys = None if keys == {name: name for name in map(logical_name, names)} else keys
        if is_transformers_model(model):
            self._steps = export_steps(model, self._transforms, shapes, state)
        if is_adapted(model):
            frozen = set(run.frozen)
            trained = {name for name, _ in model.named_parameters() if logical_name(name) not in frozen}
            try:
                self._adapters = describe_adapters(model, shapes, run.origin, trained)
            except ModelError:  # what its method saves is computed, as a prompt is, so only an engine can export it
                self._adapters = {}
