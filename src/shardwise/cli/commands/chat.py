"""`shardwise generate` with no prompt: a conversation on standard input."""

import io
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.data.readers.textfile import read_piped_lines
from shardwise.errors import ConfigError
from shardwise.launch.events import Job, Output, Report
from shardwise.recipes.generate.request import GenerateRequest

if TYPE_CHECKING:
    from shardwise.recipes.generate.job import Generate

_CLEAR = "/clear"
_HELP = f"Ctrl-C stops a reply, {_CLEAR} starts a new conversation, and Ctrl-D leaves."


@dataclass(frozen=True)
class ChatRequest:
    request: GenerateRequest

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        if sys.stdin is None:
            raise ConfigError("There is no standard input to chat on. Give --prompt.")
        return partial(_chat, self.request.prepare(ranks, scratch, report))


def _chat(job: "Generate", report: Report) -> dict[str, Any]:
    from shardwise.infer.generate import PrefixCache
    from shardwise.recipes.generate.job import ContextFull, Writer

    def show(piece: str) -> None:
        if job.request.streams:
            report(Output(piece))

    writer, kept, is_typed = Writer(job, report), PrefixCache(), sys.stdin.isatty()
    turns, calls, interrupted = list[str](), [], threading.Event()
    if not job.has_template and not job.request.raw:
        _tell(f"{job.request.model} has no chat template, so it continues the text that your lines add to.", report)
    for line in _typed_lines(report) if is_typed else _piped_lines():
        if line.strip() == _CLEAR:
            turns.clear()
            continue
        interrupted.clear()
        prompt = job.encode([*turns, line])
        try:
            with _on_ctrl_c(lambda *_: interrupted.set()) if is_typed else nullcontext():
                replies = writer.write([prompt], show, kept, interrupted.is_set if is_typed else None)
        except ContextFull as error:
            message = str(error)
            if turns:
                message = f"The model's context is full, at {len(prompt):,} tokens. A line {_CLEAR} starts anew."
            if not is_typed:
                raise ConfigError(message) from None
            _tell(message, report)
            continue
        show("\n")
        if not interrupted.is_set() and (note := writer.why_cut(replies)):
            _tell(note, report)
        turns += line, replies.texts[0]
        calls.append(replies)
    return writer.result(calls)


def _piped_lines() -> Iterator[str]:
    lines = read_piped_lines(sys.stdin, "standard input") if isinstance(sys.stdin, io.TextIOWrapper) else sys.stdin
    return (line.removesuffix("\n") for line in lines if line.strip())


def _typed_lines(report: Report) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if on_screen := sys.stdout.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and a history)
    _tell(_HELP, report)
    while True:
        try:
            with _on_ctrl_c(signal.default_int_handler):
                if not on_screen:
                    report(Output("> ", is_aside=True))
                line = input("> " if on_screen else "")
        except EOFError:
            return _tell("", report)
        except KeyboardInterrupt as stop:
            if type(stop) is not KeyboardInterrupt:  # another signal ends the job
                raise
            _tell(f"\n{_HELP}", report)
        else:
            if line.strip():
                yield line


@contextmanager
def _on_ctrl_c(handler: Any) -> Iterator[None]:
    """The job's watcher must not see this Ctrl-C, or a second one would end the process."""
    wakeup, outer = signal.set_wakeup_fd(-1), signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, outer)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)


def _tell(text: str, report: Report) -> None:
    report(Output(f"{text}\n", is_aside=True))
