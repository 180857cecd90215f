"""From the content of a config.json to transformers' config. A fault is told by its file and its key."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardwise.errors import ModelError, ShardwiseError
from shardwise.materialize.mismatch import without_quantization

CONFIG = "config.json"
OWN_CODE = "Code that comes with a model is never run here: build the model yourself, and give its weights separately."
_SIZE = re.compile(r"(hidden|intermediate|vocab)_size|n_(embd|head|layer|positions)|num_\w*(heads|layers)|head_dim")


def parse_config(content: dict[str, Any], file: str) -> Any:
    import transformers

    kind = content.get("model_type")
    if not isinstance(kind, str):
        raise ModelError(f'{file} has no "model_type". Give a Hugging Face model.')
    if kind not in transformers.CONFIG_MAPPING:
        raise ModelError(f'{file} has the "model_type" {kind}, which this version of transformers lacks. {OWN_CODE}')
    content = without_quantization(content, file)
    with blaming(content, file):
        content = transformers.PreTrainedConfig._decode_special_floats(copy.deepcopy(content))
        if kind == "mistral" and "layer_types" in content:  # transformers' Auto classes take this for Ministral
            kind, names = "ministral", content.get("architectures") or ()
            content |= {"model_type": kind, "architectures": [name.replace("Mistral", "Ministral") for name in names]}
        config = transformers.CONFIG_MAPPING[kind].from_dict(content)
    # A config can ask for kernels that are fetched from the hub.
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None
    return config


@contextmanager
def blaming(content: Mapping[str, Any], file: str) -> Iterator[None]:
    """Around transformers' code that reads the config, which raises many kinds and seldom names the file."""
    try:
        yield
    except ShardwiseError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        suspects = [f'"{key}": {json.dumps(value, default=str)[:60]}' for key, value in _suspects(content, str(error))]
        remedy = f"Check {' and '.join(suspects[:3])}." if suspects else "Correct the file."
        raise ModelError(f"Cannot build the model that {file} describes ({cause}). {remedy}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _suspects(content: Mapping[str, Any], message: str) -> list[tuple[str, Any]]:
    """The keys that the message names; else those whose values it quotes; else sizes that cannot be."""
    entries = [(key, value) for key, value in _flattened(content) if not key.endswith("model_type")]
    words = set(re.findall(r"-?\w+(?:[.-]\w+)*", message))

    def is_impossible(key: str, value: Any) -> bool:
        return _SIZE.fullmatch(key.rpartition(".")[2]) is not None and isinstance(value, int) and value < 1

    return (
        [(key, value) for key, value in entries if key.rpartition(".")[2] in words]
        or [(key, value) for key, value in entries if isinstance(value, str) and value in words]
        or [(key, value) for key, value in entries if is_impossible(key, value)]
        or [(key, value) for key, value in entries if type(value) in (int, float) and str(value) in words]
        or [(key, value) for key, value in entries if key.endswith("_token_id") and "padding_idx" in message.lower()]
    )


def _flattened(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
