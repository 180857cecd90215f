"""The model card: how a tuned model was made, and its losses. It may be published, so it names no local folder."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from shardwise.models import ModelSource
from shardwise.recipes.finetune.continuity import Record

CARD = "README.md"
_MOST_ROWS = 20


def model_card(
    base: ModelSource,
    record: Record,
    settings: dict[str, Any],
    losses: Mapping[int, float],
    step: int,
    is_adapter: bool,
) -> str:
    """`step` is that of the weights."""
    terms, name = record.terms, base.repo or PurePath(base.name).name
    metadata: dict[str, Any] = {"library_name": "peft" if is_adapter else "transformers"}
    metadata |= {"pipeline_tag": "text-generation", "tags": ["shardwise"]}
    if base.repo and not terms.from_scratch:
        metadata["base_model"] = base.repo
    kind = "Trained from scratch with the config of" if terms.from_scratch else "A fine-tune of"
    data = ", ".join(_code(PurePath(each).name) for each in terms.data.split(", "))
    evals = dict(map(tuple, record.evals))  # type: ignore[arg-type]
    steps = sorted({*evals, step} if evals else range(1, record.step + 1))
    shown = sorted({*steps[:: math.ceil(len(steps) / _MOST_ROWS)], step, steps[-1]})
    lines = [
        *("---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---", ""),
        f"# {'A LoRA adapter for' if is_adapter else kind} {_code(name)}",
        "",
        f"Made by `shardwise train` from {data}. The run trained on {record.tokens:,} target tokens in "
        f"{record.step:,} steps, and these are the weights of step {step:,}.",
        *("", "## Settings", "", "| Setting | Value |", "|---|---|"),
        *(f"| {key} | {_code(str(value))} |" for key, value in settings.items()),
        *("", "## Losses", "", "| Step | Training | Validation |", "|---|---|---|"),
        *(f"| {each} | {_number(losses.get(each))} | {_number(evals.get(each))} |" for each in shown),
    ]
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """Whatever a name holds, it stays text."""
    return "`" + re.sub(r"[`|\x00-\x1f\x7f\ud800-\udfff]", "?", text) + "`"


def _number(loss: float | None) -> str:
    return "" if loss is None or not math.isfinite(loss) else f"{loss:.4f}"
