"""Validated settings, in DeepSpeed's schema. Imports no torch."""

from shardwise.config.reader import ConfigSource, read_config
from shardwise.config.resolve import Config, load_config
from shardwise.config.schema import Component, Fp16Settings, Offload
from shardwise.config.spelling import did_you_mean
