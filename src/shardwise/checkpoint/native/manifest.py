"""The manifest: the one file that makes a folder of rank files a checkpoint. It holds rules, never boxes."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError
from xxhash import xxh3_64_hexdigest

from shardwise.checkpoint.contents import DamageError, Key, Kind, StoredSpec
from shardwise.checkpoint.native.rankfile import FileRecord, unreadable
from shardwise.checkpoint.native.values import dtype_name, dtype_named
from shardwise.errors import CheckpointError
from shardwise.layout import EXPERT, REPLICA, SHARD, SHARDING, Box, Cut, Layout, MeshShape
from shardwise.storage.location import Location

MANIFEST = "manifest.json"
VERSION = 2  # which adds split experts; a checkpoint that has none is written as version 1
SAVE_ID = "[0-9a-f]{16}"
RANK_FILE = re.compile(rf"rank-[0-9]{{5,}}\.({SAVE_ID})\.safetensors")
_SEAL = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')

_Count = Annotated[int, Field(ge=0, strict=True)]
_Positive = Annotated[int, Field(ge=1, strict=True)]


class ManifestEntry(NamedTuple):
    """A logical tensor, and how it lies in the rank files."""

    stored: StoredSpec
    layout: Layout


@dataclass
class Manifest:
    save_id: str
    saved_at: int  # microseconds since 1970; never before that of the checkpoint that `latest` named then
    latest: bool  # whether automatic resume may take it
    data_size: int
    tensor_size: int
    chunk_bytes: int
    rank_states: int
    files: list[FileRecord]
    tensors: dict[Key, ManifestEntry]
    run: dict[str, Any]  # the fields of a `RunState`, encoded
    tag: str | None = None  # the name that its folder had when it was saved
    resumed_from: int | None = None  # in a run's first save after a load from the same folder, that one's `saved_at`
    supersedes: str | None = None  # the fingerprint of a checkpoint of DeepSpeed's that was in the folder already

    @property
    def version(self) -> int:
        return 2 if any(entry.layout.mesh.size(EXPERT) > 1 for entry in self.tensors.values()) else 1

    def to_bytes(self) -> bytes:
        content = {"format": "shardwise", "version": self.version, **vars(self)}
        content["files"] = [record._asdict() for record in self.files]
        content["tensors"] = [_entry_to_json(key, entry) for key, entry in self.tensors.items()]
        return seal(content)


def rank_file_name(rank: int, save_id: str) -> str:
    return f"rank-{rank:05d}.{save_id}.safetensors"


def box_name(key: Key, box: Box) -> str:
    """The name, in a rank's file, of a box of a logical tensor."""
    return "/".join(filter(None, (key.kind, key.state, key.name))) + "@" + ",".join(map(str, box.start))


def seal(content: dict[str, Any]) -> bytes:
    """JSON whose first member is the checksum of all the bytes after that member."""
    rest = json.dumps(content, separators=(",", ":"), allow_nan=False).encode()[1:]
    return b'{"checksum":"%s",%s' % (xxh3_64_hexdigest(rest).encode(), rest)


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    try:
        text = path.read_bytes().strip()
    except OSError as error:
        raise unreadable(path, error) from error
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamageError.of(path, "it is not complete JSON") from error
    if not isinstance(content, dict) or content.get("format") != "shardwise":
        raise DamageError.of(path, "it is not the manifest of a shardwise checkpoint")
    version, sealed = content.get("version"), _SEAL.search(text)  # after any byte-order mark
    newer = f"has format version {version}, and this shardwise reads up to {VERSION}"
    is_newer = isinstance(version, int) and version > VERSION
    if sealed is None or xxh3_64_hexdigest(text[sealed.end() :]) != sealed[1].decode():
        cause = "it does not match its checksum, which any edit or reformatting breaks"
        raise DamageError.of(path, f"{cause} (it also {newer})" if is_newer else cause)
    if is_newer:
        raise CheckpointError(f"{path} {newer}. Upgrade shardwise.")
    try:
        return _ADAPTER.validate_python(content).checked()
    except ValidationError as error:
        first = error.errors()[0]
        raise DamageError.of(path, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except ValueError as error:
        raise DamageError.of(path, str(error).rstrip(".")) from error


def _entry_to_json(key: Key, entry: ManifestEntry) -> dict[str, Any]:
    stored, layout = entry
    content = {"kind": key.kind, "name": key.name, "shape": stored.shape, "dtype": dtype_name(stored.dtype)}
    cut = None if layout.cut is None else _CUT_ADAPTER.dump_python(layout.cut, mode="json")
    if cut is not None and cut["owner"] is None:
        del cut["owner"]
    optional = {"state": key.state, "cut": cut, "flat": stored.flat, "vocabulary": stored.vocabulary}
    replicas, experts = layout.mesh.size(REPLICA, *SHARDING) // layout.shard_size, layout.mesh.size(EXPERT)
    optional["expert_size"] = experts if experts > 1 else None
    optional["replicas"] = replicas if layout.sharded and replicas > 1 else None
    return content | {"sharded": layout.sharded} | {name: value for name, value in optional.items() if value}


@dataclass
class _EntryJson:
    kind: Kind
    name: str
    shape: tuple[_Count, ...]
    dtype: str
    sharded: bool
    state: str = ""
    cut: Cut | None = None
    flat: bool = False
    vocabulary: bool = False
    replicas: _Positive = 1
    expert_size: _Positive = 1


@dataclass
class _FileJson:
    name: str
    size: _Count
    digest: str


@dataclass
class _ManifestJson:
    version: _Positive
    save_id: Annotated[str, Field(pattern=f"^{SAVE_ID}$")]
    saved_at: _Count
    latest: bool
    data_size: _Positive
    tensor_size: _Positive
    chunk_bytes: Annotated[int, Field(ge=1, le=1 << 26)]
    rank_states: _Count
    files: list[_FileJson]
    tensors: list[_EntryJson]
    run: dict[str, Any]
    tag: str | None = None
    resumed_from: _Count | None = None
    supersedes: str | None = None

    def checked(self) -> Manifest:
        if len(self.files) != self.data_size * self.tensor_size:
            raise ValueError("it does not list one file for each rank")
        for rank, file in enumerate(self.files):
            if file.name != rank_file_name(rank, self.save_id):  # so no name can lead out of the folder
                raise ValueError(f"{file.name!r} is not the name of rank {rank}'s file")
        tensors = {
            Key(each.kind, each.name, each.state): ManifestEntry(
                StoredSpec(each.shape, dtype_named(each.dtype), each.flat, each.vocabulary), self._layout(each)
            )
            for each in self.tensors
        }
        files = [FileRecord(**vars(file)) for file in self.files]
        sizes = self.data_size, self.tensor_size, self.chunk_bytes, self.rank_states
        history = self.tag, self.resumed_from, self.supersedes
        return Manifest(self.save_id, self.saved_at, self.latest, *sizes, files, tensors, self.run, *history)

    def _layout(self, entry: _EntryJson) -> Layout:
        shards, rest = divmod(self.data_size, groups := entry.replicas * entry.expert_size)
        if rest:
            raise ValueError(f"{self.data_size} data rank(s) do not form {groups} equal groups")
        if entry.cut is not None and not 0 <= (entry.cut.owner or 0) < entry.expert_size:
            raise ValueError(f"{entry.name} has an owner that is none of its {entry.expert_size} rank(s)")
        mesh = MeshShape.of(replica=entry.replicas, shard=shards, expert=entry.expert_size, tensor=self.tensor_size)
        return Layout.of(entry.shape, mesh, entry.cut, (SHARD,) if entry.sharded else None)


_ADAPTER, _CUT_ADAPTER = TypeAdapter(_ManifestJson), TypeAdapter(Cut)
