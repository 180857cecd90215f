"""Why a job ended early, as the user is told it."""

import os
import signal
import tempfile
import traceback
from contextlib import suppress
from dataclasses import dataclass

from shardwise.errors import CheckpointError, ConfigError, DataError, ModelError, RankError, ShardwiseError

MISTAKE = 2


@dataclass
class JobFailed(Exception):
    message: str
    status: int = 1
    trace: str | None = None  # of an error that nobody meant to raise
    secondhand: bool = False  # it only tells of another rank's failure

    @staticmethod
    def from_error(error: Exception, rank: int | None = None) -> "JobFailed":
        if isinstance(error, JobFailed):
            return error
        if isinstance(error, ConfigError | DataError | ModelError):
            return JobFailed(str(error), MISTAKE)
        if isinstance(error, CheckpointError):  # all ranks raise it alike
            return JobFailed(str(error))
        who = "" if rank is None else f"rank {rank} failed: "
        if isinstance(error, ShardwiseError):
            return JobFailed(f"{who}{error}", secondhand=isinstance(error, RankError))
        message = f"{who}{type(error).__name__}: {error}"
        if isinstance(error, MemoryError) or any(s in str(error) for s in ("out of memory", "can't allocate memory")):
            return JobFailed(message if "shardwise plan" in message else f"{message}\n{_LESS_MEMORY}")
        return JobFailed(message, trace="".join(traceback.format_exception(error)))

    @staticmethod
    def from_exit(rank: int, code: int) -> "JobFailed":
        return JobFailed(f"rank {rank} {describe_exit(code, _LESS_MEMORY)}")

    def explain(self) -> str:
        """The message. A traceback goes to a file that it names."""
        if self.trace is not None:
            with suppress(OSError):
                handle, path = tempfile.mkstemp(prefix="shardwise-traceback-", suffix=".txt")
                with os.fdopen(handle, "w", encoding="utf-8", errors="backslashreplace") as file:
                    file.write(self.trace)
                return f"{self.message}\nThe traceback is in {path}"
        return f"{self.message}\n{self.trace}" if self.trace else self.message


def describe_exit(code: int, memory_advice: str) -> str:
    if code > 0:
        return f"exited with status {code}."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = f" If nobody sent that, the machine ran out of memory. {memory_advice}" if name == "SIGKILL" else ""
    return f"was killed by {name}.{hint}"


_LESS_MEMORY = (
    "A smaller --seq-len needs less. For training, `shardwise plan MODEL --ranks N --memory SIZE` finds settings "
    "that fit."
)
