"""What `shardwise quantize` is asked for. The quick checks come first, and torch is imported only once they pass."""

from pathlib import Path

from shardwise.launch.events import Job, Progress, Report
from shardwise.recipes.quantize.flags import QuantizeFlags
from shardwise.recipes.tokenizing import find_corpus


class QuantizeRequest(QuantizeFlags):
    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        self.check(report)
        data = find_corpus(self.data, self.columns, report, held_out=not self.calibrates) if self.data else None
        held_out = find_corpus(self.held_out, self.columns, report, held_out=True) if self.held_out else None
        report(Progress("Finding the model"))
        from shardwise.recipes.quantize.job import Quantize

        return Quantize(self, scratch, data, held_out)
