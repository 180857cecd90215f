"""The whole life of a small model, with no file from the user: what four commands would do, one after another."""

import gc
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError, DataError
from shardwise.launch.events import Job, Launch, Note, Report
from shardwise.launch.stopping import Interrupted
from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.settings import Flags, Saving
from shardwise.recipes.generate.flags import Sampling
from shardwise.recipes.generate.request import GenerateRequest
from shardwise.recipes.quantize.request import QuantizeRequest

# Few enough that a short run reads them several times, so that the sample shows what it has learnt.
_TOPICS = ("if", "while", "for", "try", "with", "break", "continue", "pass", "return")
_UNSEEN_TOPICS = ("assignment", "calls", "function", "class", "import", "comparisons", "naming", "specialnames")
_PROMPT = 'The "while" statement'


@dataclass(frozen=True)
class DemoRequest:
    launch: Launch
    ranks: int = 2
    out: Path | None = None  # None: nothing is kept
    model: str = "HuggingFaceTB/SmolLM2-135M"
    steps: tuple[int, int] = (6, 10)  # at which the first run ends, and the resumed one
    seq_len: int = 128
    calibration_tokens: int = 2048

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        if ranks > 1:
            raise ConfigError("The demo starts its own ranks. Run it without torchrun.")
        if self.out is not None and os.path.lexists(self.out) and not _is_empty_folder(self.out):
            raise ConfigError(f"{self.out} is not an empty folder, and the demo starts afresh. Choose another --out.")

        def job(report: Report) -> dict[str, Any]:
            try:
                return self._live(scratch, report)
            except Interrupted as stop:  # unlike a run of the user's own, this one cannot be taken up again
                raise Interrupted(stop.number) from None

        return job

    def _live(self, scratch: Path, report: Report) -> dict[str, Any]:
        folder = self.out or scratch
        run, packed = folder / "run", folder / "quantized"
        data = _python_reference(_TOPICS, scratch / "statements.txt")
        flags, saving = Flags(stage=3, batch_size=4), Saving(keep=1)
        train = TrainRequest(self.model, data, run, flags, self.steps[0], self.seq_len, saving=saving)

        where = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        report(Note(f"[1/4] Fine-tuning {self.model} on {where}, on the Python reference's pages about statements."))
        self.launch(train.prepare(self.ranks, scratch, report), self.ranks, scratch, report)

        report(Note("\n[2/4] Resuming that run on one rank, at another ZeRO stage."))
        resume = replace(train, flags=replace(flags, stage=0), steps=self.steps[1])
        trained = resume.prepare(1, scratch, report)(report)
        gc.collect()  # the engine, with its optimizer's state

        report(Note("\n[3/4] Quantizing to 4.5 bits a weight, by curvature on other pages of the reference."))
        text = _python_reference(_UNSEEN_TOPICS, scratch / "other-pages.txt")
        quantize = QuantizeRequest(
            str(run / "model"), 4.5, packed, text, tokens=self.calibration_tokens, seq_len=self.seq_len
        )
        quantized = quantize.prepare(1, scratch, report)(report)
        gc.collect()

        report(Note("\n[4/4] Generating with the quantized model."))
        sampling = Sampling(repetition_penalty=1.2)
        generate = GenerateRequest(
            str(packed), (_PROMPT,), raw=True, max_new_tokens=48, sampling=sampling, streams=False
        )
        written = generate.prepare(1, scratch, report)(report)

        if self.out is None:
            trained["model"] = quantized["path"] = quantized["picture"] = quantized["report"] = None
        sample = {"prompt": _PROMPT} | {key: written[key] for key in ("text", "decode_tokens_per_second")}
        return trained | quantized | sample


def _is_empty_folder(path: Path) -> bool:
    return os.path.isdir(path) and os.access(path, os.R_OK) and not os.listdir(path)


def _python_reference(names: tuple[str, ...], path: Path) -> Path:
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise DataError("this Python comes without pydoc_data. Run `shardwise train` on a file of yours.") from error
    path.write_text("\n".join(topics[name] for name in names if name in topics), encoding="utf-8")
    return path
