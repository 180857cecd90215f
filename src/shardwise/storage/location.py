"""Where checkpoints lie: a folder on a disk, or a URL in object storage."""

import os
import re
from pathlib import Path

import fsspec

from shardwise.errors import ConfigError
from shardwise.storage.remote import RemotePath

Location = Path | RemotePath

_URL = re.compile(r"(?P<chain>(\w+::)*)(?P<protocol>[A-Za-z][\w+.-]+):(?P<slashes>//?)(?P<rest>.*)", re.DOTALL)
_WITH_ACCOUNT = ("abfs", "abfss", "az")  # container@account
_INSTALL = {"s3": "'shardwise[s3]'", "s3a": "'shardwise[s3]'", "gs": "gcsfs", "gcs": "gcsfs"}
_INSTALL |= dict.fromkeys(_WITH_ACCOUNT, "adlfs")


def as_location(given: object) -> Location:
    """Sends no request. A URL with credentials in it is refused, so a location can be shown and recorded."""
    if isinstance(given, RemotePath):
        return given
    if not isinstance(given, str | os.PathLike) or not (name := os.fsdecode(given)):
        raise ConfigError(f"A folder is given as a path or a URL, not as {given!r}.")
    url = _URL.fullmatch(name)
    # `Path` makes one slash of a URL's two, and that must not become a local folder named "s3:".
    if url is None or (url["slashes"] == "/" and url["protocol"] not in fsspec.available_protocols()):
        return Path(os.path.expanduser(name))
    protocol, rest = url["protocol"].lower(), url["rest"]
    if url["chain"]:
        raise ConfigError(f"Checkpoints cannot go through {url['chain']}. Give the plain {protocol}:// URL.")
    if protocol in ("file", "local"):
        return Path("/", rest.removeprefix("localhost/"))
    bucket, _, key = rest.partition("/")
    if "?" in rest or (":" in bucket and "@" in rest) or ("@" in bucket and protocol not in _WITH_ACCOUNT):
        raise ConfigError(
            f"The {protocol}:// URL has credentials or a query in it, which would end up in logs and in the list of "
            "processes. Give the plain URL, and the rest in the environment (for S3: AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL) or in fsspec's configuration."
        )
    if not bucket or {".", ".."} & set(key.split("/")):
        raise ConfigError(f"{name} names no place. Give {protocol}://BUCKET/FOLDER, without `.` and `..`.")
    _check_backend(protocol)
    return RemotePath(f"{protocol}://{bucket}") / key


def refuse_url(given: Location) -> Path:
    """For what can only be on a disk."""
    if isinstance(given, Path) and isinstance(as_location(given), Path):
        return given
    raise ConfigError(
        f"{as_location(given)} is in object storage, which is only for shardwise's checkpoints. Give a local path."
    )


def _check_backend(protocol: str) -> None:
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        remedy = f"Run: pip install {_INSTALL[protocol]}" if protocol in _INSTALL else f"{str(error).rstrip('.')}."
        raise ConfigError(f"{protocol}:// needs a package that cannot be imported. {remedy}") from error
    except ValueError as error:
        raise ConfigError(f"fsspec knows no {protocol}://. Give a folder, or a URL such as s3://bucket/run.") from error


# On a disk these are `os.path`'s, which take a refusal for a no. A store's failure is never a no.


def is_file(place: Location) -> bool:
    return place.is_file() if isinstance(place, RemotePath) else os.path.isfile(place)


def is_folder(place: Location) -> bool:
    return place.is_dir() if isinstance(place, RemotePath) else os.path.isdir(place)


def is_taken(place: Location) -> bool:
    return place.exists() if isinstance(place, RemotePath) else os.path.lexists(place)


def list_names(folder: Location) -> list[str]:
    return [each.name for each in folder.iterdir()] if isinstance(folder, RemotePath) else os.listdir(folder)
