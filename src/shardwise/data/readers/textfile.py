"""A text file's lines, whatever its Unicode encoding and line ends, in bounded memory."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from shardwise.data.readers.rows import MAX_ROW_CHARS, too_long
from shardwise.errors import DataError

FRAGMENT_CHARS = 1 << 16
_CONTAINERS = {
    b"\x1f\x8b": "gzip file. Add .gz to its name",
    b"\x28\xb5\x2f\xfd": "zstd file. Add .zst to its name",
    b"\xfd7zXZ": "xz file. Add .xz to its name",
    b"PAR1\x15": "Parquet file. Add .parquet to its name",
    b"PK\x03\x04": "zip file. Unpack it or, if it is a workbook, save it as CSV",
    b"%PDF-": "PDF file. Convert it to text",
}
_NOT_TEXT = re.compile("[\x00\u0a00\udfff]")  # no character has the second: it is a line end in the other byte order

# Bad bytes become a character that no valid file holds, so that the error can name their line.
codecs.register_error("shardwise.mark", lambda error: ("\udfff", error.end))  # type: ignore[attr-defined]


def read_fragments(file: BinaryIO, name: str) -> Iterator[tuple[int, str]]:
    """Yield (line number, text). A long line comes in several fragments; each line's last one ends with a newline."""
    return _fragments(name, io.TextIOWrapper(file, encoding="utf-8"))


def whole_lines(fragments: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[int, str]]:
    line = ""
    for number, fragment in fragments:
        if len(line := line + fragment) > MAX_ROW_CHARS:
            raise too_long(f"{name}, line {number}")
        if line.endswith("\n"):
            yield number, line
            line = ""


def read_piped_lines(stream: io.TextIOWrapper, name: str) -> Iterator[str]:
    """Whole lines as they arrive, each with a newline, from a stream that has not been read yet."""
    return (line for _, line in whole_lines(_fragments(name, stream), name))


def _fragments(path: str, file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    head = file.buffer.peek() if isinstance(file.buffer, io.BufferedReader) else b""
    if kind := next((kind for magic, kind in _CONTAINERS.items() if head.startswith(magic)), None):
        raise DataError(f"{path} is a binary {kind}.")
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
