"""shardwise plan"""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from shardwise.cli.options import DATA_HELP, ChatTemplate, Columns, Json, Precision, Recompute, option, switch

_MOST_RANKS = _MOST_ROWS = 1 << 20
_LONGEST_ROW = 1 << 24


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="What shardwise train takes, or a config.json.")],
    memory: Annotated[str, option("SIZE", "Of one GPU, or for one CPU rank: 24GB, 80GiB.")],
    ranks: Annotated[int, option("N", "Over all hosts.", min=1, max=_MOST_RANKS)] = 1,
    out: Annotated[Path | None, option("FILE", "Write the config to this new file.")] = None,
    device: Annotated[
        Literal["cpu", "cuda"] | None, typer.Option(help="Default: cuda if this machine has it, else cpu.")
    ] = None,
    ranks_per_host: Annotated[
        int | None, option("N", "Default: the most, up to 8, that divide the ranks.", min=1)
    ] = None,
    host_memory: Annotated[str | None, option("SIZE", "Of one host, for all its ranks. Default: not checked.")] = None,
    nvme_path: Annotated[Path | None, option("DIR", "Allow offload to disk, in this folder of each host.")] = None,
    data: Annotated[list[str] | None, option("SOURCE", f"To count the steps of an epoch. {DATA_HELP}")] = None,
    columns: Columns = None,
    chat_template: ChatTemplate = None,
    seq_len: Annotated[
        int | None, option("L", "Tokens in a row. Default: as for train.", min=1, max=_LONGEST_ROW)
    ] = None,
    batch_size: Annotated[
        int | None, option("B", "Rows in a step. Default: 8, rounded up to the ranks.", min=1, max=_MOST_ROWS)
    ] = None,
    precision: Annotated[Precision | None, typer.Option(help="Default: bf16 for cuda, else fp32.")] = None,
    lora_rank: Annotated[int | None, option("R", "Plan for a LoRA adapter of this rank.", min=1, max=1 << 16)] = None,
    lora_targets: Annotated[str | None, option("NAMES", "As for train.")] = None,
    base_bits: Annotated[int | None, option("B", "As for train (QLoRA).", min=2, max=8)] = None,
    stage: Annotated[int | None, option("S", "Try only this ZeRO stage.", min=0, max=3)] = None,
    tp: Annotated[int | None, option("T", "Try only this tensor size.", min=1, max=256)] = None,
    sp: Annotated[int | None, option("N", "Try only this sequence size.", min=1, max=_MOST_RANKS)] = None,
    ep: Annotated[int | None, option("N", "Try only this expert size.", min=1, max=_MOST_RANKS)] = None,
    micro_batch_size: Annotated[
        int | None, option("M", "Most rows at once. Default: as train does, or else 1.", min=1)
    ] = None,
    recompute: Annotated[Recompute | None, typer.Option(help="Try only this mode of recomputing blocks.")] = None,
    activation_checkpointing: Annotated[
        bool | None, typer.Option(help="Is --recompute full, or none.", show_default=False)
    ] = None,
    compile: Annotated[bool, switch("--compile", "Put it into the config. The plan counts as if without.")] = False,
    offload_activations: Annotated[bool, switch("--offload-activations", "Keep a GPU's on its host.")] = False,
    optimizer_state: Annotated[Literal["fp32", "int8"], typer.Option(help="Of Adam's moments.")] = "fp32",
    show_all: Annotated[bool, switch("--all", "List every choice, and not the best of each kind.")] = False,
    as_json: Json = False,
) -> None:
    """Predict a run's memory and traffic, and find the cheapest settings that fit.

    Reads only the model's config, and for --data its tokenizer. The exit status is 1 if nothing fits.

    \b
    Example:
      shardwise plan HuggingFaceTB/SmolLM2-1.7B --ranks 4 --memory 24GB --device cuda --precision bf16 --out ds.json
    """
    from shardwise.cli.commands.plan_table import summarize
    from shardwise.cli.execute import execute
    from shardwise.config.schema import StepSettings
    from shardwise.recipes.finetune.chat_flags import ChatFlags
    from shardwise.recipes.finetune.settings import Flags, recompute_of
    from shardwise.recipes.finetune.training_data import DataFlags
    from shardwise.recipes.lora import LoraFlags
    from shardwise.recipes.plan.request import PlanRequest

    lora = LoraFlags(lora_rank, targets=lora_targets, base_bits=base_bits)
    mode = recompute_of(recompute, activation_checkpointing)
    step = StepSettings(compile=compile, offload_activations=offload_activations, optimizer_state=optimizer_state)
    flags = Flags(None, stage, batch_size, micro_batch_size, None, precision, tp, lora, recompute=mode, sp=sp, ep=ep)
    request = PlanRequest(
        model,
        ranks,
        memory,
        flags,
        seq_len,
        step,
        device,
        ranks_per_host,
        host_memory,
        nvme_path,
        out,
        data or (),
        DataFlags(columns, chat=ChatFlags(chat_template)),
    )
    if not execute(request, None, as_json, partial(summarize, show_all=show_all), alone=True)["fits"]:
        raise typer.Exit(1)
