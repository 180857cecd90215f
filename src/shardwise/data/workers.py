"""Tokenizes a corpus on all cores, in order and in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice

import numpy as np
import psutil

from shardwise.data.census import Census
from shardwise.data.columns import Columns
from shardwise.data.corpus import Corpus
from shardwise.data.documents import document_of
from shardwise.data.encoding import Encoder, TextPiece
from shardwise.data.marks import Marked
from shardwise.data.readers.files import Prose
from shardwise.data.readers.rows import Row
from shardwise.errors import DataError

TASK_CHARS = 1 << 18
_TASKS_ALONE = 4  # so little is done before workers would be up
_MOST_WORKERS = 32  # one process reads for all
_PARSED_ROW_CHARS = 1 << 11  # a guess

Task = list[Row | TextPiece]
_inherited: tuple[Encoder, Columns]


def tokenize(
    corpus: Corpus, encoder: Encoder, census: Census, advance: Callable[[int], None], alone: bool = False
) -> Generator[Marked, None, None]:
    """The corpus's marked tokens, in parts that may end anywhere. `advance` is told of the bytes that were read."""
    tasks = _tasks(corpus, encoder, advance, 1 if alone else TASK_CHARS)
    cores = len(psutil.Process().cpu_affinity()) if hasattr(psutil.Process, "cpu_affinity") else os.cpu_count() or 1
    own = islice(tasks, None if alone or cores == 1 else _TASKS_ALONE)
    results = (_run(task, encoder, corpus.columns) for task in own)
    for tokens, counted in chain(results, _on_workers(tasks, encoder, corpus.columns, min(cores, _MOST_WORKERS))):
        census.add(counted)
        yield tokens


def _tasks(corpus: Corpus, encoder: Encoder, advance: Callable[[int], None], most: int) -> Iterator[Task]:
    task, chars = Task(), 0
    for item in corpus.read(advance):
        for part in encoder.pieces(item.fragments) if isinstance(item, Prose) else [item]:
            task.append(part)
            is_piece = isinstance(part, TextPiece)
            chars += len(part.text) if is_piece else _PARSED_ROW_CHARS if part.is_parsed else len(part.content)  # type: ignore[union-attr]
            if chars >= most:
                yield task
                task, chars = [], 0
    if task:
        yield task


def _run(task: Task, encoder: Encoder, columns: Columns) -> tuple[Marked, Census]:
    runs, census = [np.empty(0, np.uint32)], Census()
    for part in task:
        if isinstance(part, TextPiece):
            runs.append(encoder.encode_piece(part, census))
        elif document := document_of(part, columns, census):
            runs += encoder.encode(document, census)
    return np.concatenate(runs), census


def _on_workers(
    tasks: Iterator[Task], encoder: Encoder, columns: Columns, size: int
) -> Iterator[tuple[Marked, Census]]:
    if (first := next(tasks, None)) is None:
        return
    # Forked, they have the tokenizer at once, and share its memory.
    pool = ProcessPoolExecutor(size, multiprocessing.get_context("fork"), _begin, (encoder, columns))
    pending: deque[Future[tuple[Marked, Census]]] = deque()
    try:
        for task in chain([first], tasks):
            pending.append(pool.submit(_run_inherited, task))
            if len(pending) > 2 * size:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool as error:
        raise DataError("a process that tokenizes was killed, perhaps for lack of memory. Run it again.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(encoder: Encoder, columns: Columns) -> None:
    global _inherited
    _inherited = encoder, columns
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.set_wakeup_fd(-1)  # the parent's, which would count each worker's signal as one more
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_inherited(task: Task) -> tuple[Marked, Census]:
    return _run(task, *_inherited)
