"""The PEFT adapters in a checkpoint: as it recorded them, or else as an adapter_config.json describes them."""

import os
import re
from pathlib import Path
from typing import Any

from shardwise.checkpoint.contents import Checkpoint, SavedAdapter
from shardwise.checkpoint.folder import as_folder
from shardwise.checkpoint.matching import logical_name
from shardwise.errors import CheckpointError
from shardwise.loading.adapters import PREFIX
from shardwise.models.adapters import ADAPTER_CONFIG
from shardwise.models.source import AdapterFiles
from shardwise.storage import read_json

_OWN = re.compile(r"\.(lora_\w+|modules_to_save)\.([^.]+)")
_MATRIX = re.compile(r"\.lora_(embedding_)?A$|\.lora_A\.weight$")


def saved_adapters(
    checkpoint: Checkpoint, given: str | os.PathLike[str] | None, known: AdapterFiles | None
) -> dict[str, SavedAdapter]:
    """`given` is the user's --config, which may be the base model's, for the sake of its tokenizer."""
    if checkpoint.run.adapters:
        return checkpoint.run.adapters
    named = [] if given is None else [as_folder(given) / ADAPTER_CONFIG, as_folder(given)]
    if isinstance(checkpoint.path, Path):  # Trainer puts it beside the tag
        folder = Path(os.path.abspath(checkpoint.path))
        named += [folder / ADAPTER_CONFIG, folder.parent / ADAPTER_CONFIG]
    for path in named:
        if os.path.isfile(path) and "peft_type" in (config := read_json(path)):
            return {"default": _from_config(checkpoint, config, str(path))}
    if known is None:
        raise CheckpointError(
            f"{checkpoint.path} is of a PEFT model, and lacks the adapter's settings. Give its {ADAPTER_CONFIG} "
            "as --config, or load it into an engine and call engine.export."
        )
    return {"default": _from_config(checkpoint, known.options, str(known.config_file))}


def _from_config(checkpoint: Checkpoint, config: dict[str, Any], source: str) -> SavedAdapter:
    """For one LoRA adapter, whose keys in a file are its tensors' names without its own."""
    keys, frozen = checkpoint.keys_by_name().values(), set(checkpoint.run.frozen)
    adapters = {match[2] for key in keys if (match := _OWN.search(key.name))}
    unusual = config.get("peft_type") != "LORA" or config.get("trainable_token_indices")
    if unusual or len(adapters) != 1 or any(checkpoint.tensors[key].flat for key in keys):
        raise CheckpointError(
            f"Only one LoRA adapter can be taken from {checkpoint.path} by its config. Load it into an engine, and "
            "call engine.export."
        )
    tensors = {}
    for key in keys:
        name = logical_name(key.name)
        name = name if name.startswith(PREFIX) else PREFIX + name
        if match := _OWN.search(name):
            role, rest = "" if match[1] == "modules_to_save" else f".{match[1]}", name[match.end() :]
            tensors[name[: match.start()] + role + ("" if role == ".lora_magnitude_vector" else rest)] = key.name
        elif key.kind == "weight" and key.name not in frozen:
            tensors[name] = key.name
    stored = {key.name: checkpoint.tensors[key].shape for key in keys}
    ranks = {stored[name][0] for key, name in tensors.items() if _MATRIX.search(key)}
    if not (config.get("rank_pattern") or config.get("target_parameters")) and ranks != {config.get("r")}:
        raise CheckpointError(
            f'{source} has "r": {config.get("r")!r}, and the adapter in {checkpoint.path} has rank '
            f"{max(ranks, default=0)}. Give the adapter's own config."
        )
    return SavedAdapter(config, tensors)
