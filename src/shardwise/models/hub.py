"""One commit of a repository on the Hugging Face hub, as a folder in the hub's cache."""

import glob
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwise.errors import ModelError
from shardwise.models.configs import first_line
from shardwise.storage.folder import FORMATS, find_weights, read_index


def may_be_hub_id(name: str) -> bool:
    repo = name.partition("@")[0]
    return bool(repo) and not repo.startswith((".", "/", "~")) and repo.count("/") <= 1


class HubSnapshot:
    """Every file comes from the commit that the revision meant at first. `name` is "owner/name[@revision]"."""

    def __init__(self, name: str, patterns: Iterable[str]) -> None:
        self._name, self._patterns = name, list(patterns)
        self.repo, _, revision = name.partition("@")
        with _asking_for(name):
            self.commit = _commit_of(self.repo, revision or None)
        self.folder = self._download(())

    def fetch(self, *files: str) -> None:
        """Those of them that the repository has."""
        if not all((self.folder / file).is_file() for file in files):
            self._download(map(glob.escape, files))

    def fetch_weights(self) -> Path | None:
        """In one format. Returns the file or the index."""
        for names in FORMATS:
            if not any((self.folder / name).is_file() for name in names):
                self.fetch(*names)
            if (found := find_weights(self.folder)) is not None:
                if found.suffix == ".json":
                    self.fetch(*sorted(set(read_index(found).values())))
                return found
        return None

    def _download(self, patterns: Iterable[str]) -> Path:
        import huggingface_hub
        from huggingface_hub.errors import LocalEntryNotFoundError
        from huggingface_hub.utils import tqdm

        class LateProgress(tqdm):
            """Stays away when everything is cached, which every rank finds out for itself, and out of logs."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                options = {"delay": 2, "disable": kwargs.get("disable")}  # None: off in a log
                super().__init__(*args, **kwargs | options)

        def download(**options: Any) -> Path:
            return Path(huggingface_hub.snapshot_download(self.repo, revision=self.commit, **options))

        with _asking_for(self._name):
            try:
                return download(allow_patterns=[*self._patterns, *patterns], tqdm_class=LateProgress)
            except LocalEntryNotFoundError:  # transformers caches only the files that it reads, and runs on those
                folder = download(allow_patterns=[], local_files_only=True)
        if not huggingface_hub.is_offline_mode():
            logging.getLogger("shardwise").warning(
                "The hub does not answer, so only the cached files of %s are used.", self._name
            )
        return folder


def cached_commits(repo: str) -> dict[str, Path]:
    """The folders of those commits whose weights are on this machine."""
    import huggingface_hub

    try:
        repos = huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).repos  # its default is stale
    except huggingface_hub.CacheNotFound:
        return {}
    cached = (each for one in repos if (one.repo_type, one.repo_id) == ("model", repo) for each in one.revisions)
    return {each.commit_hash: each.snapshot_path for each in cached if find_weights(each.snapshot_path)}


def _commit_of(repo: str, revision: str | None) -> str:
    import huggingface_hub
    from huggingface_hub import errors

    def ask(offline: bool) -> str:
        return huggingface_hub.resolve_revision(repo, revision=revision, local_files_only=offline).resolved

    try:
        return ask(huggingface_hub.is_offline_mode())
    except (errors.HfHubHTTPError, errors.RevisionResolutionError) as error:
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else 0
        if status != 429 and status < 500:
            raise
    # The hub is busy. Only a request for a file waits and tries again; even if there is none, it caches the commit.
    with suppress(errors.RemoteEntryNotFoundError):
        huggingface_hub.hf_hub_download(repo, "config.json", revision=revision)
    return ask(True)


@contextmanager
def _asking_for(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        repo, _, revision = name.partition("@")
        raise ModelError(f"{repo} has no revision {revision!r}. Give a branch, a tag or a commit of it.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(
            f"{name!r} is neither a folder nor a model on the Hugging Face hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client's own errors come through, and they share no base with the hub's
        raise ModelError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face hub ({first_line(error)}). "
            "Check the spelling and the connection, or give a local folder."
        ) from error
