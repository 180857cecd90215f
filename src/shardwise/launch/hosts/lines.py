"""The lines of the launcher's small files."""

from collections.abc import Iterator
from pathlib import Path

from shardwise.config.reader import _decode
from shardwise.errors import ConfigError

_MAX_BYTES = 1 << 20


def read_lines(path: Path) -> Iterator[tuple[str, str]]:
    """(where it is, text) for each line that is not blank or a comment. A pipe will do, as from `<(...)`."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > _MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MB, so it is not a list of hosts or variables. Check the path.")
    for number, line in enumerate(_decode(data, str(path)).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if (text := line.strip()) and not text.startswith("#"):
            yield f"{path}, line {number}", text
