"""Small text files of settings: configs, hostfiles and lists of variables."""

import io
import json
import os
from collections.abc import Iterator

from shardwise.errors import ConfigError

_MAX_BYTES = 1 << 20


def read_text(path: str | os.PathLike[str], kind: str) -> str:
    """In any encoding that JSON allows, with any line ends. A pipe will do, as from `<(...)`."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read the {kind} '{path}': {cause}. Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path}: the file is over 1 MiB, too large for a {kind}. Check the path.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        where = f"{path}, line {len(error.object[: error.start + 1].splitlines())}"
        raise ConfigError(f"{where}: this is not UTF-8 or UTF-16 text. Check the path, or save it as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path}: this is a binary file, not a {kind}. Check the path.")
    return text


def read_lines(path: os.PathLike[str], kind: str) -> Iterator[tuple[str, str]]:
    """(where it is, text) for each line that is not blank or a comment."""
    for number, line in enumerate(read_text(path, kind).split("\n"), 1):
        if (text := line.strip()) and not text.startswith("#"):
            yield f"{path}, line {number}", text
