"""An engine's saves: what the ranks settle together before one, and how its outcome reaches them all."""

from __future__ import annotations

import gc
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from xxhash import xxh3_64, xxh3_64_hexdigest

from shardwise.checkpoint.contents import Key, RankState, RunState
from shardwise.checkpoint.folder import as_folder, as_tag, new_save_id
from shardwise.checkpoint.native.publication import Publication
from shardwise.checkpoint.native.saving import Save, Snapshot
from shardwise.checkpoint.native.values import Encoder, raw_bytes
from shardwise.checkpoint.native.writer import (
    Shard,
    draft_manifest,
    encode_rank_state,
    encode_run,
    entries_of,
    own_boxes,
)
from shardwise.checkpoint.ownership import check_replaceable
from shardwise.checkpoint.randomness import capture_random, digest_random, equal_generators
from shardwise.comm import Mesh
from shardwise.errors import CheckpointError, ConfigError, UsageError
from shardwise.export.notes import ExportNotes
from shardwise.layout import TENSOR
from shardwise.train.checkpoint.state import History, Parts, capture, measure_health
from shardwise.train.offload.tensor import Offloaded

_in_flight: dict[Save, Mesh] = {}  # of all this process's engines, which may share a folder


class Checkpointer:
    """All methods are collective. An engine has at most one save in the background."""

    def __init__(self, mesh: Mesh, transforms: Sequence[Any] | None) -> None:
        self._mesh, self._export_notes = mesh, ExportNotes(transforms)
        self.history = History()
        self.guard: Callable[[], None] | None = None  # raises on rank 0 if the folder is no longer this job's
        self._snapshot = Snapshot()
        self._background: Save | None = None  # the last one, which may be over

    def save(
        self,
        parts: Parts,
        folder: Any,
        tag: Any,
        client_state: Mapping[str, Any] | None,
        *,
        latest: bool,
        exclude_frozen: bool,
        asynchronous: bool,
        keep_last: int | None,
        overwrite: bool,
    ) -> None:
        mesh = self._mesh
        self.wait(folder)
        with _collector_paused(), mesh.together("save_checkpoint"), parts.zero.state_as_shards():
            root = as_folder(folder).absolute()  # the script may change its directory while the save runs
            tag = as_tag(f"global_step{parts.counters.global_steps}" if tag is None else tag)
            parts.zero.offloader.drain()
            _check_arguments(parts, client_state, keep_last)
            parts.zero.keep_edits()
            shards, run = capture(parts, exclude_frozen)
            entries, tensors = entries_of(shards), own_boxes(shards, mesh.rank)
            own = RankState(capture_random(mesh.device), None if client_state is None else _as_dict(client_state))
            save_id = self._agree(tag, bool(asynchronous), shards, run, own)
            own.buffers, health = self._own_buffers(shards), measure_health(parts.zero, self.history)
            tensors |= encode_rank_state(mesh.rank, own)
            manifest = None
            if mesh.rank == 0:
                if not overwrite:
                    check_replaceable(root / tag, self.history.run_ids, health)
                run.client_state, run.health = _as_dict(client_state), health._asdict()
                shapes = {key: sharded.plain_shape for key, sharded in parts.zero.params.items()}
                self._export_notes.add_to(run, parts.module, shapes)
                content, attachments = encode_run(run)
                tensors |= attachments
                sizes = {"data_size": mesh.data_size, "tensor_size": mesh.size(TENSOR), "rank_states": mesh.world_size}
                manifest = draft_manifest(save_id, entries, content, latest=bool(latest), **sizes)
                if latest and (resumed := self.history.resumed_from) and resumed[0] == root.resolve():
                    manifest.resumed_from = resumed[1]
            if asynchronous:
                if self._background is not None and not self._background.done:
                    self._snapshot.release()  # a save that timed out may yet read it
                at_hand = {name: tensor for name, tensor in tensors.items() if not isinstance(tensor, Offloaded)}
                tensors |= self._snapshot.take(at_hand, mesh.device)
        publication = Publication(root, tag, save_id)
        with mesh.together("save_checkpoint"):
            if mesh.rank == 0:
                self._begin(publication)
        save = Save(publication, mesh.rank, mesh.peers, tensors, manifest, keep_last, frozenset(self.history.run_ids))
        if asynchronous:
            save.start()
            parts.zero.offloader.hold_until(save.written)  # offloaded state is too large to copy
            self._background, _in_flight[save] = save, mesh
        else:
            save.run()
            self._settle(save)

    def wait(self, folder: Any = None) -> None:
        """For this engine's save in the background, and for any other engine's into `folder`."""
        for save, mesh in list(_in_flight.items()):
            if save is self._background or (mesh is self._mesh and _is_within(folder, save.publication)):
                self._settle(save)

    def poll(self) -> None:
        """Raises the failure of a save in the background, without waiting for one that is going well."""
        save = self._background
        if save is not None and save in _in_flight:
            reports = self._mesh.share([save.done, save.failure])
            if all(done for done, _ in reports) or any(failure for _, failure in reports):
                self._settle(save)

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._snapshot.release()

    def _begin(self, publication: Publication) -> None:
        publication.begin()
        try:
            if self.guard is not None:  # only now, since from here on a removal of the folder fails the save anyway
                self.guard()
        except Exception:
            publication.abandon()
            raise

    def _settle(self, save: Save) -> None:
        save.join()
        failure = next(filter(None, self._mesh.share(save.failure)), None)
        _in_flight.pop(save, None)
        save.dismiss()
        if failure is not None:
            raise CheckpointError(save.message(failure))
        if save.manifest is not None and save.manifest.resumed_from is not None:
            self.history.resumed_from = None

    def _agree(self, tag: str, asynchronous: bool, shards: Mapping[Key, Shard], run: RunState, own: RankState) -> str:
        """Returns the save's id. Notes in `run` what the ranks share, and takes out of `own` what rank 0 has."""
        structure = [
            (key, each.values.dtype, key.kind == "buffer" or each.layout.shape) for key, each in shards.items()
        ]
        facts: dict[str, Any] = {
            "tag": tag,
            "asynchronous": asynchronous,
            "tensors": xxh3_64_hexdigest(repr(structure).encode()),
        }
        facts["common_state"] = _digest_value(run.common_state, "the optimizer's state")
        client_digest = _digest_value(own.client_state or {}, "client_state")
        everyone = self._mesh.share([facts, new_save_id(), client_digest, digest_random(own.random)])
        first, save_id, first_digest, _ = everyone[0]
        for rank, (theirs, *_) in enumerate(everyone):
            if theirs["common_state"] != first["common_state"]:
                raise CheckpointError(
                    f"What the optimizer's state has under keys that are no parameters differs between ranks 0 and "
                    f"{rank}, so it could not be loaded on other ranks. Keep it equal, or in each parameter's state."
                )
            if theirs["tensors"] != first["tensors"]:
                raise CheckpointError(
                    f"Rank {rank} has other tensors to save than rank 0. Give every rank the same buffers, optimizer "
                    "state and exclude_frozen_parameters."
                )
            for name in ("tag", "asynchronous"):
                if theirs[name] != first[name]:
                    raise ConfigError(
                        f"Rank 0 saves with {name}={first[name]!r}, and rank {rank} with {theirs[name]!r}. Give every "
                        "rank the same."
                    )
        run.equal_random = equal_generators([digests for *_, digests in everyone[:: self._mesh.partners.size]])
        if client_digest == first_digest:
            own.client_state = None
        return save_id

    def _own_buffers(self, shards: Mapping[Key, Shard]) -> dict[str, torch.Tensor]:
        """Those that differ from rank 0's, as batch-norm statistics do."""
        buffers = {key.name: shard.values for key, shard in shards.items() if key.kind == "buffer"}
        if not buffers or self._mesh.world_size == 1:
            return {}
        digests = [_digest(str(buffer.shape), buffer) for buffer in buffers.values()]
        first = torch.tensor(digests, dtype=torch.int64, device=self._mesh.device)
        self._mesh.broadcast(first, 0, "save_checkpoint")
        differing = map(int.__ne__, digests, first.tolist())
        return {name: buffer for (name, buffer), differs in zip(buffers.items(), differing, strict=True) if differs}


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A save makes thousands of short-lived objects, and the full collection that they set off outlasts its copy."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_arguments(parts: Parts, client_state: Any, keep_last: Any) -> None:
    if client_state is not None and not isinstance(client_state, Mapping):
        raise ConfigError(f"client_state is a {type(client_state).__name__}. Give a dict.")
    if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
        raise ConfigError(f"keep_last is {keep_last!r}. Give a whole number from 1 up, or None to keep all.")
    if parts.accumulating or parts.zero.gradients.pending:
        raise UsageError(
            "Gradients are being accumulated, and a checkpoint would lose them. Save right after an update: after a "
            "step() before which is_gradient_accumulation_boundary() was true."
        )


def _as_dict(client_state: Any) -> dict[str, Any]:
    return client_state if isinstance(client_state, dict) else dict(client_state or {})


def _is_within(folder: Any, publication: Publication) -> bool:
    try:
        return as_folder(folder).resolve() in (publication.root.resolve(), publication.folder.resolve())
    except ConfigError:
        return False


def _digest_value(value: Any, name: str) -> int:
    encoder = Encoder("")
    text = json.dumps(encoder.encode(value, name))
    return _digest(text, *encoder.attachments.values())


def _digest(text: str, *tensors: torch.Tensor) -> int:
    digest = xxh3_64(text.encode())
    for tensor in tensors:
        digest.update(raw_bytes(tensor).cpu().numpy().data)
    return digest.intdigest() >> 1  # fits an int64
