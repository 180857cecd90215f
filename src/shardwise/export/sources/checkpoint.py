"""An opened checkpoint's weights or adapters, with no model."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, HuggingFaceModel, Key, SavedAdapter
from shardwise.checkpoint.folder import logger
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.native.values import dtype_name
from shardwise.checkpoint.state_dict import as_stored, extra_state_key
from shardwise.errors import CheckpointError
from shardwise.export.model import BeginStage, ExportedModel, LazyTensor, main_dtype
from shardwise.export.origin import Origin
from shardwise.export.sources.from_config import ModelDescription, kept_wide, steps_that_keep_names
from shardwise.export.sources.steps import run_step
from shardwise.layout import Box, Piece, Shape
from shardwise.storage import TensorSpec

_ENGINE = "Load it into an engine, and call engine.export."
_PEFT_MODEL = re.compile(r"base_model\.model\.|prompt_encoder\.")
_PEFT_LAYER = re.compile(r"\.(base_layer|modules_to_save)\.")


def from_checkpoint(
    checkpoint: Checkpoint, description: ModelDescription, dtype: torch.dtype | None, stage: BeginStage
) -> ExportedModel:
    run, model = checkpoint.run, description.model
    if model is not None and any(map(_PEFT_LAYER.search, _names(checkpoint))):  # a plain module is its `state_dict()`
        raise CheckpointError(
            f"{checkpoint.path} is of a PEFT model inside another model. Load it into an engine, and call "
            "engine.export with merge=True."
        )
    checkpoint.warn_of_unrounded()
    if model is None:
        logger.warning(
            "No Hugging Face config is known for %s, so only the tensors are written, under their own names. "
            "For a transformers model, give --config.",
            checkpoint.path,
        )
    steps, config = (steps_that_keep_names(checkpoint), {}) if model is None else (model.export, model.config)
    names = [name for step in steps for name in step.inputs]
    tensors = _tensors(checkpoint, names, dtype, stage, description.shapes, kept_wide(description, dtype))
    return ExportedModel(
        tensors,
        write_configs=partial(_write_configs, model, dtype or main_dtype(tensors[name].spec for name in names)),
        steps=[partial(run_step, step, config) for step in steps],
        extra_state=as_stored({extra_state_key(name): state for name, state in run.extra_state.items()}),
        origin=Origin(run.origin, run.unused),
    )


def from_saved_adapters(
    checkpoint: Checkpoint, adapters: Mapping[str, SavedAdapter], dtype: torch.dtype | None, stage: BeginStage
) -> ExportedModel:
    """Frozen weights of the base that the checkpoint left out stay out: the base has them."""
    kept, ties, excluded = {}, checkpoint.run.ties, set(checkpoint.run.excluded)
    for adapter, saved in adapters.items():
        own = {k: n for k, n in saved.tensors.items() if ties.get(n, n) not in excluded or adapter in n.split(".")}
        kept[adapter] = SavedAdapter(saved.config, own)
    names = [name for saved in kept.values() for name in saved.tensors.values()]
    return ExportedModel(_tensors(checkpoint, names, dtype, stage, {}, ()), adapters=kept)


def is_of_peft(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.run.adapters) or any(map(_PEFT_MODEL.match, _names(checkpoint)))


def _tensors(
    checkpoint: Checkpoint,
    names: list[str],
    dtype: torch.dtype | None,
    stage: BeginStage,
    shapes: Mapping[str, Shape],
    wide: Collection[str],
) -> dict[str, LazyTensor]:
    """`names` are keys in the `state_dict()`, or names in the checkpoint."""
    run, path, keys, tensors = checkpoint.run, checkpoint.path, checkpoint.keys_by_name(), {}

    def load(key: Key, spec: TensorSpec) -> torch.Tensor:
        tensor, whole = torch.empty(spec.shape, dtype=spec.dtype, device="cpu"), Box.whole(spec.shape)
        checkpoint.read_into(key, [Piece(whole, whole)], tensor, spec.shape)  # so the wider copy is never whole
        advance(spec.nbytes)
        return tensor

    for name in names:
        if (held := (run.state_dict_keys or {}).get(name, name)) is None:
            raise CheckpointError(f"A hook of the model's state_dict() computes {name}, so {path} lacks it. {_ENGINE}")
        if (key := keys.get(run.ties.get(held, held))) is None:
            raise CheckpointError(f"{path} lacks {name}. {_ENGINE}")
        shape, own, _, _ = checkpoint.tensors[key]
        casts = key.kind == "weight" and own.is_floating_point and logical_name(key.name) not in wide
        spec = TensorSpec(shapes.get(key.name, shape), (dtype if casts else None) or own)
        tensors[name] = LazyTensor(spec, partial(load, key, spec))
    advance = stage("Exporting", sum(tensors[name].spec.nbytes for name in names))
    return tensors


def _names(checkpoint: Checkpoint) -> Iterator[str]:
    return map(logical_name, (*(key.name for key in checkpoint.tensors), *checkpoint.run.excluded))


def _write_configs(model: HuggingFaceModel | None, dtype: torch.dtype, folder: Path) -> None:
    if model is None:
        return
    config = _with_dtype(model.config, dtype_name(dtype))
    files = {"config.json": config, "generation_config.json": model.generation_config}
    for name, content in files.items():
        if content is not None:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """In the configs of a composite model's parts too."""
    parts = {key: _with_dtype(v, dtype) for key, v in config.items() if isinstance(v, dict) and "model_type" in v}
    return {key: value for key, value in config.items() if key != "torch_dtype"} | parts | {"dtype": dtype}
