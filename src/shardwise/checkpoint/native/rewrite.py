"""Writes any opened checkpoint in our format, in one process and one tensor at a time."""

import math
import os

import torch

from shardwise.checkpoint.contents import Checkpoint
from shardwise.checkpoint.folder import as_tag, new_save_id
from shardwise.checkpoint.native.manifest import ManifestEntry, box_name, rank_file_name
from shardwise.checkpoint.native.publication import Publication
from shardwise.checkpoint.native.writer import draft_manifest, encode_rank_state, encode_run, specs_of, write_file
from shardwise.layout import SHARD, Box, Layout, MeshShape
from shardwise.storage import TensorSpec
from shardwise.storage.location import Location, as_location


def write_checkpoint(source: Checkpoint, folder: str | os.PathLike[str] | Location, tag: str) -> Location:
    """Publishes it as any save does, makes it `latest`, and returns the tag's folder."""
    publication = Publication(as_location(folder), as_tag(tag), new_save_id())
    run, attachments = encode_run(source.run)
    for rank, state in enumerate(source.run.ranks):
        attachments |= encode_rank_state(rank, state)
    entries = {
        key: ManifestEntry(stored, Layout.of(stored.shape, MeshShape(), shard_axes=(SHARD,)))
        for key, stored in source.tensors.items()
    }
    manifest = draft_manifest(publication.save_id, entries, run, rank_states=len(source.run.ranks))
    keys = {box_name(key, Box.whole(each.shape)): key for key, each in source.tensors.items() if math.prod(each.shape)}
    specs = {name: TensorSpec(source.tensors[key].shape, source.tensors[key].dtype) for name, key in keys.items()}

    def fetch(name: str) -> torch.Tensor:
        return source.read(keys[name]) if name in keys else attachments[name]

    try:
        publication.begin()
        publication.recover()
        path = publication.folder / rank_file_name(0, publication.save_id)
        manifest.files = [write_file(path, specs | specs_of(attachments), fetch)]
        publication.publish(manifest)
    except BaseException:
        publication.abandon()
        raise
    return publication.folder
