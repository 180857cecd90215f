"""An opened checkpoint's weights, written as a Hugging Face folder."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, ExportStep, Key, SavedAdapter
from shardwise.checkpoint.folder import logger
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.native.values import dtype_name
from shardwise.checkpoint.state_dict import as_stored, extra_state_key
from shardwise.errors import CheckpointError
from shardwise.export.origin import Origin
from shardwise.export.sources.adapters import write_adapters
from shardwise.export.sources.from_config import ModelDescription, kept_wide, steps_that_keep_names
from shardwise.export.sources.steps import run_step
from shardwise.export.writers.huggingface import Batch, batch_of, write_folder
from shardwise.layout import Box, Piece, Shape
from shardwise.models import Companions
from shardwise.storage import TensorSpec
from shardwise.storage.destination import Destination

_ENGINE = "Load it into an engine, and call engine.export."
_PEFT_MODEL = re.compile(r"base_model\.model\.|prompt_encoder\.")
_PEFT_LAYER = re.compile(r"\.(base_layer|modules_to_save)\.")


def export_checkpoint(
    checkpoint: Checkpoint,
    description: ModelDescription,
    destination: Destination,
    dtype: torch.dtype | None,
    companions: Companions | None,
    stage: Callable[[str, int], Callable[[int], None]],
) -> dict[str, TensorSpec]:
    """Returns what it wrote."""
    run, model = checkpoint.run, description.model
    _refuse_partial(checkpoint, as_transformers=model is not None)
    warn_of_unrounded(checkpoint)
    if model is None:
        logger.warning(
            "No Hugging Face config is known for %s, so only the tensors are written, under their own names. "
            "For a transformers model, give --config.",
            checkpoint.path,
        )
    steps, config = (steps_that_keep_names(checkpoint), {}) if model is None else (model.export, model.config)
    tensors = _Tensors(checkpoint, description.shapes, dtype, kept_wide(description, dtype))

    def of_step(step: ExportStep) -> Batch:
        outputs = run_step(step, config, tensors.allocate)
        specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in outputs.items()}
        return Batch(specs, partial(run_step, step, config, tensors.load))

    batches = [of_step(step) for step in steps]
    main_dtype = dtype or _main_dtype(_specs_of(batches))
    batches.append(batch_of(as_stored({extra_state_key(name): state for name, state in run.extra_state.items()})))
    tensors.advance = stage("Exporting", sum(tensors.allocate(name).nbytes for step in steps for name in step.inputs))
    with Origin(run.origin, run.unused).unused_tensors() as unused:
        write_folder(destination, batches + unused, partial(_write_configs, description, main_dtype), companions)
    return _specs_of(batches + unused)


def export_saved_adapters(
    checkpoint: Checkpoint,
    adapters: Mapping[str, SavedAdapter],
    destination: Destination,
    dtype: torch.dtype | None,
    companions: Companions | None,
    stage: Callable[[str, int], Callable[[int], None]],
    base_bits: int | None,
) -> dict[str, TensorSpec]:
    """Frozen weights of the base that the checkpoint left out stay out: the base has them."""
    tensors, excluded = _Tensors(checkpoint, {}, dtype), set(checkpoint.run.excluded)

    def of_key(key: str, name: str) -> Batch:
        outline = tensors.allocate(name)
        return Batch({key: TensorSpec(tuple(outline.shape), outline.dtype)}, lambda: {key: tensors.load(name)})

    batches = {
        adapter: [
            of_key(key, name)
            for key, name in saved.tensors.items()
            if checkpoint.run.ties.get(name, name) not in excluded or adapter in name.split(".")
        ]
        for adapter, saved in adapters.items()
    }
    specs = {f"{adapter}/{key}": spec for adapter, each in batches.items() for key, spec in _specs_of(each).items()}
    tensors.advance = stage("Exporting", sum(spec.nbytes for spec in specs.values()))
    write_adapters(
        destination, {name: saved.config for name, saved in adapters.items()}, batches, companions, base_bits
    )
    return specs


class _Tensors:
    """By their keys in the `state_dict()`, or their names in the checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, shapes: Mapping[str, Shape], dtype: torch.dtype | None, wide: Collection[str] = ()
    ) -> None:
        self._checkpoint, self._shapes, self._dtype, self._wide = checkpoint, shapes, dtype, wide
        self._keys = {key.name: key for key in checkpoint.tensors if key.kind != "state"}
        self.advance: Callable[[int], None] = lambda count: None

    def allocate(self, name: str, device: str = "meta") -> torch.Tensor:
        key = self._key(name)
        shape, own, _, _ = self._checkpoint.tensors[key]
        casts = key.kind == "weight" and own.is_floating_point and logical_name(key.name) not in self._wide
        return torch.empty(
            self._shapes.get(key.name, shape), dtype=(self._dtype if casts else None) or own, device=device
        )

    def load(self, name: str) -> torch.Tensor:
        tensor = self.allocate(name, "cpu")  # the cast happens as it is read, so the wider copy is never whole
        whole = Box.whole(tensor.shape)
        self._checkpoint.read_into(self._key(name), [Piece(whole, whole)], tensor, whole.shape)
        self.advance(tensor.nbytes)
        return tensor

    def _key(self, name: str) -> Key:
        run, path = self._checkpoint.run, self._checkpoint.path
        held = (run.state_dict_keys or {}).get(name, name)
        if held is None:
            raise CheckpointError(f"A hook of the model's state_dict() computes {name}, so {path} lacks it. {_ENGINE}")
        if (key := self._keys.get(run.ties.get(held, held))) is None:
            raise CheckpointError(f"{path} lacks {name}. {_ENGINE}")
        return key


def warn_of_unrounded(checkpoint: Checkpoint) -> None:
    if checkpoint.run.holds_unrounded_weights:
        logger.warning(
            "%s is from a MoQ run. These are its unrounded weights, and not the quantized ones that training computed "
            "with. For those, load it into an engine with the run's config and call engine.export.",
            checkpoint.path,
        )


def is_of_peft(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.run.adapters) or any(map(_PEFT_MODEL.match, _names(checkpoint)))


def _refuse_partial(checkpoint: Checkpoint, as_transformers: bool) -> None:
    """A plain module with PEFT inside is its `state_dict()`."""
    if as_transformers and any(map(_PEFT_LAYER.search, _names(checkpoint))):
        raise CheckpointError(
            f"{checkpoint.path} is of a PEFT model inside another model. Load it into an engine, and call "
            "engine.export with merge=True."
        )


def _names(checkpoint: Checkpoint) -> Iterator[str]:
    return map(logical_name, (*(key.name for key in checkpoint.tensors), *checkpoint.run.excluded))


def _specs_of(batches: list[Batch]) -> dict[str, TensorSpec]:
    return {name: spec for batch in batches for name, spec in batch.specs.items()}


def _main_dtype(specs: dict[str, TensorSpec]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for shape, dtype in specs.values():
        if dtype.is_floating_point:
            counts[dtype] += math.prod(shape)
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _write_configs(description: ModelDescription, dtype: torch.dtype, folder: Path) -> None:
    if description.model is None:
        return
    files = {
        "config.json": _with_dtype(description.model.config, dtype_name(dtype)),
        "generation_config.json": description.model.generation_config,
    }
    for name, content in files.items():
        if content is not None:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """In the configs of a composite model's parts too."""
    parts = {key: _with_dtype(v, dtype) for key, v in config.items() if isinstance(v, dict) and "model_type" in v}
    return {key: value for key, value in config.items() if key != "torch_dtype"} | parts | {"dtype": dtype}
