"""What an agent is told, and what it answers."""

import signal
from dataclasses import dataclass

from shardwise.config.launchers import LOOPBACK

LOCAL_RANK = "\0"  # stands for that flag in a command; no real argument can hold it


@dataclass(frozen=True)
class Orders:
    job: str
    command: list[str]
    variables: dict[str, str]
    ranks: int
    host_timeout: float
    host: str = "localhost"
    host_number: int = 0
    hosts: int = 1
    master_addr: str = LOOPBACK
    master_port: int = 0  # 0: any free one
    elastic: list[int] | None = None  # the least and the most hosts
    max_restarts: int = 0
    cores: list[int] | None = None  # to bind the ranks to; empty: all
    rank_logs: str | None = None
    dismissal: int = signal.SIGTERM  # asks the other ranks to end when one has failed
    grace_seconds: float = 30  # from then until they are killed


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    secondhand: bool = False  # another host's agent told it
    apart: bool = False  # this host lost touch with the job, which may have gone on

    @property
    def doubt(self) -> tuple[bool, ...]:
        """The least doubtful is the cause. A rank that loses a peer is stopped by its agent, or exits with 1."""
        return self.apart, self.secondhand, self.status == 128 + signal.SIGTERM, self.status == 1
