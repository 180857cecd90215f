"""A config's source (a dict, an Hjson file or base64 text) as a plain mapping that knows where its keys stand."""

import base64
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import hjson

from shardwise.config.text import read_text
from shardwise.errors import ConfigError

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

_MAX_DEPTH = 32
_BASE64 = re.compile(r"[A-Za-z0-9_+/-]+={0,2}")


@dataclass(frozen=True)
class Document:
    """A raw config, what to call it in a message, and the line of each dotted key."""

    values: dict[str, Any]
    name: str = "Config"
    lines: Mapping[str, int] = field(default_factory=dict)

    def error(self, key: str | None, message: str) -> ConfigError:
        """An error that points at `key`, or at the nearest block around it that was written down."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return _error(self.name, self.lines[key] if key else None, message)


def read_config(source: ConfigSource) -> dict[str, Any]:
    """The config as it was written, not yet validated. The result is the caller's to change."""
    return read_document(source).values


def read_document(source: ConfigSource, example: str = '{"train_batch_size": 8}') -> Document:
    if isinstance(source, Mapping):
        return Document(_copy(source))
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A config is a dict or the path of a JSON file, not {type(source).__name__}.")
    path = os.path.expanduser(source)
    if isinstance(source, str) and not os.path.exists(path):
        if (text := _from_base64(source)) is not None:
            return _parse(text, "Base64 config", example)
        if source.lstrip().startswith("{"):
            raise ConfigError("The config is JSON text, not a path. Pass json.loads() of it, or save it to a file.")
    return _parse(read_text(path, "config file"), path, example)


def _error(name: str, line: int | None, message: str) -> ConfigError:
    return ConfigError(f"{name}: {message}" if line is None else f"{name}, line {line}: {message}")


def _copy(value: Any, depth: int = 0) -> Any:
    """Copies the containers only: a config made in Python may hold a process group or a function."""
    if depth > _MAX_DEPTH:
        raise ConfigError(f"The config is nested more than {_MAX_DEPTH} deep. Check that it does not contain itself.")
    if isinstance(value, Mapping):
        return {key: _copy(item, depth + 1) for key, item in value.items()}
    return [_copy(item, depth + 1) for item in value] if isinstance(value, list) else value


def _from_base64(text: str) -> str | None:
    if not _BASE64.fullmatch(text):
        return None
    try:
        decoded = base64.urlsafe_b64decode(text + "==").decode()
    except ValueError:
        return None
    return re.sub(r"\r\n?", "\n", decoded) if decoded.lstrip().startswith("{") else None


class _Block(dict[str, Any]):
    """A parsed object, with the offset of each value in the text."""

    offsets: dict[str, int]


def _decoder(name: str) -> hjson.HjsonDecoder:
    """Hjson's decoder, made to note positions and to refuse a key given twice (it would keep the last)."""
    decoder = hjson.HjsonDecoder(object_pairs_hook=list)
    parse_pairs = decoder.parse_object

    def parse_object(state: tuple[str, int], encoding: str, strict: bool, scan: Callable[..., Any], *rest: Any) -> Any:
        starts = []

        def scan_value(text: str, start: int) -> Any:
            starts.append(start)
            return scan(text, start)

        pairs, end = parse_pairs(state, encoding, strict, scan_value, *rest)
        block = _Block()
        block.offsets = {}
        for (key, value), start in zip(pairs, starts, strict=True):
            if key in block:
                first, second = _line(state[0], block.offsets[key]), _line(state[0], start)
                raise _error(name, second, f"the key '{key}' is given twice (first on line {first}). Keep one.")
            block[key], block.offsets[key] = value, start
        return block, end

    decoder.parse_object = parse_object
    decoder.scan_once, decoder.scan_object_once = hjson.decoder.make_scanner(decoder)
    return decoder


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _lines(block: _Block, text: str, prefix: str = "") -> dict[str, int]:
    lines, line, previous = {}, 1, 0
    for key, value in block.items():
        line += text.count("\n", previous, block.offsets[key])
        previous = block.offsets[key]
        lines[prefix + key] = line
        if isinstance(value, _Block):
            lines |= _lines(value, text, f"{prefix}{key}.")
    return lines


def _parse(text: str, name: str, example: str) -> Document:
    try:
        root = _decoder(name).decode(text)
    except hjson.HjsonDecodeError as error:
        if not text[error.pos :].strip():
            message = "the text ends too early. Look for a missing bracket, or for a value that needs quotes."
            raise _error(name, _line(text, len(text.rstrip())), message) from None
        cause = error.msg.replace(" %r", "").removesuffix(" at").removesuffix(" starting")
        raise _error(name, error.lineno, f"this is not valid JSON or Hjson. {cause}, column {error.colno}.") from None
    except ConfigError:
        raise
    except IndexError:  # how hjson meets the end of the text inside these
        raise _error(name, None, "a /* comment or a ''' string is never closed. Close it.") from None
    except (OverflowError, ValueError):
        raise _error(name, None, "a number is too large. Check the exponents.") from None
    except RecursionError:
        raise _error(name, None, "the brackets are nested too deeply for a config. Check the path.") from None
    if not isinstance(root, _Block) or not root:
        problem = "is empty" if root == {} else "is not a JSON object"
        raise _error(name, None, f"the config {problem}. The least is {example}.")
    return Document(_copy(root), name, _lines(root, text))
