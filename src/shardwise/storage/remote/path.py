"""A name in object storage, with those of `Path`'s methods that checkpoints need.

It is no `os.PathLike`, so nothing can take it for a name on this disk. What is not there raises `FileNotFoundError`,
and every other failure `StoreError`.
"""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import fsspec

from shardwise.errors import ShardwiseError
from shardwise.storage.remote.requests import StoreError, briefly, in_time, persistently, store_timeout_seconds

PART_BYTES = 32 << 20
_MOST_PARTS = 9_000  # S3 takes 10,000


@dataclass(frozen=True)
class RemotePath:
    """Made by `as_location`, which lets no credentials in. Making, joining and showing one sends no request."""

    bucket: str  # with its protocol, as in "s3://bucket"
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join((self.bucket, *self.parts))

    def __truediv__(self, name: str) -> RemotePath:
        return RemotePath(self.bucket, (*self.parts, *filter(None, name.split("/"))))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.bucket, self.parts[:-1])

    def absolute(self) -> RemotePath:
        return self

    def resolve(self) -> RemotePath:
        return self

    def is_symlink(self) -> bool:
        return False

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is there as long as an object has its prefix."""

    def rmdir(self) -> None:
        """See `mkdir`."""

    def lstat(self) -> dict[str, Any]:
        """fsspec's description, with "type" and "size"."""
        return self._read("info")

    def is_file(self) -> bool:
        return (self._described() or {}).get("type") == "file"

    def is_dir(self) -> bool:
        return (self._described() or {}).get("type") == "directory"

    def exists(self) -> bool:
        return self._described() is not None

    def iterdir(self) -> Iterator[RemotePath]:
        listed = {name.strip("/") for name in self._read("ls", detail=False)}
        own = self._client()[1].strip("/")  # is listed if it is an object, or a console has made a marker for it
        return (self / name.rpartition("/")[2] for name in listed - {own})

    def read_bytes(self) -> bytes:
        return self._read("cat_file")

    def read_range(self, start: int, stop: int) -> bytes:
        """Of an object that is known to be long enough."""

        def read() -> bytes:
            content = self._call("cat_file", start=start, end=stop)
            if len(content) != stop - start:
                raise ConnectionError(f"the store sent {len(content)} bytes where {stop - start} were asked for")
            return content

        return self._finding(read)

    def write_text(self, text: str, encoding: str) -> None:
        persistently(f"write {self}", lambda: self._call("pipe_file", text.encode(encoding)))

    def unlink(self, missing_ok: bool = True) -> None:
        """What is missing is never an error: an earlier try, whose answer was lost, may have removed it."""
        with suppress(FileNotFoundError):
            persistently(f"remove {self}", lambda: self._call("rm_file"), (FileNotFoundError,))

    def version(self) -> str | None:
        """Changes with the object's content. None if there is no object."""
        found = self._described()
        if found is None or found["type"] != "file":
            return None
        return str(found.get("ETag") or found.get("etag") or self.read_bytes().hex())

    def swap(self, version: str | None, content: bytes) -> None:
        """Writes a small object in one step, unless it has changed since it had `version`.

        S3 checks that itself, which also keeps a request that was held up on its way from undoing a later one.
        """

        def write() -> bool:
            if self._is_s3:
                try:
                    self._call("pipe_file", content, **({"IfMatch": version} if version else {"IfNoneMatch": "*"}))
                    return True
                except OSError as error:
                    if _status_of(error) == 412 or (version and _status_of(error) == 404):
                        return False
                    if _status_of(error) != 501:  # a store that knows no conditions
                        raise
            if self.version() != version:
                return False
            self._call("pipe_file", content)
            return True

        if not persistently(f"write {self}", write, (StoreError,)):
            with suppress(FileNotFoundError):
                if self.read_bytes() == content:  # by an earlier try, whose answer was lost
                    return
            raise StoreError(f"Another job has just written {self}, and that stays. Give each job a URL of its own.")

    def upload(self, size: int, pieces: Callable[[], Iterable[memoryview]]) -> None:
        """Writes a new object front to back, with one part in memory. After an outage it calls `pieces` again."""
        part = max(PART_BYTES, -(-size // _MOST_PARTS))

        def write() -> None:
            store, key = self._client()
            file = in_time(lambda: store.open(key, "wb", block_size=part))
            try:
                room = part
                for piece in pieces():
                    while len(piece):  # parts of one size, which some stores insist on
                        count = min(room, len(piece))
                        in_time(functools.partial(file.write, piece[:count]))
                        piece, room = piece[count:], room - count or part
                in_time(file.close)
            except BaseException as error:
                _discard(file)
                # Finishing an upload a second time, when the first answer was lost, finds it gone.
                if not isinstance(error, FileNotFoundError) or (self._described() or {}).get("size") != size:
                    raise

        persistently(f"write {self}", write, (ShardwiseError,))

    def abort_uploads(self, chosen: Callable[[str], bool]) -> None:
        """In this folder, by name. S3 keeps the parts of an upload that was killed, and no listing shows them."""
        if self._is_s3:
            store, key = self._client()
            bucket, _, prefix = f"{key}/".partition("/")
            with suppress(Exception), briefly():  # it takes rights of its own, and only saves space
                call = functools.partial(store.call_s3, Bucket=bucket, timeout=store_timeout_seconds())
                for each in call("list_multipart_uploads", Prefix=prefix).get("Uploads", ()):
                    if each["Key"].startswith(prefix) and chosen(each["Key"].removeprefix(prefix)):
                        call("abort_multipart_upload", Key=each["Key"], UploadId=each["UploadId"])

    @property
    def _is_s3(self) -> bool:
        return self.bucket.startswith(("s3://", "s3a://"))

    def _described(self) -> dict[str, Any] | None:
        try:
            return self.lstat()
        except FileNotFoundError:
            return None

    def _read(self, method: str, **options: Any) -> Any:
        return self._finding(lambda: self._call(method, **options))

    def _finding(self, read: Callable[[], Any]) -> Any:
        with suppress(FileNotFoundError):
            return persistently(f"read {self}", read, (FileNotFoundError,))
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        store, key = self._client()
        if store.async_impl:  # which cancels the request, and so its retries
            return getattr(store, method)(key, *arguments, timeout=store_timeout_seconds(), **options)
        return in_time(lambda: getattr(store, method)(key, *arguments, **options))

    def _client(self) -> tuple[Any, str]:
        settings = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
        store, root = _connect(self.bucket, os.getpid(), settings)
        return store, "/".join((root, *self.parts))


@functools.lru_cache(maxsize=8)
def _connect(bucket: str, *renewed_with: object) -> tuple[Any, str]:
    """A client survives no fork, and reads the environment once. It must cache no listing: other ranks write too."""
    return in_time(lambda: fsspec.url_to_fs(bucket, skip_instance_cache=True, use_listings_cache=False))


def _discard(file: Any) -> None:
    with suppress(Exception), briefly():
        in_time(file.discard)
    with suppress(AttributeError):
        file.closed = True  # or collecting it would finish the upload


def _status_of(error: OSError) -> int | None:
    """s3fs maps several of HTTP's statuses to one errno, and keeps botocore's error as the cause."""
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")
