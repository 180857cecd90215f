"""metrics.csv: a row for each step, and a column for each tag."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

from shardwise.train.trackers.journal import MetricsJournal

TABLE = "metrics.csv"


class CsvTracker:
    def __init__(self, folder: Path, done: int) -> None:
        self._columns = ["step"]
        self._row: dict[str, str] = {}  # the last one, to which a second call for its step adds
        self._row_start = self._end = 0
        self._cut(folder / TABLE, done)
        self._journal = MetricsJournal(folder, Path(TABLE))

    def log(self, step: int, values: dict[str, float]) -> None:
        with self._journal.tolerating():
            if os.fstat(self._journal.open().fileno()).st_size < self._end:  # it was removed, or emptied
                self._row, self._end = {}, 0
            new = [tag for tag in values if tag not in self._columns]
            if new or not self._end:
                self._widen(new)
            same = self._row.get("step") == str(step)
            row = (
                (self._row if same else {}) | {tag: repr(value) for tag, value in values.items()} | {"step": str(step)}
            )
            start, file = self._row_start if same else self._end, self._journal.open()
            self._row, self._end = {}, start
            file.truncate(start)  # which also takes away what a failed write has left
            line = _line(row.get(column, "") for column in self._columns)
            if file.write(line) == len(line):
                self._row, self._row_start, self._end = row, start, start + len(line)

    def close(self) -> None:
        self._journal.close()

    def _widen(self, tags: list[str]) -> None:
        with self._journal.rewriting() as (old, new):
            old.readline()
            new.write(_line([*self._columns, *tags]))
            row_start = new.tell()
            while old.tell() < self._end and (line := old.readline()):
                row_start = new.tell()
                new.write(line.rstrip(b"\r\n") + b"," * len(tags) + b"\n")
            end = new.tell()
        self._columns, self._row_start, self._end = [*self._columns, *tags], row_start, end

    def _cut(self, path: Path, done: int) -> None:
        """Keeps the whole rows up to step `done`."""
        with path.open("a+b") as file:
            file.seek(0)
            header = file.readline()
            if header and _cells(header)[:1] != ["step"]:
                raise FileExistsError(f"{path} is another program's, so it is left alone")
            if done and header.endswith(b"\n"):
                self._columns, self._end = _cells(header), len(header)
                for line in file:
                    cells = _cells(line)
                    if not (line.endswith(b"\n") and cells and cells[0].isdecimal() and int(cells[0]) <= done):
                        break
                    self._row = dict(zip(self._columns, cells, strict=False))
                    self._row_start, self._end = self._end, self._end + len(line)
            file.truncate(self._end)


def _line(cells: Iterable[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()


def _cells(line: bytes) -> list[str]:
    return next(csv.reader([line.decode("utf-8-sig", "replace")]))  # a spreadsheet may have saved it
