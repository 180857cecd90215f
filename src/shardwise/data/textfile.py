"""A text file's lines, whatever its Unicode encoding and line ends, in bounded memory."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import DataError

FRAGMENT_CHARS = 1 << 16
_CONTAINERS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "Parquet",
    b"%PDF-": "PDF",
}
_NOT_TEXT = re.compile("[\x00\u0a00\udfff]")  # no character has the second: it is a line end in the other byte order

# Bad bytes become a character that no valid file holds, so that the error can name their line.
codecs.register_error("shardwise.mark", lambda error: ("\udfff", error.end))  # type: ignore[attr-defined]


def read_fragments(path: Path) -> Iterator[tuple[int, str]]:
    """Yield (line number, text). A long line comes in several fragments; each line's last one ends with a newline."""
    try:
        if path.is_dir():
            raise DataError(f"{path} is a folder. Give one plain text or JSON Lines file.")
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is not a regular file, and data is read twice. Save it to a file first.")
        with path.open(encoding="utf-8") as file:
            yield from _fragments(path, file)
    except OSError as error:
        raise DataError(f"cannot read the data file {path}: {error.strerror}. Check the path.") from error


def read_piped_lines(stream: io.TextIOWrapper, name: str) -> Iterator[str]:
    """Whole lines as they arrive, each with a newline, from a stream that has not been read yet."""
    line = ""
    for _, fragment in _fragments(name, stream):
        line += fragment
        if line.endswith("\n"):
            yield line
            line = ""


def _fragments(path: Path | str, file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    head = file.buffer.peek() if isinstance(file.buffer, io.BufferedReader) else b""
    if kind := next((kind for magic, kind in _CONTAINERS.items() if head.startswith(magic)), None):
        raise DataError(f"{path} is a binary {kind} file. Unpack or convert it to plain text or JSON Lines.")
    file.reconfigure(encoding=json.detect_encoding(head), errors="shardwise.mark", newline=None)
    line, at_start = 1, True
    while fragment := file.readline(FRAGMENT_CHARS):
        if bad := _NOT_TEXT.search(fragment):
            cause = "a NUL byte" if bad[0] == "\0" else f"invalid {file.encoding.upper().removesuffix('-SIG')}"
            raise DataError(
                f"{path}, line {line}: the file holds {cause}, so it is binary, damaged or in another encoding. "
                "Save it as UTF-8 text."
            )
        # Files that were joined carry byte-order marks past their first line.
        yield line, fragment.removeprefix("\ufeff") if at_start else fragment
        at_start = fragment.endswith("\n")
        line += at_start
    if not at_start:
        yield line, "\n"
