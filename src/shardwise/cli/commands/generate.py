"""shardwise generate"""

from typing import Annotated, Any

import typer

from shardwise.cli.options import Json, option, switch
from shardwise.recipes.generate.flags import MAX_NEW_TOKENS, Sampling
from shardwise.recipes.generate.request import GenerateRequest

_MODEL = "A hub id, a Hugging Face or quantized folder, an adapter, a checkpoint, or the --out of shardwise train."
_DTYPE = "int8, int4 (or int2 to int7), bf16, fp16 or fp32. Default: as the model is stored."


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    prompt: Annotated[list[str] | None, option("TEXT", "Repeat it for a batch. Leave it out to chat.")] = None,
    dtype: Annotated[str | None, option("TYPE", _DTYPE)] = None,
    tp: Annotated[int | None, option("T", "Ranks to split the model over.", min=1)] = None,
    max_new_tokens: Annotated[int, option("N", "The longest reply.", min=1)] = MAX_NEW_TOKENS,
    adapter: Annotated[str | None, option("DIR", "A LoRA adapter's folder or hub id.")] = None,
    tokenizer: Annotated[str | None, option("DIR", "A tokenizer's folder or hub id. Default: the model's.")] = None,
    system: Annotated[str | None, option("TEXT", "A system message for the chat template.")] = None,
    raw: Annotated[bool, switch("--raw", "Continue the prompt as it is, with no chat template.")] = False,
    temperature: Annotated[float | None, option("X", "Sample. 0 is greedy.", min=0)] = None,
    top_k: Annotated[int | None, option("K", "Sample among the K likeliest tokens. 0 allows all.", min=0)] = None,
    top_p: Annotated[float | None, option("P", "Sample among the likeliest that add up to P.", min=0, max=1)] = None,
    min_p: Annotated[
        float | None, option("P", "Sample among those P times as likely as the best.", min=0, max=1)
    ] = None,
    repetition_penalty: Annotated[
        float | None, option("X", "Above 1, tokens that have come before are less likely.")
    ] = None,
    seed: Annotated[int | None, option("N", "Makes a sample repeatable.", min=0, max=2**63)] = None,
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
