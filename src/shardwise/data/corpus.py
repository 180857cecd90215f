"""The data that a command is given, read in order."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO

from shardwise.data.census import Census
from shardwise.data.columns import Columns
from shardwise.data.documents import Document, Text, document_of
from shardwise.data.readers.files import Prose, read_file
from shardwise.data.readers.rows import Row
from shardwise.data.sources import DataFile, Name, find_files
from shardwise.errors import DataError

_GLANCE = 100  # rows, or lines of plain text


@dataclass(frozen=True)
class Corpus:
    name: str
    files: tuple[DataFile, ...]
    columns: Columns = field(default_factory=Columns)

    @staticmethod
    def find(
        names: Name | Sequence[Name],
        columns: str | None = None,
        held_out: bool = False,
        say: Callable[[str], None] = lambda _: None,
    ) -> "Corpus":
        """Raises the faults that a glance at the data shows, in a time that does not grow with it."""
        names = names if isinstance(names, list | tuple) else [names]  # type: ignore[list-item]
        named = Columns.parse(columns)
        corpus = Corpus(", ".join(map(str, names)), tuple(find_files(names, held_out, say)), named)
        for file in corpus.files:
            with _opened(file):
                pass
        for item in islice(corpus.read(), _GLANCE):
            if isinstance(item, Prose):
                deque(islice(item.fragments, _GLANCE), maxlen=0)
                break
            document_of(item, named, Census())
        return corpus

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in self.files)

    def read(self, advance: Callable[[int], None] = lambda _: None) -> Iterator[Row | Prose]:
        """`advance` is told of the bytes that were read."""
        found = False
        for file in self.files:
            with _opened(file) as raw:
                done = 0

                def tell(raw: BinaryIO = raw) -> None:
                    nonlocal done
                    advance(-done + (done := done if raw.closed else raw.tell()))

                for item in read_file(raw, file.name, self.columns):
                    found = True
                    yield Prose(_telling(item, tell)) if isinstance(item, Prose) else item
                    tell()
        if not found:
            raise self.empty()

    def documents(self, census: Census) -> Iterator[Document]:
        found = False
        for item in self.read():
            if document := Text(item.fragments) if isinstance(item, Prose) else document_of(item, self.columns, census):
                found = True
                yield document
        if not found:
            raise self.empty()

    def empty(self) -> DataError:
        return DataError(f"{self.name} is empty, or has nothing to learn in any row. Give a file with some text in it.")


def _telling(prose: Prose, tell: Callable[[], None]) -> Iterator[str]:
    for number, fragment in enumerate(prose.fragments):
        if not number % 64:
            tell()
        yield fragment


@contextmanager
def _opened(file: DataFile) -> Iterator[BinaryIO]:
    try:
        raw = file.path.open("rb")
    except OSError as error:
        raise DataError(f"cannot read the data file {file.name}: {error.strerror}. Check the path.") from error
    with raw:
        yield raw
