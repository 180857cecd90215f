"""A Hugging Face hub inside the test's process, with an empty cache. No request reaches the network."""

import hashlib
import re
import time
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import _http

_ROUTES = (
    r"/api/(models|datasets)/(?P<repo>[^/]+/[^/]+)(/(?P<what>revision|tree)/(?P<revision>[^/]+)(/(?P<path>.*))?)?",
    r"(/datasets)?/(?P<repo>[^/]+/[^/]+)/(?P<what>resolve)/(?P<revision>[^/]+)/(?P<path>.+)",
)


class Hub:
    def __init__(self):
        self.repos = {}  # by repository and revision: the commit and its files
        self.downloads = []  # the names of the files that were sent
        self.requests = 0
        self.busy_at = None  # the number of the request that gets a 429

    def publish(self, repo, folder, revision="main"):
        """Returns the commit."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr((repo, revision, files)).encode()).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((revision, commit), (commit, files)))
        return commit

    def answer(self, request):
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise OfflineModeIsEnabled("offline mode is enabled")
        self.requests += 1
        if self.requests == self.busy_at:
            return httpx2.Response(429)
        route = next(filter(None, (re.fullmatch(each, request.url.path) for each in _ROUTES)), None)
        if route is None or route["repo"] not in self.repos:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if (found := self.repos[route["repo"]].get(route["revision"] or "main")) is None:
            return httpx2.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        (commit, files), path = found, route["path"] or ""
        if route["what"] == "tree":
            listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            folders = sorted({name.rpartition("/")[0] for name in files} - {"", path})
            listed += [{"type": "directory", "path": name, "oid": "0" * 40} for name in folders]
            listed = [each for each in listed if each["path"].startswith(path)]
            if request.url.params.get("recursive", "").lower() == "false":
                listed = [each for each in listed if each["path"].rpartition("/")[0] == path]
            return httpx2.Response(200, json=listed)
        if route["what"] != "resolve":
            return httpx2.Response(200, json={"id": route["repo"], "sha": commit})
        headers = {"X-Repo-Commit": commit}
        if path not in files:
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers |= {"ETag": hashlib.sha1(files[path]).hexdigest(), "Content-Length": str(len(files[path]))}
        if request.method == "HEAD":
            return httpx2.Response(200, headers=headers)
        self.downloads.append(path)
        return httpx2.Response(200, headers=headers, content=files[path])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    mock = Hub()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")  # or a thread of transformers outlives the test
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(mock.answer)))
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)
