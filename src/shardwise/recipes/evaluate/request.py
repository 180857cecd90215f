"""What `shardwise eval` is asked for. The quick checks come first, and torch is imported only once they pass."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import ModelError
from shardwise.launch.events import Job, Progress, Report
from shardwise.recipes.finetune.settings import Precision
from shardwise.recipes.tokenizing import Sources, find_corpus, rows_to_score

EVAL_SEQ_LEN = 1024


@dataclass(frozen=True)
class EvalRequest:
    model: str
    data: Sources
    against: str | None = None
    max_tokens: int | None = None
    seq_len: int | None = None
    precision: Precision = "fp32"
    columns: str | None = None

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        data = find_corpus(self.data, self.columns, report, held_out=True)
        report(Progress("Finding the model"))
        from shardwise.recipes.evaluate.job import Evaluate
        from shardwise.recipes.pretrained import Pretrained

        model = Pretrained.find(self.model)
        against = None if self.against is None else Pretrained.find(self.against)
        models, tokenizer = [model, against] if against else [model], model.tokenizer()
        if against and not _same_ids(tokenizer, against.tokenizer()):
            raise ModelError(
                f"{self.model} and {self.against} have different vocabularies, so KL between them means nothing. "
                "Compare two models that share a tokenizer."
            )
        seq_len = min(each.seq_len(self.seq_len, EVAL_SEQ_LEN) for each in models)
        tokens = rows_to_score(data, tokenizer, seq_len, scratch, report, self.max_tokens)
        for each in models:
            each.check_tokens(tokens)
        return Evaluate(model, against, tokens, self.precision)


def _same_ids(first: Any, second: Any) -> bool:
    """Whether the ordinary tokens agree. A chat model often adds or renames special ones."""
    special = {*first.added_tokens_decoder, *second.added_tokens_decoder}
    ours, theirs = ({k: i for k, i in each.get_vocab().items() if i not in special} for each in (first, second))
    return ours == theirs
