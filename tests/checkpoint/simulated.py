"""Ranks of any mesh, played in turn by one process."""

import torch

from shardwise.checkpoint.contents import RunState
from shardwise.checkpoint.folder import new_save_id
from shardwise.checkpoint.native.publication import Publication
from shardwise.checkpoint.native.writer import Shard, draft_manifest, encode_run, entries_of, own_boxes, write_tensors
from shardwise.layout import SHARD, TENSOR, Box

PADDING = -7


def shard_of(whole, layout, rank):
    """Cut with narrow, cat and chunk, so that it does not depend on the boxes that it is to check."""
    local, cut, (data, tensor) = whole, layout.cut, divmod(rank, layout.mesh.size(TENSOR))
    if cut is not None:
        spans = cut.spans(layout.mesh.size(TENSOR), tensor)
        local = torch.cat([whole.narrow(cut.dim, start, stop - start) for start, stop, _ in spans], cut.dim)
        missing = Box.whole(local.shape).along(
            cut.dim, local.shape[cut.dim], layout.unsharded.shard_shape(rank)[cut.dim]
        )
        local = torch.cat([local, local.new_full(missing.shape, PADDING)], cut.dim)
    if not layout.sharded:
        return local
    if not local.ndim:
        return local if data == 0 else local.new_empty(0)
    chunks = local.chunk(layout.shard_size) if len(local) else ()
    return chunks[data] if data < len(chunks) else local[:0]


def save_simulated(root, tensors, layouts, run=None, tag="tag", chunk_bytes=64):
    mesh = next(iter(layouts.values())).mesh
    publication, files = Publication(root, tag, new_save_id()), []
    content, attachments = encode_run(run or RunState())
    publication.begin()
    for rank in range(mesh.ranks):
        shards = {key: Shard(layouts[key], shard_of(whole, layouts[key], rank)) for key, whole in tensors.items()}
        boxes = own_boxes(shards, rank) | (attachments if rank == 0 else {})
        files.append(write_tensors(publication.folder, rank, publication.save_id, boxes, chunk_bytes))
    sizes = {"data_size": mesh.size(SHARD), "tensor_size": mesh.size(TENSOR), "chunk_bytes": chunk_bytes}
    manifest = draft_manifest(publication.save_id, entries_of(shards), content, **sizes)
    manifest.files = files
    publication.publish(manifest)
    return publication.folder


def load_shard(checkpoint, key, layout, rank, dtype=None):
    out = torch.full(layout.shard_shape(rank), PADDING, dtype=dtype or checkpoint.tensors[key].dtype)
    checkpoint.read_into(key, layout.pieces(rank), out, layout.shape)
    return out
