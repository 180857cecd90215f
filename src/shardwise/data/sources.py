"""What a `--data` names: a file, a folder, a glob, or a data set on the hub. Each comes to a list of files."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardwise.data.readers.files import format_of
from shardwise.errors import DataError

Name = str | os.PathLike[str]

_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:]+))?(:(?P<subset>[^:]+)(?=:))?(:(?P<split>.+))?"
)
_SPLITS = {
    "validation": {"validation", "valid", "val", "dev", "held", "heldout", "holdout"},
    "test": {"test", "testing", "eval", "evaluation"},
    "train": {"train", "training"},
}
# What lies beside the data, in a folder that `datasets` saved or that was cloned.
_NO_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)\b.*|state\.json|cache-.*\.arrow", re.IGNORECASE)


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # what messages call it, and what tells its format


def find_files(names: Sequence[Name], held_out: bool, say: Callable[[str], None]) -> list[DataFile]:
    """In order. Where a source has splits and none is named, it gives `train`, or if `held_out` its other."""
    return [file for name in names for file in _files_of(os.fspath(name), held_out, say)]


def _files_of(name: str, held_out: bool, say: Callable[[str], None]) -> list[DataFile]:
    path = os.path.expanduser(name)
    folder, _, split = path.rpartition(":")
    if os.path.isdir(path):
        return _in_folder(Path(path), None, held_out, say)
    if os.path.lexists(path):
        return [_regular(Path(path))]
    if os.path.isdir(folder):
        return _in_folder(Path(folder), split, held_out, say)
    if matches := sorted(glob.glob(path, recursive=True)):
        paths = [Path(match) for match in matches]
        entered = {parent for each in paths for parent in each.parents}  # as by **, which lists their files itself
        found = (
            _in_folder(each, None, held_out, say) if each.is_dir() else [_regular(each)]
            for each in paths
            if each not in entered and not (len(paths) > 1 and _NO_DATA.fullmatch(each.name))
        )
        return [file for files in found for file in files]
    parts = _HUB_NAME.fullmatch(name)
    if parts and not format_of(parts["repo"]) and not os.path.isdir(name.partition("/")[0]):
        from shardwise.data.hub import splits_on_hub

        splits = splits_on_hub(parts["repo"], parts["revision"], parts["subset"])
        split = _choose(name, list(splits), parts["split"], held_out, say)
        return [DataFile(*each) for each in splits[split]()]
    cause = "no file matches it" if glob.has_magic(name) else "No such file or directory"
    raise DataError(f"cannot read the data file {name}: {cause}. Check the path.")


def _regular(path: Path) -> DataFile:
    if path.exists() and not path.is_file():
        raise DataError(f"{path} is not a regular file, and data is read twice. Save it to a file first.")
    return DataFile(path, str(path))


def _in_folder(folder: Path, split: str | None, held_out: bool, say: Callable[[str], None]) -> list[DataFile]:
    found = [path for path in _walk(folder) if not _NO_DATA.fullmatch(path.name)]
    if not (paths := [path for path in found if format_of(path.name)]):
        raise DataError(
            f"the folder {folder} has no JSON, CSV, TSV, Parquet, Arrow or text file. For others, give a glob, such as "
            f"'{folder}/**/*.py'."
        )
    if others := [path for path in found if not format_of(path.name)]:
        say(f"Of {folder}, {len(others):,} files of unknown formats are left out, such as {others[0].name}.")
    splits: dict[str, list[Path]] = {}
    for path in paths:
        splits.setdefault(_split_of(path.relative_to(folder)), []).append(path)
    if split or "train" in splits:  # or else a "test" in a name is just a word
        splits["train"] = sorted(splits.get("train", []) + splits.pop("", []))
        paths = splits[_choose(str(folder), [key for key in splits if splits[key]], split, held_out, say)]
        if left := sum(map(len, splits.values())) - len(paths):
            say(f"Of {folder}, {len(paths):,} files are read, and {left:,} of other splits are not.")
    return [_regular(path) for path in paths]


def _split_of(path: Path) -> str:
    """The outermost name that tells of one decides. Empty if none does."""
    for part in path.parts:
        words = set(re.split("[^a-z]+", part.lower()))
        if found := [key for key, own in _SPLITS.items() if own & words]:
            return found[0]
    return ""


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise DataError(f"cannot read the folder {error.filename}: {error.strerror}. Mend that.") from error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith((".", "~$")))


def _choose(name: str, splits: list[str], asked: str | None, held_out: bool, say: Callable[[str], None]) -> str:
    usual = ["validation", "test"] if held_out else ["train"]
    wanted = [asked] if asked else splits if len(splits) == 1 else usual
    if not (found := [split for split in wanted if split in splits]):
        raise DataError(
            f"{name} has no split {wanted[0]!r}, only {', '.join(splits)}. Name one after a colon, as in "
            f"{name.removesuffix(f':{asked}')}:{splits[0]}."
        )
    if not asked and len(splits) > 1:
        say(f"Of the splits of {name} ({', '.join(splits)}), {found[0]} is read.")
    return found[0]
