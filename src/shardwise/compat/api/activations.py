"""`deepspeed.checkpointing`: activation checkpointing, which here is torch's."""

import logging
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from shardwise.errors import ConfigError

_configured = False


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function`, keeps none of its activations, and calls it again in the backward pass."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(mpu_: None = None, deepspeed_config: Any = None, *hints: Any, **named_hints: Any) -> None:
    """Its settings move activations about and change no result. They are reported as hints."""
    global _configured
    if mpu_ is not None:
        raise ConfigError("checkpointing.configure cannot take an mpu. Pass None, and set tensor_parallel instead.")
    if any((*hints, *named_hints.values())) and not _configured:
        logging.getLogger("shardwise").warning("The options of checkpointing.configure are hints, and change nothing.")
    _configured = True


def is_configured() -> bool:
    return _configured


def reset() -> None:
    """Not needed: no buffers are kept between passes."""
