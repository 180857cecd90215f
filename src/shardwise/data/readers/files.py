"""Opens a data file by the format and the compression that its name gives."""

import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from shardwise.data.columns import Columns
from shardwise.data.readers.delimited import read_delimited
from shardwise.data.readers.jsonfile import read_json
from shardwise.data.readers.rows import Row
from shardwise.data.readers.textfile import FRAGMENT_CHARS, read_fragments, whole_lines
from shardwise.errors import DataError

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "delimited"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
_RECORD_START = re.compile(r'\s*\{\s*"[^"]*"\s*:')
_HEAD_CHARS = 256


@dataclass(frozen=True)
class Prose:
    """A file of plain text, in fragments of bounded size that can be read once."""

    fragments: Iterable[str]


def format_of(name: str) -> str | None:
    path = Path(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix)


def read_file(raw: BinaryIO, name: str, columns: Columns) -> Iterator[Row | Prose]:
    with _reading(name):
        if compression := _COMPRESSIONS.get(Path(name).suffix.lower()):
            from fsspec.compression import compr

            raw = BufferedReader(compr[compression](raw, mode="rb"), FRAGMENT_CHARS)
        kind = format_of(name)
        if kind in ("parquet", "arrow"):
            from shardwise.data.readers.arrow import read_arrow  # pyarrow is slow to import

            yield from read_arrow(raw, name, columns, kind == "parquet")
            return
        head, fragments = _with_head(read_fragments(raw, name))
        if kind == "delimited":
            yield from read_delimited(whole_lines(fragments, name), name, columns)
        elif kind == "json" or _RECORD_START.match(head):
            yield from read_json(head, fragments, name)
        elif head.strip():
            yield Prose(_texts(fragments, name))


def _texts(fragments: Iterable[tuple[int, str]], name: str) -> Iterator[str]:
    with _reading(name):
        yield from (fragment for _, fragment in fragments)


def _with_head(fragments: Iterator[tuple[int, str]]) -> tuple[str, Iterator[tuple[int, str]]]:
    """The first characters that are not blank, and all the fragments again."""
    taken, head = [], ""
    for fragment in fragments:
        taken.append(fragment)
        if len(head := (head + fragment[1]).lstrip()) >= _HEAD_CHARS:
            break
    return head, chain(taken, fragments)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_zstd = type(error).__name__ == "ZstdError"  # its module depends on the version of Python
        if not is_zstd and not isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError):
            raise
        raise DataError(f"cannot read {name}: {error}. Fetch or save it again.") from error
