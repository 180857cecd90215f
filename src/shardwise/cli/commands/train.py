"""shardwise train"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shardwise.cli.options import (
    RECOMPUTE_HELP,
    ChatTemplate,
    Columns,
    Data,
    Json,
    Model,
    Precision,
    Ranks,
    Recompute,
    option,
    switch,
)
from shardwise.cli.text import gigabytes


def train(
    model: Model,
    data: Data,
    out: Annotated[Path | None, option("DIR", "Gets the metrics, checkpoints, and DIR/model. Required.")] = None,
    columns: Columns = None,
    chat_template: ChatTemplate = None,
    add_tokens: Annotated[list[str] | None, option("A,B", "Special tokens to add to the model.")] = None,
    preview: Annotated[
        bool, switch("--preview", "Show the first rows with their targets marked, and the counts. Trains nothing.")
    ] = False,
    eval_data: Annotated[
        list[str] | None, option("SOURCE", "To validate on: data as for --data, or a share of that, such as 5%.")
    ] = None,
    eval_every: Annotated[int | None, option("K", "Steps between validations. Default: ten a run.", min=1)] = None,
    best: Annotated[
        bool, switch("--best", "Write DIR/model from the step with the lowest validation loss, not the last.")
    ] = False,
    from_scratch: Annotated[bool, switch("--from-scratch", "Take only MODEL's config and tokenizer.")] = False,
    report_to: Annotated[
        list[str] | None,
        option("NAME", "tensorboard (the default), csv, wandb, mlflow or none. Give it again for more."),
    ] = None,
    checkpoints: Annotated[
        str | None, option("URL", "Such as s3://bucket/run, or a folder. Default: DIR/checkpoints.")
    ] = None,
    ranks: Ranks = None,
    stage: Annotated[int | None, option("S", "ZeRO stage. Default: 3.", min=0, max=3)] = None,
    tp: Annotated[int | None, option("T", "Ranks that split each layer between them. Default: 1.", min=1)] = None,
    sp: Annotated[int | None, option("N", "Ranks that split each row between them. Default: 1.", min=1)] = None,
    ep: Annotated[int | None, option("N", "Ranks that split the experts between them. Default: 1.", min=1)] = None,
    steps: Annotated[int | None, option("K", "Optimizer steps. Default: one pass over the data.", min=1)] = None,
    epochs: Annotated[float | None, option("E", "Passes over the data, in place of --steps.")] = None,
    seq_len: Annotated[
        int | None, option("L", "Tokens in a row. Default: 256, or 2048 on a GPU, or more to fit the chats.", min=1)
    ] = None,
    batch_size: Annotated[
        int | None, option("B", "Rows in a step, over all ranks. Default: 8, or fewer long ones.", min=1)
    ] = None,
    micro_batch_size: Annotated[
        int | None, option("M", "Most rows that a rank runs at once. Default: 1,024 tokens' worth.", min=1)
    ] = None,
    lr: Annotated[
        float | None, option("RATE", "Peak learning rate. Default: 1e-4, or 1e-3 with LoRA; less for large models.")
    ] = None,
    scheduler: Annotated[
        Literal["cosine", "linear", "constant"] | None,
        typer.Option(help="How the rate falls to a tenth. Default: cosine."),
    ] = None,
    warmup: Annotated[float | None, option("W", "A share of the steps, or their number. Default: 0.1, or 100.")] = None,
    optimizer: Annotated[str | None, option("NAME", "Such as Lion, Muon or SGD. Default: AdamW.")] = None,
    weight_decay: Annotated[float | None, option("D", "Default: 0.")] = None,
    precision: Annotated[
        Precision | None,
        typer.Option(help="Of the passes. Default: fp32, or bf16 on a GPU that has it."),
    ] = None,
    compile: Annotated[bool, switch("--compile", "Compile each block. The first step takes longer.")] = False,
    recompute: Annotated[Recompute | None, typer.Option(help=RECOMPUTE_HELP)] = None,
    activation_checkpointing: Annotated[bool, switch("--activation-checkpointing", "Is --recompute full.")] = False,
    seed: Annotated[int, option("N", "For the data order and dropout.", min=0, max=2**32 - 1)] = 0,
    config: Annotated[Path | None, option("FILE", "A config in DeepSpeed's schema. Flags must agree with it.")] = None,
    save_every: Annotated[
        int | None, option("K", "Steps between checkpoints. Default: 10 minutes' worth.", min=1)
    ] = None,
    keep: Annotated[int | None, option("N", "Checkpoints to keep beside the best. Default: 2.", min=1)] = None,
    lora_rank: Annotated[
        int | None, option("R", "Train a LoRA adapter of this rank, and freeze the model.", min=1)
    ] = None,
    lora_alpha: Annotated[float | None, option("A", "The adapter is scaled by A / R. Default: 16.")] = None,
    lora_dropout: Annotated[float | None, option("P", "On the adapter's inputs. Default: 0.")] = None,
    lora_targets: Annotated[
        str | None, option("NAMES", "Such as q_proj,v_proj,experts. Default: all linear layers of the blocks.")
    ] = None,
    base_bits: Annotated[
        int | None, option("B", "Keep the frozen blocks packed at B bits (QLoRA).", min=2, max=8)
    ] = None,
    merge: Annotated[
        bool, switch("--merge", "Write DIR/model with the adapter merged in, and not the adapter alone.")
    ] = False,
    overwrite: Annotated[
        bool, switch("--overwrite", "Replace another run, or another model, in DIR. The same run still goes on.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a causal language model on texts or conversations.

    Ctrl-C or SIGTERM saves and stops. Run the same command again to go on, on any number of ranks.

    \b
    Example:
      shardwise train HuggingFaceTB/SmolLM2-135M --data notes.txt --out run --ranks 2 --stage 3 --steps 20
    """
    from shardwise.cli.execute import execute
    from shardwise.recipes.finetune.chat_flags import ChatFlags
    from shardwise.recipes.finetune.preview import PreviewRequest
    from shardwise.recipes.finetune.request import TrainRequest
    from shardwise.recipes.finetune.schedule import RateCurve
    from shardwise.recipes.finetune.settings import DEFAULT_KEEP, Flags, Saving, recompute_of
    from shardwise.recipes.finetune.training_data import DataFlags
    from shardwise.recipes.lora import LoraFlags

    reading = DataFlags(columns, tuple(eval_data or ()), ChatFlags(chat_template, tuple(add_tokens or ())))
    if preview:
        execute(PreviewRequest(model, data, reading, seq_len), None, as_json, _show_preview, alone=True)
        return
    if out is None:
        raise typer.BadParameter("give the folder for the run, or add --preview.", param_hint="--out")
    lora = LoraFlags(lora_rank, lora_alpha, lora_dropout, lora_targets, merge, base_bits)
    mode = recompute_of(recompute, activation_checkpointing or None)
    flags = Flags(config, stage, batch_size, micro_batch_size, lr, precision, tp, lora, compile or None, mode, sp, ep)
    flags = replace(flags, optimizer=optimizer, weight_decay=weight_decay, schedule=RateCurve(scheduler, warmup))
    saving = Saving(save_every, keep or DEFAULT_KEEP, overwrite, checkpoints, best)
    request = TrainRequest(
        model, data, out, flags, steps, seq_len, seed, saving, epochs, reading, eval_every, from_scratch
    )
    request = replace(request, report_to=tuple(report_to or request.report_to))
    execute(request, ranks, as_json, summarize)


def _show_preview(result: dict[str, Any]) -> str:
    blocks = []
    for number, sample in enumerate(result["samples"], 1):
        text = "".join(f"⟦{part['text']}⟧" if part["target"] else part["text"] for part in sample["parts"])
        blocks.append(f"--- Document {number}, with its targets in ⟦ ⟧\n{text}{'' if sample['is_whole'] else ' …'}")
    stops = f"\nReplies end with {' '.join(result['stop_tokens'])}" * bool(result["stop_tokens"])
    return "\n\n".join([*blocks, result["summary"] + stops])


def summarize(result: dict[str, Any]) -> str:
    losses, skipped = result["losses"], result["skipped_steps"]
    first = "" if math.isnan(losses[0]) else f"{losses[0]:.3f} "  # the earlier steps' record may be gone
    lines = [
        f"Loss {first}-> {losses[-1]:.3f} in {len(losses):,} steps, at {result['tokens_per_second']:,.0f} "
        f"tokens/s and at most {gigabytes(result['peak_memory_bytes'])} a rank."
    ]
    if result["resumed_from"] == result["steps"]:
        lines.insert(0, "The run was finished already, so nothing was trained.")
    if evals := dict(result["eval_losses"]):
        lines.append(f"Validation loss {evals[min(evals)]:.3f} -> {evals[max(evals)]:.3f}.")
    if (best := result["best_step"]) not in (None, result["steps"]):
        how = (
            "which the model is from" if result["model_step"] == best else "whose checkpoint is kept: --best writes it"
        )
        lines[-1] += f" It was lowest, {evals[best]:.3f}, after step {best:,}, {how}."
    if skipped:
        lines.append(f"{skipped:,} of the steps were skipped, as their gradients were not finite.")
    if result["model"]:
        lines.append(f"The {'adapter' if result['adapter'] else 'model'} is in {result['model']}")
    return "\n".join(lines)
