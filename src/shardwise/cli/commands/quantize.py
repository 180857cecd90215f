"""shardwise quantize"""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from shardwise.cli.options import DATA_HELP, Columns, Json, option, switch
from shardwise.recipes.quantize.flags import RECOVER_TOKENS, SEQ_LEN, TOKENS
from shardwise.recipes.quantize.request import QuantizeRequest

_DATA = f"To calibrate on; with rtn it is only scored. {DATA_HELP}"
Method = Literal["curvature", "rtn"]
FileFormat = Literal["shardwise", "gguf", "compressed-tensors"]


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a folder, an adapter, a checkpoint or a run of `train`.")
    ],
    bits: Annotated[float, option("B", "The most bits a weight, as a mean over the blocks, scales included.")],
    out: Annotated[Path, option("DIR", "Where to write. For GGUF it may be a file, NAME.gguf.")],
    data: Annotated[list[str] | None, option("SOURCE", _DATA)] = None,
    columns: Columns = None,
    method: Annotated[
        Method, typer.Option(help="curvature gives bits to the matrices that need them. rtn rounds at one width.")
    ] = "curvature",
    file_format: Annotated[
        FileFormat, typer.Option("--format", help="For init_inference, for llama.cpp, or for vLLM.")
    ] = "shardwise",
    tokens: Annotated[int | None, option("N", f"To take from all over --data. Default: {TOKENS}.", min=2)] = None,
    seq_len: Annotated[int | None, option("L", f"Tokens in a row. Default: {SEQ_LEN}.", min=2)] = None,
    held_out: Annotated[
        list[str] | None, option("SOURCE", "Measure perplexity and KL on this. Default: a part of --data.")
    ] = None,
    embedding_bits: Annotated[
        int | None,
        option("N", "Of a code in the embedding and the output layer. Default: 8; chosen for GGUF.", min=2, max=8),
    ] = None,
    tokenizer: Annotated[str | None, option("MODEL", "Take the tokenizer from here: a checkpoint holds none.")] = None,
    recover: Annotated[int, option("STEPS", "Then train the scales toward the original's predictions.", min=0)] = 0,
    recover_tokens: Annotated[
        int | None, option("N", f"In a step of --recover. Default: {RECOVER_TOKENS}.", min=4)
    ] = None,
    ranks: Annotated[int | None, option("N", "Processes to share the work. Default: 1.", min=1)] = None,
    overwrite: Annotated[
        bool, switch("--overwrite", "Replace what is at --out, even if it was not made from MODEL.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compress a model's weights to a budget of bits, and report what that costs.

    \b
    Example:
      shardwise quantize HuggingFaceTB/SmolLM2-135M --bits 4.5 --data notes.txt --out smol-4bit
    """
    from shardwise.cli.execute import execute

    asked = method, file_format, embedding_bits, tokenizer, tokens, seq_len, held_out, overwrite, columns
    request = QuantizeRequest(model, bits, out.expanduser(), data, *asked, recover, recover_tokens)
    execute(request, ranks, as_json, summarize, alone=ranks in (None, 1))


def summarize(result: dict[str, Any]) -> str:
    wrote = f"Wrote {result['path']}, with this report in {result['picture']} and {Path(result['report']).name}"
    return f"{result['table']}\n\n{wrote}"
