"""DeepSpeed's checkpoints, read and written without DeepSpeed."""

from shardwise.checkpoint.deepspeed.folders import is_deepspeed_checkpoint
from shardwise.checkpoint.deepspeed.opening import open_deepspeed
from shardwise.checkpoint.deepspeed.reader import DeepSpeedCheckpoint
from shardwise.checkpoint.deepspeed.to_universal import write_universal

__all__ = ["DeepSpeedCheckpoint", "is_deepspeed_checkpoint", "open_deepspeed", "write_universal"]
