"""Tells `shardwise train`, before any rank starts, that its run would not fit, and what would."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwise.errors import ConfigError, ModelError
from shardwise.launch.events import ignore
from shardwise.recipes.finetune.settings import Flags, Settings
from shardwise.recipes.lora import Lora
from shardwise.recipes.plan.choices import Choice, Splits, splits_to_try
from shardwise.recipes.plan.hardware import Hardware
from shardwise.recipes.plan.proposal import cheapest
from shardwise.recipes.plan.search import Search

_PROCESS, _BYTES_A_WEIGHT, _BYTES_A_FEATURE = 2e9, 32, 256  # more than any run takes


def advise(
    name: str, config: Any, settings: Settings, seq_len: int, lora: Lora | None, hardware: Hardware
) -> str | None:
    """None if the run fits, or if that cannot be told."""
    parsed = settings.parsed
    search = Search(
        name,
        config,
        hardware,
        seq_len,
        parsed.train_batch_size,
        parsed.precision or "fp32",
        lora,
        stages=[parsed.stage],
        splits=[Splits(parsed.tensor_size, parsed.sequence_size, parsed.expert_size)],
        recomputations=[parsed.step.recompute],
        micro_batch_size=parsed.micro_batch_size,
        step=parsed.step,
    )
    places = parsed.offload_optimizer.device, parsed.offload_param.device
    with suppress(ConfigError, ModelError):
        if _fits_by_far(search, parsed.micro_batch_size):
            return None
        alike = (each for each in search.run(ignore)[1] if each.choice.shard_size == parsed.shard_size)
        own = next(
            (each for each in alike if (each.choice.offload_optimizer, each.choice.offload_param) == places), None
        )
        if own is None or own.memory.peak <= hardware.memory:
            return None
        wider = {
            "splits": splits_to_try(hardware, config, seq_len, Flags()),
            "recomputations": ["none", "selective", "full"],
        }
        estimates = replace(search, stages=[0, 1, 2, 3], micro_batch_size=None, **wider).run(ignore)[1]  # type: ignore[arg-type]
        best = cheapest([each for each in estimates if not each.choice.uses_disk], search.batch_size)
        remedy = "No setting fits without offload to disk: `shardwise plan` says more."
        return (
            f"Warning: a rank will need about {own.memory.peak / 1e9:,.1f} GB, and has {hardware.memory / 1e9:,.1f}. "
            + (remedy if best is None else f"The cheapest setting that fits is {_as_flags(best.choice)}.")
        )
    return None


def _fits_by_far(search: Search, rows: int) -> bool:
    """Spares a small run the seconds of a trace."""
    text, weights = search.config.get_text_config(), sum(param.numel() for param in search.build().parameters())
    layers, width = getattr(text, "num_hidden_layers", 0), getattr(text, "hidden_size", 0)
    by_token = _BYTES_A_FEATURE * layers * width + 16 * getattr(text, "vocab_size", 0)
    return _PROCESS + _BYTES_A_WEIGHT * weights + rows * search.seq_len * by_token <= search.hardware.memory


def _as_flags(choice: Choice) -> str:
    flags = f"--stage {choice.stage} --micro-batch-size {choice.micro_batch_size} --recompute {choice.recompute}"
    sizes = {"tp": choice.tensor_size, "sp": choice.sequence_size, "ep": choice.expert_size}
    flags += "".join(f" --{name} {size}" for name, size in sizes.items() if size > 1)
    keys = [f"{key}.device = cpu" for key in ("offload_optimizer", "offload_param") if getattr(choice, key) != "none"]
    keys += [f"mics_shard_size = {choice.shard_size * choice.sequence_size}"] * (choice.shard_size < choice.data_size)
    return flags + f", with {' and '.join(keys)} under zero_optimization in --config" * bool(keys)
