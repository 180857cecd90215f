"""`OnDevice`, and meta tensors into shards."""

from shardwise.materialize.buffers import materialize_buffers
from shardwise.materialize.recording.on_device import OnDevice
from shardwise.materialize.replace import replace_data
from shardwise.materialize.source import Source
