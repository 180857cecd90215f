"""shardwise eval"""

from typing import Annotated, Any

import typer

from shardwise.cli.options import Columns, Data, Json, Model, Precision, Ranks, option


def evaluate(
    model: Model,
    data: Data,
    columns: Columns = None,
    against: Annotated[str | None, option("MODEL", "Also measure this model's perplexity, and the KL from it.")] = None,
    max_tokens: Annotated[int | None, option("N", "Score only the data's first N predicted tokens.", min=1)] = None,
    seq_len: Annotated[int | None, option("L", "Tokens in a row. Default: 1024.", min=1)] = None,
    ranks: Ranks = None,
    precision: Annotated[Precision, typer.Option(help="Of the forward pass.")] = "fp32",
    as_json: Json = False,
) -> None:
    """Measure a model's perplexity, and its KL divergence from another.

    \b
    Example:
      shardwise eval run/model --data held-out.txt --against HuggingFaceTB/SmolLM2-135M --max-tokens 4096
    """
    from shardwise.cli.execute import execute
    from shardwise.recipes.evaluate.request import EvalRequest

    execute(EvalRequest(model, data, against, max_tokens, seq_len, precision, columns), ranks, as_json, _summarize)


def _summarize(result: dict[str, Any]) -> str:
    lines = [f"Perplexity {result['perplexity']:,.3f} on {result['tokens']:,} predicted tokens: {result['model']}."]
    if result["against"] is not None:
        lines.append(f"Perplexity {result['perplexity_against']:,.3f} on the same: {result['against']}.")
        lines.append(f"KL {result['kl']:.4g} nats a token.")
    if result["context_tokens"]:
        lines.append(f"Of a chat only the replies are predicted: {result['context_tokens']:,} more tokens are prompts.")
    return "\n".join(lines)
