"""What the supervisor and an agent tell each other.

The supervisor writes lines: the `Orders`, then empty ones to show that it lives, and perhaps a signal's number. When
they end, the agent kills its ranks. Its reports share ssh's error stream with the ranks' output, so each has a mark.
"""

import json
import os
import signal
from dataclasses import dataclass
from typing import Any

_MARK = b"\0shardwise:"


@dataclass(frozen=True)
class Orders:
    job: str
    command: list[str]  # `LOCAL_RANK` stands for that flag
    variables: dict[str, str]
    ranks: int
    host: str
    host_number: int
    hosts: int
    master_addr: str
    master_port: int  # 0: any free one
    elastic: list[int] | None  # the least and the most hosts
    max_restarts: int
    cores: list[int] | None  # to bind the ranks to; empty: all
    rank_logs: str | None
    host_timeout: float

    LOCAL_RANK = "\0"  # no real argument can hold it


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    secondhand: bool = False  # another host's agent told it
    apart: bool = False  # this host lost touch with the job, which may have gone on

    @staticmethod
    def of_rank(rank: int, host: str, code: int) -> "Outcome":
        if code > 0:
            return Outcome(code, f"rank {rank} on {host} exited with status {code}.")
        name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
        hint = " If nobody sent that, the host ran out of memory: see `shardwise plan`." * (name == "SIGKILL")
        return Outcome(128 - code, f"rank {rank} on {host} was killed by {name}.{hint}")

    @property
    def doubt(self) -> tuple[bool, ...]:
        """The least doubtful is the cause. A rank that loses a peer is stopped by its agent, or exits with 1."""
        return self.apart, self.secondhand, self.status == 128 + signal.SIGTERM, self.status == 1


def send_report(descriptor: int, kind: str, content: Any) -> None:
    os.write(descriptor, _MARK + json.dumps([kind, content]).encode() + b"\n")  # one short write is not torn apart


def split_reports(data: bytes) -> tuple[bytes, list[Any], bytes]:
    """Output to pass on, reports, and an end that may be the start of a report."""
    output, reports = b"", list[Any]()
    while True:
        before, mark, rest = data.partition(_MARK)
        if not mark:
            cut = data.rfind(b"\0", -len(_MARK))
            cut = cut if cut >= 0 and _MARK.startswith(data[cut:]) else len(data)
            return output + data[:cut], reports, data[cut:]
        output += before
        text, newline, data = rest.partition(b"\n")
        if not newline:
            return output, reports, mark + rest
        try:
            kind, content = json.loads(text)
            reports.append((kind, content))
        except (ValueError, TypeError):
            output += mark + text + newline
