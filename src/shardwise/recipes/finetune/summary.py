"""A run's settings in words: for the terminal, the trackers and the model card."""

import math
from typing import Any

from shardwise.data.tokenfile import TokenFile
from shardwise.materialize.report import listing
from shardwise.recipes.finetune.continuity import Terms
from shardwise.recipes.finetune.settings import Settings
from shardwise.recipes.finetune.validation import Validation
from shardwise.recipes.lora import Lora


def settings_of(terms: Terms, settings: Settings, tokens: TokenFile) -> dict[str, Any]:
    """Those that decide the result."""
    schedule, config = settings.schedule, terms.config
    return {
        "steps": terms.steps,
        "epochs": round(terms.steps * terms.batch_size / tokens.rows, 2),
        "batch_size": terms.batch_size,
        "seq_len": terms.seq_len,
        "optimizer": settings.config["optimizer"]["type"],
        "lr": config["optimizer.params.lr"],
        "weight_decay": config.get("optimizer.params.weight_decay", "the optimizer's default"),
        "scheduler": (schedule.decay or "cosine") if schedule else config.get("scheduler.type", "constant"),
        "warmup_steps": (
            schedule.warmup_steps(terms.steps) if schedule else config.get("scheduler.params.warmup_num_steps", 0)
        ),
        "precision": terms.precision,
        "seed": terms.seed,
        **{flag.removeprefix("--").replace("-", "_"): value for flag, value in terms.lora.items()},
    }


def describe_run(
    own: dict[str, Any], settings: Settings, lora: Lora | None, validation: Validation | None, ranks: int
) -> list[str]:
    """`own` is what `settings_of` gives."""
    parsed = settings.parsed
    axes = {"sequence": parsed.sequence_size, "tensor": parsed.tensor_size}
    split, experts = math.prod(axes.values()), parsed.expert_size
    copies, mesh = ranks // split, "".join(f" x {size} {name}" for name, size in axes.items() if size > 1)
    lines = [
        f"{own['steps']:,} steps of {own['batch_size']} x {own['seq_len']} tokens, {own['epochs']:,.2f} passes over "
        f"the data; ZeRO stage {parsed.stage} on {ranks} rank{'s' * (ranks > 1)}"
        f"{f', {copies} data{mesh}' * (split > 1)}{f', with the experts split over {experts}' * (experts > 1)}.",
        f"{own['optimizer']} in {own['precision']} at a rate of {own['lr']:g}, {own['scheduler']} after "
        f"{own['warmup_steps']:,} steps of warm-up, with weight decay {own['weight_decay']}"
        f"{f'; validation every {validation.every:,} steps' if validation else ''}.",
    ]
    if lora:
        lines.append(f"LoRA of rank {lora.rank} on {listing(lora.targets)}.")
    if own["batch_size"] < copies:
        lines.append(f"Only {own['batch_size'] * split} of the {ranks} ranks get a row. Raise --batch-size to use all.")
    return lines
