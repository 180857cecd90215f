"""JSON Lines, and JSON that is a list of rows, in bounded memory."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from shardwise.data.readers.rows import MAX_ROW_CHARS, Row, too_long
from shardwise.data.readers.textfile import FRAGMENT_CHARS, whole_lines
from shardwise.errors import DataError

_LIST = re.compile(r'\s*(\{\s*"(?:data|rows|records|examples|instances|train)"\s*:\s*)?\[(?=\s*[{\]])')
_INDENTED = re.compile(r"\s*\{[ \t]*\n")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)


def read_json(head: str, fragments: Iterable[tuple[int, str]], name: str) -> Iterator[Row]:
    """`head` is the beginning of the file's text."""
    opening = _LIST.match(head)
    if (opening and not (opening[1] and ".jsonl" in name.lower())) or _INDENTED.match(head):
        return _Values(fragments, name).rows()
    lines = whole_lines(fragments, name)
    return (Row(f"{name}, line {number}", line.rstrip(), False) for number, line in lines if not line.isspace())


class _Values:
    """Reads values that may span lines, or share one."""

    def __init__(self, fragments: Iterable[tuple[int, str]], name: str) -> None:
        self._fragments, self._name = (fragment for _, fragment in fragments), name
        self._text, self._at, self._line, self._count = "", 0, 1, 0

    def rows(self) -> Iterator[Row]:
        while self._peek():
            self._hold(256)
            if not (opening := _LIST.match(self._text, self._at)):
                yield self._row()
                continue
            self._skip_to(opening.end())
            while self._peek() != "]":
                yield self._row()
                if self._peek() != "]":
                    self._expect(",")
            for closing in "]}" if opening[1] else "]":
                self._expect(closing)

    def _row(self) -> Row:
        self._count += 1
        place = f"{self._name}, line {self._line} (row {self._count})"
        while True:
            held = len(self._text) - self._at
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # Where the text that is held ends, the rest may yet mend it.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and held > MAX_ROW_CHARS:
                    raise too_long(place) from None
                ahead = error.pos - self._at
                if not is_cut or not self._hold(min(2 * held, MAX_ROW_CHARS) + 1):
                    self._skip_to(self._at + ahead)
                    raise self._fault(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(str(error)) from None
            else:
                self._skip_to(end)
                return Row(place, value)

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise self._fault(f"Expecting '{mark}'")
        self._at += 1

    def _peek(self) -> str:
        """The next character that is no space; empty at the end."""
        while True:
            self._skip_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._hold(1):
                return self._text[self._at : self._at + 1]

    def _hold(self, chars: int) -> bool:
        """Reads on until so many characters lie ahead. False if none were added."""
        if (held := len(self._text) - self._at) >= chars:
            return False
        added = []
        for fragment in self._fragments:
            added.append(fragment)
            if (held := held + len(fragment)) >= chars + FRAGMENT_CHARS:
                break
        self._text, self._at = "".join(chain([self._text[self._at :]], added)), 0
        return bool(added)

    def _skip_to(self, end: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, end), end

    def _fault(self, cause: str) -> DataError:
        return DataError(f"{self._name}, line {self._line}: not valid JSON ({cause}). Mend or remove the row.")
