"""A run's settings in words: for the terminal, the trackers and the model card."""

import math
from typing import TYPE_CHECKING, Any

from shardwise.materialize.report import listing

if TYPE_CHECKING:
    from shardwise.recipes.finetune.job import Finetune


def settings_of(job: "Finetune") -> dict[str, Any]:
    """Those that decide the result."""
    terms, schedule, config = job.terms, job.settings.schedule, job.terms.config
    return {
        "steps": terms.steps,
        "epochs": round(terms.steps * terms.batch_size / job.tokens.rows, 2),
        "batch_size": terms.batch_size,
        "seq_len": terms.seq_len,
        "optimizer": job.settings.config["optimizer"]["type"],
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


def describe_run(job: "Finetune", ranks: int) -> list[str]:
    parsed, own = job.settings.parsed, settings_of(job)
    axes = {"sequence": parsed.sequence_size, "tensor": parsed.tensor_size}
    split, experts = math.prod(axes.values()), parsed.expert_size
    copies, mesh = ranks // split, "".join(f" x {size} {name}" for name, size in axes.items() if size > 1)
    lines = [
        f"{own['steps']:,} steps of {own['batch_size']} x {own['seq_len']} tokens, {own['epochs']:,.2f} passes over "
        f"the data; ZeRO stage {parsed.stage} on {ranks} rank{'s' * (ranks > 1)}"
        f"{f', {copies} data{mesh}' * (split > 1)}{f', with the experts split over {experts}' * (experts > 1)}.",
        f"{own['optimizer']} in {own['precision']} at a rate of {own['lr']:g}, {own['scheduler']} after "
        f"{own['warmup_steps']:,} steps of warm-up, with weight decay {own['weight_decay']}"
        f"{f'; validation every {job.validation.every:,} steps' if job.validation else ''}.",
    ]
    if job.lora:
        lines.append(f"LoRA of rank {job.lora.rank} on {listing(job.lora.targets)}.")
    if own["batch_size"] < copies:
        lines.append(f"Only {own['batch_size'] * split} of the {ranks} ranks get a row. Raise --batch-size to use all.")
    return lines
