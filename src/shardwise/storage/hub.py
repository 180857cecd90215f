"""From a model's name to a local folder."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shardwise.errors import ModelError
from shardwise.storage.folder import FORMATS, find_weights, read_index

_SMALL_FILES = (
    "*config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*.model",
    "*.tiktoken",
)


def resolve_folder(name_or_path: str | os.PathLike[str], weights: bool = True) -> Path:
    """A local folder as it is, or a hub model's config, tokenizer and (if `weights`) weights in one format."""
    name = os.fspath(name_or_path)
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise ModelError(f"{path} is a file. Name the model's folder, or a hub id such as HuggingFaceTB/SmolLM2-135M.")
    if not _may_be_hub_id(name):
        raise ModelError(f"There is no model folder {name!r}. Check the path, or give a hub id (owner/name).")
    if not weights:
        return _download(name, _SMALL_FILES)
    for names in FORMATS:
        folder = _download(name, (*_SMALL_FILES, *names))
        if (found := find_weights(folder)) is not None:
            if found.suffix == ".json":
                _download(name, sorted(map(glob.escape, set(read_index(found).values()))), subfolders=True)
            return folder
    raise ModelError(
        f"Found no safetensors or pytorch_model.bin weights for {name}. "
        "Choose a model that has PyTorch weights; if you are offline, connect once to download them."
    )


def resolve_config(name: str) -> Path:
    """A model's config.json, given by itself, in a folder or on the hub, from where nothing else is fetched."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return path
    is_local = os.path.isdir(path) or not _may_be_hub_id(name)
    config = (resolve_folder(name) if is_local else _download(name, ["config.json"])) / "config.json"
    if not config.exists():
        raise ModelError(f"{name} has no config.json. Give a Hugging Face model's folder, hub id or config file.")
    return config


def _may_be_hub_id(name: str) -> bool:
    return bool(name) and not name.startswith((".", "/", "~")) and name.count("/") <= 1


def resolve_adapter_folder(name_or_path: str | os.PathLike[str], files: Iterable[str]) -> Path:
    """A local folder as it is, or a hub adapter's config and the first of `files` that it has."""
    folder, name = resolve_folder(name_or_path, weights=False), os.fspath(name_or_path)
    for file in () if os.path.isdir(os.path.expanduser(name)) else files:
        if ((folder := _download(name, (*_SMALL_FILES, file))) / file).is_file():
            break
    return folder


def _download(name: str, patterns: Iterable[str], subfolders: bool = False) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import tqdm

    class LateProgress(tqdm):
        """Stays away when everything is cached, which every rank finds out for itself, and out of logs."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "delay": 2, "disable": kwargs.get("disable")})  # None: off in a log

    wanted: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": None if subfolders else ["*/*"]}
    try:
        return Path(huggingface_hub.snapshot_download(name, tqdm_class=LateProgress, **wanted))
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{name!r} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client's own errors come through, and they share no base with the hub's
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face hub ({cause}). "
            "Check the spelling and the connection, or give a local folder."
        ) from error
