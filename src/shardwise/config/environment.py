"""What environment variables set: time limits, the cache, and whether the job is elastic."""

import math
import os
from pathlib import Path

from shardwise.errors import ConfigError


def seconds_from(name: str, default: float) -> float:
    text = os.environ.get(name)
    try:
        seconds = float(text or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise ConfigError(f"{name} is {text!r}. Give a positive number of seconds.")
    return seconds


def host_timeout_seconds() -> float:
    """How long a host may be silent before it counts as lost."""
    return seconds_from("SHARDWISE_HOST_TIMEOUT", 60.0)


def stop_timeout_seconds() -> float:
    """How long a job may take to stop after a signal."""
    return seconds_from("SHARDWISE_STOP_TIMEOUT", 300.0)


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardwise")
    return Path(os.path.expanduser(os.environ.get("SHARDWISE_CACHE") or usual)).absolute()


def is_elastic() -> bool:
    """Whether the launcher starts the job again after a failure, perhaps on other ranks.

    torchrun's count of restarts cannot tell which attempt this is: it stays 0 when the hosts change.
    """
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "").strip("0") != ""
