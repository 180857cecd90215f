"""`shardwise train --preview`: the first documents as the model would get them, and the counts. Nothing is trained."""

from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from shardwise.launch.events import Job, Progress, Report
from shardwise.recipes.finetune.training_data import DataFlags
from shardwise.recipes.tokenizing import Sources

_DOCUMENTS = 3
_TOKENS_SHOWN = 600


@dataclass(frozen=True)
class PreviewRequest:
    model: str
    data: Sources
    reading: DataFlags
    seq_len: int | None

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        found = self.reading.find(self.data, report)
        report(Progress("Finding the model"))
        import numpy as np

        from shardwise.data.marks import ID_MASK, START, TARGET
        from shardwise.recipes.plan.hardware import this_machine
        from shardwise.recipes.pretrained import Pretrained

        model = Pretrained.find(self.model, fresh=True)  # so that no weights are downloaded
        data = found.prepare(model, self.seq_len, this_machine(1).device, scratch, report)
        tokenizer, first, samples = data.model.tokenizer(), next(data.tokenized.read()), []
        for document in islice(filter(len, np.split(first, np.flatnonzero(first & START))), _DOCUMENTS):
            parts = groupby(document[:_TOKENS_SHOWN], key=lambda token: bool(token & TARGET))
            texts = [(is_target, tokenizer.decode([int(token & ID_MASK) for token in run])) for is_target, run in parts]
            samples.append({"parts": [{"text": text, "target": is_target} for is_target, text in texts]})
            samples[-1]["is_whole"] = len(document) <= _TOKENS_SHOWN  # type: ignore[assignment]
        tokens = data.tokens
        result: dict[str, Any] = {
            "samples": samples,
            "documents": dict(data.census.documents),
            **{key: getattr(tokens, key) for key in ("seq_len", "rows", "tokens", "targets", "padding")},
            "cut_conversations": tokens.cut_chats,
            "eval_targets": data.held_out and data.held_out.targets,
            "findings": {finding: rows for finding, (rows, _) in data.census.findings.items()},
            "stop_tokens": tokenizer.convert_ids_to_tokens(sorted(data.census.stops)),
            "summary": data.describe(),
        }
        return lambda report: result
