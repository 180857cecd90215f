"""shardwise generate"""

from typing import Annotated, Any

import typer

from shardwise.cli.options import Json
from shardwise.recipes.generate.flags import MAX_NEW_TOKENS, Sampling
from shardwise.recipes.generate.request import GenerateRequest

_MODEL = "A hub id, a Hugging Face or quantized folder, an adapter, a checkpoint, or the --out of shardwise train."
_DTYPE = "int8, int4 (or int2 to int7), bf16, fp16 or fp32. Default: as the model is stored."


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Repeat it for a batch. Leave it out to chat.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(metavar="TYPE", help=_DTYPE)] = None,
    tp: Annotated[int | None, typer.Option(metavar="T", min=1, help="Ranks to split the model over.")] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest reply.")] = MAX_NEW_TOKENS,
    adapter: Annotated[str | None, typer.Option(metavar="DIR", help="A LoRA adapter's folder or hub id.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="DIR", help="A tokenizer's folder or hub id. Default: the model's.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for the chat template.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    temperature: Annotated[float | None, typer.Option(metavar="X", min=0, help="Sample. 0 is greedy.")] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", min=0, help="Sample among the K likeliest tokens. 0 allows all.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", min=0, max=1, help="Sample among the likeliest that add up to P.")
    ] = None,
    min_p: Annotated[
        float | None, typer.Option(metavar="P", min=0, max=1, help="Sample among those P times as likely as the best.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(metavar="X", help="Above 1, tokens that have come before are less likely.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**63, help="Makes a sample repeatable.")] = None,
    as_json: Json = False,
) -> None:
    """Stream a model's reply to a prompt, or chat with it. Greedy unless asked to sample.

    \b
    Example:
      shardwise generate HuggingFaceTB/SmolLM2-135M-Instruct --dtype int8 --prompt "Why is the sky blue?"
    """
    from shardwise.cli.commands.chat import ChatRequest
    from shardwise.cli.execute import execute

    prompts, sampling = tuple(prompt or ()), Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed)
    request = GenerateRequest(
        model, prompts, dtype, adapter, tokenizer, system, raw, max_new_tokens, sampling, streams=not as_json
    )
    execute(request if prompts else ChatRequest(request), tp, as_json, _numbered if len(prompts) > 1 else _streamed)


def _numbered(result: dict[str, Any]) -> str:
    return "\n\n".join(f"[{number}] {text}" for number, text in enumerate(result["texts"], 1))


def _streamed(_: dict[str, Any]) -> str:
    return ""
