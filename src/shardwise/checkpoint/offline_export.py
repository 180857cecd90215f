"""An opened checkpoint's weights, written as a Hugging Face folder."""

from __future__ import annotations

import json
import math
import re
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.contents import Checkpoint, ExportStep, Key
from shardwise.checkpoint.export import Batch, write_folder
from shardwise.checkpoint.folder import logger
from shardwise.checkpoint.huggingface import run_step
from shardwise.checkpoint.matching import logical_name
from shardwise.checkpoint.model_config import Description, steps_that_keep_names
from shardwise.checkpoint.values import dtype_name
from shardwise.errors import CheckpointError
from shardwise.layout import Box, Piece
from shardwise.storage import TensorSpec
from shardwise.storage.folder import TOKENIZER_FILES

_PEFT_MODEL = re.compile(r"base_model\.model\.|prompt_encoder\.")
_PEFT_LAYER = re.compile(r"\.(base_layer|modules_to_save)\.")


def export_checkpoint(
    checkpoint: Checkpoint,
    description: Description,
    folder: Path,
    dtype: torch.dtype | None,
    stage: Callable[[str, int], Callable[[int], None]],
) -> dict[str, TensorSpec]:
    """Returns what it wrote."""
    refuse_adapters(checkpoint, as_transformers=description.model is not None)
    warn_of_unrounded(checkpoint)
    model, keys = description.model, {key.name: key for key in checkpoint.tensors if key.kind != "state"}
    if model is None:
        logger.warning(
            "No Hugging Face config is known for %s, so only the tensors are written, under their own names. "
            "For a transformers model, give --config.",
            checkpoint.path,
        )
    steps, config = (steps_that_keep_names(checkpoint), {}) if model is None else (model.export, model.config)

    def key_of(name: str) -> Key:
        if (key := keys.get(checkpoint.run.ties.get(name, name))) is None:
            raise CheckpointError(f"{checkpoint.path} lacks {name}. Load it into an engine, and call engine.export.")
        return key

    def allocate(name: str, device: str = "meta") -> torch.Tensor:
        key = key_of(name)
        shape, own, _, _ = checkpoint.tensors[key]
        cast = dtype if dtype is not None and key.kind == "weight" and own.is_floating_point else own
        return torch.empty(description.shapes.get(key.name, shape), dtype=cast, device=device)

    def load(name: str) -> torch.Tensor:
        tensor = allocate(name, "cpu")  # the cast happens as it is read, so the wider copy is never whole
        whole = Box.whole(tensor.shape)
        checkpoint.read_into(key_of(name), [Piece(whole, whole)], tensor, whole.shape)
        advance(tensor.nbytes)
        return tensor

    def batch_of(step: ExportStep) -> Batch:
        specs = {name: TensorSpec(tuple(t.shape), t.dtype) for name, t in run_step(step, config, allocate).items()}
        return Batch(specs, partial(run_step, step, config, load))

    batches = [batch_of(step) for step in steps]
    specs = {name: spec for batch in batches for name, spec in batch.specs.items()}
    advance = stage("Exporting", sum(allocate(name).nbytes for step in steps for name in step.inputs))
    write_folder(folder, batches, partial(_write_small_files, description, dtype or _main_dtype(specs)))
    return specs


def warn_of_unrounded(checkpoint: Checkpoint) -> None:
    if checkpoint.run.holds_unrounded_weights:
        logger.warning(
            "%s is from a MoQ run. These are its unrounded weights, and not the quantized ones that training computed "
            "with. For those, load it into an engine with the run's config and call engine.export.",
            checkpoint.path,
        )


def refuse_adapters(checkpoint: Checkpoint, as_transformers: bool) -> None:
    """An adapter's scale and options are in no checkpoint. A plain module with PEFT inside is its `state_dict()`."""
    for name in map(logical_name, (*(key.name for key in checkpoint.tensors), *checkpoint.run.excluded)):
        if _PEFT_MODEL.match(name) or (as_transformers and _PEFT_LAYER.search(name)):
            raise CheckpointError(
                f"{checkpoint.path} is of a PEFT model, whose adapter cannot be written without its settings. Load it "
                "into an engine, and call engine.export. If it is from `shardwise train`, run that command again with "
                f"--steps {checkpoint.run.global_steps}, which trains nothing and writes the adapter."
            )


def _main_dtype(specs: dict[str, TensorSpec]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter()
    for shape, dtype in specs.values():
        if dtype.is_floating_point:
            counts[dtype] += math.prod(shape)
    return max(counts, key=counts.__getitem__, default=torch.float32)


def _write_small_files(description: Description, dtype: torch.dtype, folder: Path) -> None:
    if description.model is None:
        return
    files = {
        "config.json": _with_dtype(description.model.config, dtype_name(dtype)),
        "generation_config.json": description.model.generation_config,
    }
    for name, content in files.items():
        if content is not None:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    if description.folder is not None:
        for path in {path for pattern in TOKENIZER_FILES for path in description.folder.glob(pattern)}:
            if path.is_file():
                shutil.copyfile(path, folder / path.name)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """In the configs of a composite model's parts too."""
    parts = {key: _with_dtype(v, dtype) for key, v in config.items() if isinstance(v, dict) and "model_type" in v}
    return {key: value for key, value in config.items() if key != "torch_dtype"} | parts | {"dtype": dtype}
