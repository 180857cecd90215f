"""A row as its file has it."""

import json
from typing import Any, NamedTuple

from shardwise.errors import DataError

MAX_ROW_CHARS = 1 << 24


class Row(NamedTuple):
    place: str  # file and line
    content: Any  # a line of JSON that is not parsed yet, or what was read
    is_parsed: bool = True

    def value(self) -> Any:
        return self.content if self.is_parsed else parse_json(self.content, self.place)


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise DataError(f"{place}, column {error.colno}: not valid JSON ({error.msg}). Mend or remove it.") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place}: cannot read this JSON ({error}). Mend or remove it.") from error


def too_long(place: str) -> DataError:
    return DataError(
        f"{place}: this row has more than {MAX_ROW_CHARS:,} characters, which is the limit. Split it, or save a long "
        "text as a .txt file, which has no limit."
    )


def column_key(name: Any) -> str:
    """Spreadsheets' users capitalize and pad their headers."""
    return str(name).strip().casefold()
