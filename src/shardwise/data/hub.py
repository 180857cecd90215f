"""Data sets on the Hugging Face hub. `datasets` tells which files a split has, and our own readers read them.

Its tables would give a tool's arguments the keys of all other rows, and turn whole numbers into floats.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import HfFileSystem, hf_hub_download

from shardwise.data.readers.files import format_of
from shardwise.errors import DataError

Download = Callable[[], list[tuple[Path, str]]]  # gives each file's path and name


def splits_on_hub(repo: str, revision: str | None, subset: str | None) -> dict[str, Download]:
    with _asking(repo):
        files = datasets.load_dataset_builder(repo, subset, revision=revision).config.data_files
    if not files:
        raise DataError(f"cannot tell which files {repo} has without the hub. Go online, or give its files.")
    return {str(split): partial(_download, repo, urls) for split, urls in files.items()}


def _download(repo: str, urls: Sequence[str]) -> list[tuple[Path, str]]:
    if foreign := [url for url in urls if not url.startswith(f"hf://datasets/{repo}@") or not format_of(url)]:
        raise DataError(f"{repo} names {foreign[0]}, which is no table or text of its own. Convert the data set.")
    with _asking(repo):
        files: list[Any] = [HfFileSystem().resolve_path(url) for url in urls]
        fetch = partial(hf_hub_download, repo, repo_type="dataset")
        return [
            (Path(fetch(each.path_in_repo, revision=each.revision)), f"{repo}/{each.path_in_repo}") for each in files
        ]


@contextmanager
def _asking(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # two libraries and their HTTP client raise many kinds
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise DataError(
            f"{repo} is no file or folder here, and cannot be read as a data set on the hub: {cause}. Check the name, "
            "which may end in :SPLIT or :SUBSET:SPLIT, and log in for a private one."
        ) from error
