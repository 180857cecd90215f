"""What `shardwise quantize` is asked for. The quick checks come first, and torch is imported only once they pass."""

from pathlib import Path

from shardwise.launch.events import Job, Progress, Report
from shardwise.recipes.quantize.flags import QuantizeFlags
from shardwise.recipes.tokenizing import DataFile


class QuantizeRequest(QuantizeFlags):
    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        self.check(report)
        for path in filter(None, (self.data, self.held_out)):
            DataFile.checked(path, report)
        report(Progress("Finding the model"))
        from shardwise.recipes.quantize.job import Quantize

        return Quantize(self, scratch)
