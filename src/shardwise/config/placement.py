"""Where the sharded state lives: on which ranks, and in which memory."""

from shardwise.config.environment import is_elastic
from shardwise.config.reader import Document
from shardwise.config.schema import Offload, Settings

_OLD_SWITCHES = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}


def offload_of(document: Document, settings: Settings, name: str) -> Offload:
    zero, key = settings.zero_optimization, f"zero_optimization.{name}.device"
    block: Offload = getattr(zero, name)
    if block.device == "none" and getattr(zero, _OLD_SWITCHES[name]):
        block, key = Offload(device="cpu"), f"zero_optimization.{_OLD_SWITCHES[name]}"
    if block.device != "none" and name == "offload_param" and zero.stage != 3:
        raise document.error(
            key, f"'{key}' needs sharded parameters, which stage {zero.stage} lacks. Use stage 3, or remove it."
        )
    if block.device == "nvme" and not block.nvme_path:
        raise document.error(key, f"'{key}' is nvme, but no folder is given. Set 'nvme_path' beside it.")
    return block


def shard_size_of(document: Document, settings: Settings, data_size: int, hints: list[str]) -> int:
    size, key = settings.zero_optimization.mics_shard_size, "zero_optimization.mics_shard_size"
    if size < 1 or size >= data_size:  # a job that has lost hosts may have fewer ranks than a group
        return data_size
    if data_size % size and is_elastic():  # larger groups, since smaller ones might not hold the state
        size = divisor_from(data_size, size)
        hints.append(f"{key} (an elastic job takes groups of {size} on these ranks)")
    if data_size % size:
        raise document.error(
            key, f"'{key}' is {size}, which does not divide {data_size} data rank(s). Use a divisor, or remove it."
        )
    return size


def divisor_from(number: int, least: int) -> int:
    """The first divisor of `number` from `least` on, or else `number` itself."""
    return next((each for each in range(least, number) if number % each == 0), number)
