"""CSV and TSV, as spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from shardwise.data.columns import Columns
from shardwise.data.readers.rows import MAX_ROW_CHARS, Row, column_key, too_long
from shardwise.errors import DataError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # no line holds it
_LINES_ABOVE_HEADER = 30


def read_delimited(lines: Iterable[tuple[int, str]], name: str, columns: Columns) -> Iterator[Row]:
    """The header is the first line that names the columns of a known form. A narrower line above it is a title."""
    csv.field_size_limit(MAX_ROW_CHARS)
    top = list(islice(lines := iter(lines), _LINES_ABOVE_HEADER))
    above, separator, header = _find_header([line for _, line in top], name, columns)
    is_spaced = f"{separator} " in top[above - 1][1]  # or else a cell's first space is its own, as a completion's is
    rest = (line for _, line in chain(top[above:], lines))
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        place = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            raise DataError(
                f"{place}: the quotes of this row do not match ({error}). Put a cell that holds a quote in quotes, and "
                "double those inside it."
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(header) :]):
            raise DataError(
                f"{place}: this row has {len(cells)} cells, and the header {len(header)}. Put a cell that holds "
                f"{separator!r} in quotes."
            )
        keys = list(map(column_key, cells[: len(header)]))
        if any(keys) and keys != header:  # files that were joined repeat their header
            yield Row(place, dict(zip(header, chain(cells, [""] * len(header)), strict=False)))


def _find_header(lines: list[str], name: str, columns: Columns) -> tuple[int, str, list[str]]:
    """The number of its line, its separator and its names."""
    for number, line in enumerate(lines, 1):
        for separator in [each for each in _SEPARATORS if each in line] or _NO_SEPARATOR:
            header = _names(line, separator)
            if columns.form_of(header):
                # Under a line as wide, this is a row of data that happens to hold a word such as "text".
                above = (_names(each, separator) for each in lines[: number - 1] if not each.startswith("sep="))
                if wide := next((names for names in above if _filled(names) >= max(2, _filled(header))), None):
                    raise columns.unknown(name, wide)
                if twice := [key for key in header if columns.reads(key) and header.count(key) > 1]:
                    raise DataError(f'{name}, line {number}: two columns are named "{twice[0]}". Rename one.')
                while not header[-1]:
                    header.pop()
                return number, separator, header
    if not (filled := [line for line in lines if line.strip()]):
        raise DataError(f"{name} is empty. Give a file with some text in it.")
    guess = max((_names(line, separator) for line in filled[:2] for separator in _SEPARATORS), key=len)
    raise columns.unknown(name, guess)


def _filled(names: list[str]) -> int:
    return sum(map(bool, names))


def _names(line: str, separator: str) -> list[str]:
    return [column_key(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
