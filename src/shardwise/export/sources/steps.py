"""Records how a transformers model is exported, and does that later without the model."""

import copy
import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from shardwise.checkpoint.contents import ExportStep, HuggingFaceModel
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.state_dict import StateDict
from shardwise.errors import CheckpointError
from shardwise.export.model import Fetch
from shardwise.export.sources.module import saved_tensors
from shardwise.layout import Shape
from shardwise.materialize.conversion import Conversion, saving_conversions
from shardwise.models.configs import parse_config


def export_steps(
    model: Any, transforms: Sequence[Any] | None, shapes: Mapping[int, Shape] | None, state: StateDict
) -> list[ExportStep]:
    specs = {logical_name(name): spec for name, spec in saved_tensors(model, state, None, shapes).items()}
    return [
        ExportStep(list(conversion.inputs), list(conversion.output_specs(specs)), _describe_converter(conversion))
        for conversion in saving_conversions(model, specs, transforms)
    ]


def describe_model(model: Any, steps: list[ExportStep]) -> HuggingFaceModel:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    generation = json.loads(model.generation_config.to_json_string(use_diff=True)) if model.can_generate() else None
    return HuggingFaceModel(json.loads(config.to_json_string(use_diff=True)), generation, steps)


def run_step(step: ExportStep, config: dict[str, Any], load: Fetch) -> dict[str, torch.Tensor]:
    """The step's outputs by key, from `load(name)` of its inputs. Meta tensors give the outputs' shapes."""
    if step.converter is None:
        return {step.outputs[0]: load(step.inputs[0])}
    from transformers import CONFIG_MAPPING, core_model_loading

    recorded, operations = step.converter, list[Any]()
    for name, options in recorded["operations"]:
        cls = vars(core_model_loading).get(name)
        if not (isinstance(cls, type) and issubclass(cls, core_model_loading.ConversionOps)):
            raise CheckpointError(
                f"Exporting {step.inputs[0]} takes the conversion {name}, which this version of transformers lacks. "
                "Load the checkpoint into an engine, and call engine.export."
            )
        operations.append(object.__new__(cls))
        vars(operations[-1]).update(options)
    converter = core_model_loading.WeightConverter(list(recorded["sources"]), list(recorded["targets"]), operations)
    is_known = config.get("model_type") in CONFIG_MAPPING
    settings = parse_config(config, "the checkpoint's config") if is_known else SimpleNamespace(**config)
    outlines: dict[str, torch.Tensor] = {}

    def remember(name: str) -> torch.Tensor:
        outlines[name] = (tensor := load(name)).to("meta")
        return tensor

    # Some operations ask the model for the shape of a parameter, which on the way out is one of the inputs.
    model = SimpleNamespace(config=settings, get_parameter=lambda name: outlines.get(name, outlines[step.inputs[0]]))
    inputs = dict(zip(step.inputs, recorded["patterns"], strict=True))
    outputs = Conversion(recorded["target"], converter, model, inputs=inputs).run(remember)
    return dict(zip(step.outputs, outputs.values(), strict=True))


def _describe_converter(conversion: Conversion) -> dict[str, Any] | None:
    converter = conversion.converter
    if converter is None:
        return None
    return {
        "target": conversion.target,
        "patterns": list(conversion.inputs.values()),
        "sources": list(converter._original_source_patterns),
        "targets": list(converter._original_target_patterns),
        "operations": [[type(operation).__name__, dict(vars(operation))] for operation in converter.operations],
    }
