"""shardwise plan"""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, cast

import typer

from shardwise.cli.options import Json, Precision

_MOST_RANKS = _MOST_ROWS = 1 << 20
_LONGEST_ROW = 1 << 24


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="What shardwise train takes, or a config.json.")],
    memory: Annotated[str, typer.Option(metavar="SIZE", help="Of one GPU, or for one CPU rank: 24GB, 80GiB.")],
    ranks: Annotated[int, typer.Option(metavar="N", min=1, max=_MOST_RANKS, help="Over all hosts.")] = 1,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the config to this new file.")] = None,
    device: Annotated[Device | None, typer.Option(help="Default: cuda if this machine has it, else cpu.")] = None,
    ranks_per_host: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Default: the most, up to 8, that divide the ranks.")
    ] = None,
    host_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of one host, for all its ranks. Default: not checked.")
    ] = None,
    nvme_path: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Allow offload to disk, in this folder of each host.")
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(metavar="L", min=1, max=_LONGEST_ROW, help="Tokens in a row. Default: 256.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(metavar="B", min=1, max=_MOST_ROWS, help="Rows in a step. Default: 8, rounded up to the ranks."),
    ] = None,
    precision: Annotated[Precision, typer.Option(help="Of the forward and backward pass.")] = Precision.fp32,
    lora_rank: Annotated[
        int | None, typer.Option(metavar="R", min=1, max=1 << 16, help="Plan for a LoRA adapter of this rank.")
    ] = None,
    lora_targets: Annotated[str | None, typer.Option(metavar="NAMES", help="As for train.")] = None,
    base_bits: Annotated[int | None, typer.Option(metavar="B", min=2, max=8, help="As for train (QLoRA).")] = None,
    stage: Annotated[int | None, typer.Option(metavar="S", min=0, max=3, help="Try only this ZeRO stage.")] = None,
    tp: Annotated[int | None, typer.Option(metavar="T", min=1, max=256, help="Try only this tensor size.")] = None,
    micro_batch_size: Annotated[
        int | None, typer.Option(metavar="M", min=1, help="Most rows at once. Default: as train does, or else 1.")
    ] = None,
    activation_checkpointing: Annotated[
        bool | None, typer.Option(help="Try only with, or only without, recomputing blocks.", show_default=False)
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every choice, and not the best of each kind.")] = False,
    as_json: Json = False,
) -> None:
    """Predict a run's memory and traffic, and find the cheapest settings that fit.

    Reads only the model's config. The exit status is 1 if nothing fits.

    \b
    Example:
      shardwise plan HuggingFaceTB/SmolLM2-1.7B --ranks 4 --memory 24GB --device cuda --precision bf16 --out ds.json
    """
    from shardwise.cli.commands.plan_table import summarize
    from shardwise.cli.execute import execute
    from shardwise.recipes.finetune.settings import Flags
    from shardwise.recipes.lora import LoraFlags
    from shardwise.recipes.plan.request import PlanRequest

    lora = LoraFlags(lora_rank, targets=lora_targets, base_bits=base_bits)
    flags = Flags(None, stage, batch_size, micro_batch_size, None, precision.value, tp, lora)
    kind = cast(Literal["cpu", "cuda"], device.value) if device else None
    request = PlanRequest(
        model,
        ranks,
        memory,
        flags,
        seq_len,
        activation_checkpointing,
        kind,
        ranks_per_host,
        host_memory,
        nvme_path,
        out,
    )
    if not execute(request, None, as_json, partial(summarize, show_all=show_all), alone=True)["fits"]:
        raise typer.Exit(1)
