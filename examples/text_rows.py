"""The data of the examples that tune a language model."""

from pathlib import Path

from transformers import AutoTokenizer


def text_rows(model: str, path: str, length: int = 64) -> list[dict]:
    """A text file, cut into rows of `length` tokens."""
    tokens = AutoTokenizer.from_pretrained(model)(Path(path).read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(length) if len(row) == length]
    if not rows:
        raise SystemExit(f"{path} has fewer than {length} tokens. Give a longer text.")
    return rows
