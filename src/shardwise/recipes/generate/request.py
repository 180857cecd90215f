"""What `shardwise generate` is asked for. The quick checks come first, and torch is imported only once they pass."""

from pathlib import Path
from typing import TYPE_CHECKING

from shardwise.errors import ConfigError, ModelError
from shardwise.launch.events import Note, Progress, Report
from shardwise.recipes.generate.flags import GenerateFlags

if TYPE_CHECKING:
    from shardwise.recipes.generate.job import Generate


class GenerateRequest(GenerateFlags):
    def prepare(self, ranks: int, scratch: Path, report: Report) -> "Generate":
        self.check(ranks, report)
        from shardwise.config.inference import load_inference_config

        load_inference_config(None, {"dtype": self.dtype or "auto"})
        report(Progress("Finding the model"))
        from shardwise.loading import find_model
        from shardwise.recipes.generate.job import Generate

        source = find_model(self.model, adapter=self.adapter)
        source.config()
        own = source.companions if self.tokenizer is None else find_model(self.tokenizer, weights=False).companions
        if not own.has_tokenizer:
            raise ModelError(
                f"{self.tokenizer or self.model} has no tokenizer. Give --tokenizer the hub id or folder of one, such "
                "as that of the model that training began from."
            )
        if own.name not in (self.model, self.adapter, self.tokenizer):
            report(Note(f"Using the tokenizer of {own.name}, which the run began from."))
        job = Generate(self, source, own.tokenizer())
        if self.system is not None and not job.has_template:
            raise ConfigError(f"{self.model} has no chat template to put --system into. Begin the prompt with it.")
        return job
