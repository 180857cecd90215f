"""The weights, the adapter and the tokenizer that a name on the command line stands for."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from shardwise.checkpoint.opening import open_checkpoint
from shardwise.checkpoint.staging import ADAPTER_CONFIG
from shardwise.errors import ConfigError, ModelError, ShardwiseError
from shardwise.infer.weights.locating import Found, locate
from shardwise.recipes.events import Note, Report
from shardwise.storage import read_json, resolve_folder
from shardwise.storage.folder import find_weights

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class Source:
    weights: str  # for init_inference
    adapter: str | None
    tokenizer: Any


def find_source(model: str, adapter: str | None, tokenizer: str | None, report: Report) -> Source:
    """Downloads what is on the hub. `model` may be an adapter too, which then runs on its base."""
    name = model
    if (own := _adapter_in(resolve_folder(model, weights=False)) if not _is_file(model) else None) is not None:
        if adapter is not None:
            raise ConfigError(f"{model} is an adapter itself. With --adapter, give the base model as MODEL.")
        adapter, name = model, str(find_weights(own) or _base_of(own))
    try:
        found = locate(name)
    except ModelError as error:
        if name == model:
            raise
        raise ModelError(f"cannot use the base model that {model}'s {ADAPTER_CONFIG} names: {error}") from error
    folder = found.path if found.path.is_dir() else found.path.parent
    places = [folder, folder.absolute().parent] if found.kind == "training" else [folder]
    if adapter is not None:
        if (holder := _adapter_in(resolve_folder(adapter, weights=False))) is None:
            raise ModelError(f"{adapter} has no {ADAPTER_CONFIG}. Give --adapter the folder of a LoRA adapter.")
        adapter, places = str(holder) if _exists(adapter) else adapter, [holder, *places]
    if tokenizer is not None:
        chosen = _read_tokenizer(resolve_folder(tokenizer, weights=False), tokenizer)
    else:
        chosen = next(filter(None, _tokenizers(places, found, model, report)), None)
    if chosen is None:
        raise ModelError(
            f"{tokenizer or model} has no tokenizer. Give --tokenizer the hub id or folder of one, such as that of "
            "the model that training began from."
        )
    return Source(name if _exists(name) else str(folder), adapter, chosen)


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _is_file(name: str) -> bool:
    return os.path.isfile(os.path.expanduser(name))


def _adapter_in(folder: Path) -> Path | None:
    return next((place for place in (folder, folder / "model") if (place / ADAPTER_CONFIG).is_file()), None)


def _base_of(adapter: Path) -> str:
    base = read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise ModelError(f"{adapter / ADAPTER_CONFIG} names no base model. Give that as MODEL, and this as --adapter.")
    return base


def _tokenizers(places: list[Path], found: Found, model: str, report: Report) -> Iterator[Any]:
    for place in places:
        yield _read_tokenizer(place, model)
    if found.kind != "training":
        return
    from shardwise.recipes.continuity import Record

    try:
        with open_checkpoint(found.path) as checkpoint:
            origin = Record.from_client_state(checkpoint.run.client_state, checkpoint.path).terms.model
        tokenizer = _read_tokenizer(resolve_folder(origin, weights=False), origin)
    except ShardwiseError:  # it is not from `shardwise train`, or that model has moved
        return
    if tokenizer is not None:
        report(Note(f"Using the tokenizer of {origin}, which the run began from."))
    yield tokenizer


def _read_tokenizer(folder: Path, name: str) -> Any:
    if not any((folder / file).is_file() for file in _TOKENIZER_FILES):
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise many kinds, bare Exception among them
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"cannot read the tokenizer of {name}: {cause} Give --tokenizer a whole one.") from error
    # With no vocabulary to read, transformers makes up a tokenizer of special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) else None
