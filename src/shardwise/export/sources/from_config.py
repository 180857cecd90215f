"""From a config.json to how a checkpoint's tensors go into Hugging Face files, for a checkpoint that recorded none."""

import copy
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, ExportStep, HuggingFaceModel
from shardwise.checkpoint.deepspeed import DeepSpeedCheckpoint
from shardwise.checkpoint.folder import as_folder
from shardwise.checkpoint.matching import logical_name, match_tensors, saved_specs
from shardwise.checkpoint.state_dict import read_state_dict
from shardwise.errors import CheckpointError, ModelError
from shardwise.export.sources.steps import describe_model, export_steps
from shardwise.layout import Shape
from shardwise.loading.trained import folder_with_config
from shardwise.materialize.conversion import loading_conversions
from shardwise.materialize.mismatch import without_quantization
from shardwise.materialize.model_tensors import model_tensors
from shardwise.materialize.precision import kept_in_float32
from shardwise.models.configs import blaming, parse_config
from shardwise.storage import TensorSpec, read_json

# For a config that names no class, as one that was never saved with its model.
_HEADS = ("_FOR_SEQ_TO_SEQ_CAUSAL_LM", "_FOR_MASKED_LM", "_FOR_CAUSAL_LM", "_FOR_SEQUENCE_CLASSIFICATION", "")

Tensors = dict[tuple[str, ...], TensorSpec]


@dataclass
class ModelDescription:
    model: HuggingFaceModel | None  # None: not known to be a transformers model
    shapes: dict[str, Shape] = field(default_factory=dict)  # the model's, which a flat or padded tensor does not tell
    folder: Path | None = None  # of the config, where a tokenizer may lie too


def find_config(checkpoint: Checkpoint, given: str | os.PathLike[str] | None) -> Path | None:
    if given is not None:
        path = as_folder(given)
        return path / "config.json" if os.path.isdir(path) else path
    folder = folder_with_config(checkpoint.path) if isinstance(checkpoint, DeepSpeedCheckpoint) else None
    return folder and folder / "config.json"


def describe_from_config(checkpoint: Checkpoint, path: Path | None) -> ModelDescription:
    """With no `path`, what the checkpoint recorded. A model is built on meta, and only of transformers' own classes."""
    recorded = checkpoint.run.huggingface
    if path is None:
        if recorded is None or not any(each.flat or each.vocabulary for each in checkpoint.tensors.values()):
            return ModelDescription(recorded)
        return _describe(checkpoint, recorded.config, recorded.generation_config, "its recorded config")
    config, generation = without_quantization(read_json(path), str(path)), path.with_name("generation_config.json")
    if not isinstance(config.get("model_type"), str):
        raise ModelError(f'{path} has no "model_type". Give the config.json of a Hugging Face model.')
    description = _describe(checkpoint, config, read_json(generation) if generation.is_file() else None, str(path))
    return replace(description, folder=path.parent)


def steps_that_keep_names(checkpoint: Checkpoint) -> list[ExportStep]:
    names = checkpoint.run.state_dict_keys or (*checkpoint.keys_by_name(), *checkpoint.run.ties)
    return [ExportStep([name], [logical_name(name)]) for name in names]


def kept_wide(description: ModelDescription, dtype: torch.dtype | None) -> set[str]:
    """The weights that the model's class does not cast to `dtype`."""
    if description.model is not None and dtype is not None and dtype.itemsize < 4:
        with suppress(ModelError):  # its code comes with the model
            return kept_in_float32(next(build_candidates(description.model.config, "its config")), dtype)
    return set()


def _describe(checkpoint: Checkpoint, config: dict[str, Any], generation: Any, source: str) -> ModelDescription:
    import transformers

    if config["model_type"] not in transformers.CONFIG_MAPPING:  # its code comes with the model, and is not run here
        return ModelDescription(HuggingFaceModel(config, generation, steps_that_keep_names(checkpoint)))
    differences = []
    for model in build_candidates(config, source):
        tensors = saved_specs(model_tensors(model))
        match = match_tensors(checkpoint, tensors)
        spare = {key for key in checkpoint.tensors if key.kind == "weight"} - set(match.keys.values())
        if not (match.missing or match.misshapen or spare):  # a spare buffer is one that is no longer saved
            state = read_state_dict(model)
            saved_as = {name: match.keys[names[0]].name for names in tensors for name in names}
            steps = [
                replace(s, inputs=[saved_as[name] for name in s.inputs]) for s in export_steps(model, None, None, state)
            ]
            shapes = {saved_as[names[0]]: spec.shape for names, spec in tensors.items()}
        elif _has_file_names(checkpoint, model, tensors):
            steps, shapes = steps_that_keep_names(checkpoint), {}
        else:
            differences.append(match.differences())
            continue
        described = describe_model(model, steps)
        return ModelDescription(replace(described, generation_config=generation or described.generation_config), shapes)
    raise CheckpointError(
        f"{checkpoint.path} is not of the model that {source} describes. {differences[0]} "
        "Give the model's own config.json with --config."
    )


def build_candidates(config: dict[str, Any], source: str) -> Iterator[Any]:
    import transformers

    settings = parse_config(config, source)
    with blaming(config, source):
        named = (getattr(transformers, name, None) for name in settings.architectures or ())
        classes = [cls for cls in named if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)]
        if not classes:
            # BERT has a masked and a causal head, with the same names.
            heads = _HEADS[2:] if getattr(settings, "is_decoder", False) else _HEADS
            mappings = (getattr(transformers, f"MODEL{head}_MAPPING") for head in heads)
            classes = [mapping[type(settings)] for mapping in mappings if type(settings) in mapping]
        if not classes:
            raise ValueError('"architectures" names no class of transformers')
        # The names do not depend on the attention's kernel, which a config can ask to be fetched from the hub.
        settings._attn_implementation = settings._experts_implementation = "eager"
        for cls in classes:
            with torch.device("meta"):
                model = cls(copy.deepcopy(settings))
            yield model


def _has_file_names(checkpoint: Checkpoint, model: Any, tensors: Tensors) -> bool:
    """Before transformers 5 a model had the names that its files still have, with one tensor for each expert."""
    stored = {key.name: TensorSpec(*each[:2]) for key, each in checkpoint.tensors.items() if key.kind != "state"}
    stored |= {alias: stored[name] for alias, name in checkpoint.run.ties.items() if name in stored}
    wanted = {name: spec.shape for names, spec in tensors.items() for name in names}
    try:
        conversions = loading_conversions(model, stored, wanted)[0]
        made = {name: spec.shape for each in conversions for name, spec in each.output_specs(stored).items()}
    except (RuntimeError, ValueError):  # experts that do not stack
        return False
    buffers = {key.name for key in checkpoint.tensors if key.kind == "buffer"}
    return {name: shape for name, shape in made.items() if name in wanted or name not in buffers} == wanted
