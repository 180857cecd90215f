"""What the ranks compare before a save or a load, so that all write, or read, one checkpoint."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from xxhash import xxh3_64, xxh3_64_hexdigest

from shardwise.checkpoint.contents import Key, RankState, RunState
from shardwise.checkpoint.folder import new_save_id
from shardwise.checkpoint.native.values import ValueEncoder, raw_bytes
from shardwise.checkpoint.native.writer import Shard
from shardwise.checkpoint.opening import Candidate, candidates
from shardwise.checkpoint.randomness import digest_random, equal_generators
from shardwise.comm import Mesh
from shardwise.errors import CheckpointError, ConfigError
from shardwise.storage.location import Location


def agree_on_save(
    mesh: Mesh, tag: str, asynchronous: bool, shards: Mapping[Key, Shard], run: RunState, own: RankState
) -> str:
    """Returns the save's id. Notes in `run` what the ranks share, and takes out of `own` what rank 0 has."""
    structure = [(key, each.values.dtype, key.kind == "buffer" or each.layout.shape) for key, each in shards.items()]
    facts: dict[str, Any] = {
        "tag": tag,
        "asynchronous": asynchronous,
        "tensors": xxh3_64_hexdigest(repr(structure).encode()),
    }
    facts["common_state"] = _digest_value(run.common_state, "the optimizer's state")
    client_digest = _digest_value(own.client_state or {}, "client_state")
    everyone = mesh.share([facts, new_save_id(), client_digest, digest_random(own.random)])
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
    run.equal_random = equal_generators([digests for *_, digests in everyone[:: mesh.partners.size]])
    if client_digest == first_digest:
        own.client_state = None
    return save_id


def own_buffers(mesh: Mesh, shards: Mapping[Key, Shard]) -> dict[str, torch.Tensor]:
    """Those that differ from rank 0's, as batch-norm statistics do."""
    buffers = {key.name: shard.values for key, shard in shards.items() if key.kind == "buffer"}
    if not buffers or mesh.world_size == 1:
        return {}
    digests = [_digest(str(buffer.shape), buffer) for buffer in buffers.values()]
    first = torch.tensor(digests, dtype=torch.int64, device=mesh.device)
    mesh.broadcast(first, 0, "save_checkpoint")
    differing = map(int.__ne__, digests, first.tolist())
    return {name: buffer for (name, buffer), differs in zip(buffers.items(), differing, strict=True) if differs}


def agreed_candidates(mesh: Mesh, root: Location, tag: Any, options: str) -> Iterator[Candidate]:
    """Rank 0 looks at the folder, so that all ranks try the same."""
    mesh.barrier(f"load_checkpoint with tag={tag}, {options}")
    found = candidates(root, tag)
    while (chosen := mesh.share(next(found, None) if mesh.rank == 0 else None)[0]) is not None:
        yield Candidate(*chosen)


def _digest_value(value: Any, name: str) -> int:
    encoder = ValueEncoder("")
    text = json.dumps(encoder.encode(value, name))
    return _digest(text, *encoder.attachments.values())


def _digest(text: str, *tensors: torch.Tensor) -> int:
    digest = xxh3_64(text.encode())
    for tensor in tensors:
        digest.update(raw_bytes(tensor).cpu().numpy().data)
    return digest.intdigest() >> 1  # fits an int64
