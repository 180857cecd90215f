"""A short fine-tune that needs no file from the user."""

from dataclasses import dataclass
from pathlib import Path

from shardwise.errors import DataError
from shardwise.recipes.events import Note, Report
from shardwise.recipes.requests import Job, TrainRequest
from shardwise.recipes.settings import Flags

# Few enough that a short run reads them several times, so that the sample shows what it has learnt.
_TOPICS = ("if", "while", "for", "try", "with", "break", "continue", "pass", "return")


@dataclass(frozen=True)
class DemoRequest:
    model: str = "HuggingFaceTB/SmolLM2-135M"
    steps: int = 16

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        report(Note(f"Fine-tuning {self.model} on the Python reference's pages about statements."))
        data = scratch / "python-reference.txt"
        data.write_text(_python_reference(), encoding="utf-8")
        request = TrainRequest(
            self.model,
            data,
            scratch / "run",
            Flags(stage=3, batch_size=6),
            self.steps,
            seq_len=128,
            saving=None,
            sample_prompt='The "while" statement',
        )
        return request.prepare(ranks, scratch, report)


def _python_reference() -> str:
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise DataError("this Python comes without pydoc_data. Run `shardwise train` on a file of yours.") from error
    return "\n".join(topics[name] for name in _TOPICS if name in topics)
