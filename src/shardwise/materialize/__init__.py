"""`OnDevice`, and meta tensors into shards."""

from shardwise.materialize.on_device import OnDevice
from shardwise.materialize.replace import materialize_buffers, replace_data
from shardwise.materialize.source import Source, open_source

__all__ = ["OnDevice", "Source", "materialize_buffers", "open_source", "replace_data"]
