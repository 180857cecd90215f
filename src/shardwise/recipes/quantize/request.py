"""What `shardwise quantize` is asked for. The quick checks come first, and torch is imported only once they pass."""

from functools import partial
from pathlib import Path
from typing import Any

from shardwise.launch.events import Job, Progress, Report
from shardwise.recipes.quantize.flags import QuantizeFlags
from shardwise.recipes.tokenizing import find_corpus


class QuantizeRequest(QuantizeFlags):
    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        self.check(report, ranks)
        data = find_corpus(self.data, self.columns, report, held_out=not self.calibrates) if self.data else None
        held_out = find_corpus(self.held_out, self.columns, report, held_out=True) if self.held_out else None
        return partial(_quantize, self, scratch, data, held_out, ranks)


def _quantize(*arguments: Any) -> dict[str, Any]:
    """A process that only starts the ranks need not import transformers."""
    *fields, report = arguments
    report(Progress("Finding the model"))
    from shardwise.recipes.quantize.job import Quantize

    return Quantize(*fields)(report)
