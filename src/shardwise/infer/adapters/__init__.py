"""LoRA adapters at inference, in PEFT's format and with no need of PEFT."""

from shardwise.infer.adapters.shelf import Adapters
