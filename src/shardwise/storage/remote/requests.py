"""Calls of an object store's client: each has a time-out, is repeated through an outage, and fails without secrets."""

import errno
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import fsspec

from shardwise.config.environment import seconds_from
from shardwise.errors import CheckpointError

T = TypeVar("T")
_SECRET_NAME = re.compile(r"key|secret|token|password|credential|connection_string", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?[^\s\"']+")
_SHORTEST_SECRET = 8
_LONGEST_NAP = _CLEANING_SECONDS = 10.0
_longest = ContextVar("longest", default=float("inf"))
logger = logging.getLogger("shardwise")


class StoreError(CheckpointError):
    """The store refused, or did not answer. That says nothing of the object, so it is neither missing nor damaged."""


def store_timeout_seconds() -> float:
    """How long a request may take, and for how long one that fails is repeated."""
    return min(seconds_from("SHARDWISE_STORE_TIMEOUT", 120.0), _longest.get())


@contextmanager
def briefly() -> Iterator[None]:
    """For cleaning up after a failure, which is likely to fail too, and which a later save can finish."""
    token = _longest.set(_CLEANING_SECONDS)
    try:
        yield
    finally:
        _longest.reset(token)


def in_time(call: Callable[[], T]) -> T:
    """On a thread that can be left behind, since a client may wait for ever on a socket that takes no more bytes."""
    results, errors = list[T](), list[Exception]()

    def run() -> None:
        try:
            results.append(call())
        except Exception as error:
            errors.append(error)

    (thread := threading.Thread(target=run, name="shardwise-request", daemon=True)).start()
    thread.join(store_timeout_seconds())
    if results:
        return results[0]
    raise errors[0] if errors else TimeoutError()


def persistently(action: str, call: Callable[[], T], expected: tuple[type[Exception], ...] = ()) -> T:
    """`action` is such as "read s3://bucket/name". The `expected` errors are answers, and pass through."""
    limit, nap, since = store_timeout_seconds(), 0.1, None
    while True:
        try:
            return call()
        except expected:
            raise
        except Exception as error:  # each client has its own kinds
            cause, remedy = _describe(error), _remedy_for(error)
            waited = limit if isinstance(error, TimeoutError) and not error.args else 0  # our own time-out
        # Raised out here, so that the client's own error, which may hold a secret, is not chained to ours.
        if remedy is not None:
            raise StoreError(f"Cannot {action}: {cause}. {remedy}")
        first, since = since is None, since or time.monotonic() - waited
        if time.monotonic() + nap - since > limit:
            raise StoreError(
                f"Cannot {action}, after trying for {limit:g} s: {cause}. Check the store, its endpoint and the "
                "network. To wait longer, raise SHARDWISE_STORE_TIMEOUT (in seconds)."
            )
        if first:
            logger.warning("Cannot %s: %s. Trying again for up to %g s.", action, cause, limit)
        time.sleep(nap)
        nap = min(2 * nap, _LONGEST_NAP)


def _remedy_for(error: Exception) -> str | None:
    """None if waiting may help."""
    kind = type(error).__name__
    if isinstance(error, PermissionError) or "Credential" in kind:
        return "Check the credentials in the environment, and that they may list, read, write and delete there."
    if isinstance(error, FileNotFoundError):
        return "Check the URL and the endpoint, and create the bucket if it is new."
    rejected = isinstance(error, OSError) and error.errno in (errno.EINVAL, errno.ENOSYS, errno.EPERM, errno.ENOSPC)
    if rejected or isinstance(error, ValueError | TypeError | RuntimeError | MemoryError) or "Validation" in kind:
        return "Check the URL, and the store's settings and quota."
    return None


def _describe(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "the store does not answer"
    text = _SECRET_IN_URL.sub("", str(getattr(error, "strerror", None) or error) or type(error).__name__)
    for secret in sorted(_secrets_in({**os.environ, **fsspec.config.conf}), key=len, reverse=True):
        text = text.replace(secret, "***")
    return " ".join(text.split())[:300].rstrip(".")


def _secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            yield value
