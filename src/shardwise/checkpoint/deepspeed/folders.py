"""Finding a checkpoint's folder, and the files in it."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import TypeVar

from xxhash import xxh3_64_hexdigest

from shardwise.checkpoint.contents import DamageError
from shardwise.checkpoint.folder import LATEST, LATEST_UNIVERSAL, read_pointer
from shardwise.checkpoint.native.rankfile import unreadable
from shardwise.errors import CheckpointError
from shardwise.storage.location import Location, is_file, is_folder, list_names
from shardwise.storage.remote import RemotePath

MODEL_FILE = "mp_rank_00_model_states.pt"
UNIVERSAL_FOLDER, UNIVERSAL_OPTIMIZER_FILE = "zero", "optimizer_state.pt"

_Place = TypeVar("_Place", Path, RemotePath)
_TRAINER_FOLDER = re.compile(r"checkpoint-([0-9]+)")
_FINGERPRINT_BYTES = 65_536
_UNREAD = {
    r"offloaded_tensors": "NVMe offload",
    r"expert_\d+_.*\.pt": "the expert parallelism of an early DeepSpeed",
    r"layer_\d+-.*\.pt": "pipeline parallelism",
    r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt": "tensor parallelism",
}


def rank_model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{MODEL_FILE}"


def optimizer_file(rank: int, prefix: str) -> str:
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def is_deepspeed_checkpoint(folder: str | os.PathLike[str] | Location, tag: str | None = None) -> bool:
    """Whether `open_deepspeed` is the one to open it, or to say what is wrong with it."""
    start = _start(folder, tag) if isinstance(folder, RemotePath) else _start(Path(folder), tag)
    return _holds_states(start) or any(is_file(start / name) for name in (LATEST, LATEST_UNIVERSAL))


def find_tag_folder(folder: str | os.PathLike[str] | Location, tag: str | None = None) -> Path:
    """`folder` is a save folder, a tag's own folder, or the output folder of Hugging Face's Trainer."""
    if isinstance(folder, RemotePath):
        raise CheckpointError(
            f"{folder} holds a checkpoint of DeepSpeed's, and those are read only from a disk. Copy it down, or put "
            "it there with `shardwise checkpoint convert DIR --out URL`."
        )
    start = _start(Path(folder), tag)
    if _holds_states(start):
        return start
    pointers = [start / name for name in (LATEST, LATEST_UNIVERSAL) if os.path.isfile(start / name)]
    if not pointers:
        raise CheckpointError(f"{start} holds no DeepSpeed checkpoint. Name the folder that has `latest`, or a tag.")
    for pointer in pointers:
        if _holds_states(found := start / _read_tag(pointer)):
            return found
    tags = tags_in(start)
    remedy = f"Give one of these tags: {', '.join(tags)}." if tags else "Copy the tag's folder too."
    raise CheckpointError(f"{pointers[0]} names {_read_tag(pointers[0])!r}, but no checkpoint is there. {remedy}")


def tags_in(folder: Location) -> list[str]:
    """The folders in it that hold DeepSpeed's files. One that we may not look into, such as lost+found, is none."""
    inner = (folder / name for name in names_in(folder))
    return [
        each.name
        for each in inner
        if (isinstance(each, RemotePath) or os.access(each, os.R_OK)) and _holds_states(each)
    ]


def fingerprint(folder: Location) -> str | None:
    """Tells DeepSpeed's saves into a tag's folder apart, as times would not in a copy. None if it has none."""
    path = next((folder / name for name in names_in(folder) if name.endswith("_model_states.pt")), None)
    if path is None:
        return None
    try:
        if isinstance(path, RemotePath):
            size = path.lstat()["size"]
            return xxh3_64_hexdigest(path.read_range(max(0, size - _FINGERPRINT_BYTES), size) if size else b"")
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _FINGERPRINT_BYTES))  # an archive ends with its records' checksums
            return xxh3_64_hexdigest(file.read())
    except OSError as error:
        raise unreadable(path, error) from error


def refuse_unread_kinds(folder: Path) -> None:
    names = names_in(folder)
    for pattern, feature in _UNREAD.items():
        if name := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise unread(folder, feature, f"it has {name}")


def unread(folder: Path, feature: str, evidence: str) -> CheckpointError:
    remedy = (
        "Load it in DeepSpeed and save it without NVMe offload."
        if "NVMe" in feature
        else "Convert it with DeepSpeed's ds_to_universal, and name the folder that this writes."
    )
    return CheckpointError(f"{folder} is from a run with {feature} ({evidence}), which shardwise cannot read. {remedy}")


def require(folder: Path, names: list[str], why: str) -> list[Path]:
    present = set(names_in(folder))
    if missing := [name for name in names if name not in present]:
        more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
        raise DamageError(
            f"{folder} lacks {', '.join(missing[:4])}{more}: {why}. "
            "If each machine saved to its own disk, copy all their files into one folder."
        )
    return [folder / name for name in names]


def names_in(folder: Location) -> list[str]:
    """Without hidden files, such as the `._name` that macOS adds to a copy."""
    try:
        return sorted(name for name in list_names(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def _start(folder: _Place, tag: str | None) -> _Place:
    if tag is not None:
        return folder if folder.name == tag and not is_folder(folder / tag) else folder / tag
    names = names_in(folder)
    if LATEST in names or LATEST_UNIVERSAL in names:
        return folder
    # DeepSpeed writes `latest` last, so a save that was cut short has none.
    saves = [m for name in names if (m := _TRAINER_FOLDER.fullmatch(name)) and is_file(folder / name / LATEST)]
    return folder / max(saves, key=lambda match: int(match[1]))[0] if saves else folder


def _holds_states(folder: Location) -> bool:
    states = any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in names_in(folder))
    return states or is_file(folder / UNIVERSAL_FOLDER / UNIVERSAL_OPTIMIZER_FILE)


def _read_tag(pointer: Path) -> str:
    remedy = "It should hold only the name of a folder beside it. Correct it, or give the tag."
    try:
        tag = read_pointer(pointer)
    except OSError as error:
        raise CheckpointError(f"Cannot read {pointer}: {error.strerror}. {remedy}") from error
    name = PureWindowsPath(tag)  # knows both kinds of slash, and drives
    if name.anchor or ".." in name.parts or not name.parts or not tag.isprintable() or len(tag) > 255:
        raise CheckpointError(f"{pointer} holds {tag[:80]!r}. {remedy}")
    return tag
