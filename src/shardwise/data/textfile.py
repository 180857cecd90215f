"""A text file's lines, whatever its Unicode encoding and line ends, in bounded memory."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path

from shardwise.errors import DataError

FRAGMENT_CHARS = 1 << 16
_SAMPLE_BYTES = 4096
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTAINERS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "Parquet",
    b"%PDF-": "PDF",
}
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_NOT_TEXT = re.compile("[\x00\udfff]")

# Bad bytes become a character that no valid file holds, so that the error can name their line.
codecs.register_error("shardwise.mark", lambda error: ("\udfff", error.end))  # type: ignore[attr-defined]


def read_fragments(path: Path) -> Iterator[tuple[int, str]]:
    """Yield (line number, text). A long line comes in several fragments; each line's last one ends with a newline."""
    try:
        if path.is_dir():
            raise DataError(f"{path} is a folder. Give one plain text or JSON Lines file.")
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is not a regular file, and data is read twice. Save it to a file first.")
        with path.open("rb") as raw:
            encoding = _detect_encoding(path, raw.read(_SAMPLE_BYTES))
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding, errors="shardwise.mark") as file:
                yield from _checked_fragments(path, file)
    except OSError as error:
        raise DataError(f"cannot read the data file {path}: {error.strerror}. Check the path.") from error


def read_piped_lines(stream: io.TextIOWrapper, name: str) -> Iterator[str]:
    """Whole lines as they arrive, each with a newline, from a stream that has not been read yet."""
    sample = stream.buffer.peek()[:_SAMPLE_BYTES] if isinstance(stream.buffer, io.BufferedReader) else b""
    stream.reconfigure(encoding=_detect_encoding(name, sample), errors="shardwise.mark", newline=None)
    line = ""
    for _, fragment in _checked_fragments(name, stream):
        line += fragment
        if line.endswith("\n"):
            yield line
            line = ""


def _checked_fragments(path: Path | str, file: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    line, at_start = 1, True
    while fragment := file.readline(FRAGMENT_CHARS):
        if bad := _NOT_TEXT.search(fragment):
            cause = "a NUL byte, so it is binary or damaged" if bad[0] == "\0" else f"invalid {file.encoding.upper()}"
            raise DataError(f"{path}, line {line}: the file holds {cause}. Save it as UTF-8 text.")
        # Files that were joined carry byte-order marks past their first line.
        yield line, fragment.removeprefix("\ufeff") if at_start else fragment
        at_start = fragment.endswith("\n")
        line += at_start
    if not at_start:
        yield line, "\n"


def _detect_encoding(path: Path | str, sample: bytes) -> str:
    for encoding in _WIDE_ENCODINGS:
        if sample.startswith("\ufeff".encode(encoding)):
            return encoding
    for magic, kind in _CONTAINERS.items():
        if sample.startswith(magic):
            raise DataError(f"{path} is a binary {kind} file. Unpack or convert it to plain text or JSON Lines.")
    if sample.count(0) > max(1, len(sample) // 20):
        # With no mark, a wide encoding shows in its many zero bytes, and in its spaces and line ends.
        readings = {encoding: sample.decode(encoding, "replace") for encoding in _WIDE_ENCODINGS}
        for encoding, text in readings.items():
            gaps = text.count(" ") + text.count("\n")
            if gaps * 200 > len(text) and "\ufffd" not in text[:-1] and not _CONTROL.search(text):
                return encoding
    if len(_CONTROL.findall(sample.decode("latin-1"))) > max(1, len(sample) // 20):
        raise DataError(f"{path} is a binary file. Give plain text or JSON Lines, saved as UTF-8.")
    return "utf-8"
