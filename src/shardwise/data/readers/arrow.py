"""Parquet and Arrow files, a batch of rows at a time."""

from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardwise.data.columns import Columns
from shardwise.data.readers.rows import MAX_ROW_CHARS, Row, column_key, parse_json, too_long
from shardwise.errors import DataError

_ROWS_AT_ONCE = 128
Restore = Callable[[Any, str], Any]


def read_arrow(file: BinaryIO, name: str, columns: Columns, is_parquet: bool) -> Iterator[Row]:
    number = 0
    try:
        schema, batches = _parquet(file, columns) if is_parquet else _ipc(file)
        if not columns.form_of(keys := list(map(column_key, schema.names))):
            raise columns.unknown(name, keys)
        read = {field.name: _restorer(field.type) for field in schema if columns.reads(column_key(field.name))}
        for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                part = batch.slice(start, _ROWS_AT_ONCE).select(list(read))
                if part.nbytes > 4 * MAX_ROW_CHARS:
                    sizes = (part.slice(index, 1).nbytes for index in range(len(part)))
                    if long := [index for index, size in enumerate(sizes, 1) if size > 4 * MAX_ROW_CHARS]:
                        raise too_long(f"{name}, row {number + long[0]}")
                for values in part.to_pylist():
                    place = f"{name}, row {(number := number + 1)}"
                    row = {key: restore(values[key], place) for key, restore in read.items()}
                    yield Row(place, dict.fromkeys(schema.names) | row)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        kind, where = "Parquet" if is_parquet else "Arrow", f" after row {number}" * bool(number)
        raise DataError(f"cannot read {name} as {kind}{where}: {error}. Fetch or save it again.") from error


def _parquet(file: BinaryIO, columns: Columns) -> tuple[Any, Iterator[Any]]:
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)
    names = [name for name in table.schema_arrow.names if columns.reads(column_key(name))]
    return table.schema_arrow, table.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False)


def _ipc(file: BinaryIO) -> tuple[Any, Iterator[Any]]:
    """`datasets` saves the stream format, and most others the file format."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return (stream := pa.ipc.open_stream(file)).schema, iter(stream)
    table = pa.ipc.open_file(file)
    return table.schema, map(table.get_batch, range(table.num_record_batches))


def _restorer(kind: Any) -> Restore:
    """From a column's Python values back to the JSON that they were.

    A struct has the fields of all rows, with nulls for those that a row lacks, which a template would print.
    """
    if isinstance(kind, pa.JsonType):
        return lambda value, place: value and parse_json(value, place)
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda value, place: (
            value and {key: fields[key](each, place) for key, each in value.items() if each is not None}
        )
    if pa.types.is_map(kind):
        item = _restorer(kind.item_type)
        return lambda value, place: None if value is None else {key: item(each, place) for key, each in value}
    if pa.types.is_nested(kind) and (inner := getattr(kind, "value_type", None)) and not pa.types.is_integer(inner):
        item = _restorer(inner)
        return lambda value, place: value and [item(each, place) for each in value]
    if pa.types.is_temporal(kind):  # a reader of JSON took a string for a date
        return lambda value, _: value and value.isoformat() if hasattr(value, "isoformat") else value
    return lambda value, _: value
