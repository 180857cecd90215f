"""What a user asks of `shardwise plan`, checked before torch is imported."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.config.schema import StepSettings
from shardwise.data.census import Census
from shardwise.errors import ConfigError, ModelError
from shardwise.launch.events import Job, Note, Progress, Report
from shardwise.recipes.finetune.defaults import DEFAULT_BATCH_SIZE, usual_batch_size, usual_seq_len
from shardwise.recipes.finetune.settings import Flags
from shardwise.recipes.finetune.training_data import DataFlags
from shardwise.recipes.plan.choices import Splits, batching, splits_to_try
from shardwise.recipes.plan.hardware import Device, Hardware, parse_size, ranks_per_host
from shardwise.recipes.tokenizing import Sources, row_length

_MOST_BLOCKS = 1024


@dataclass(frozen=True)
class PlanRequest:
    """None: not given."""

    model: str
    ranks: int
    memory: str
    flags: Flags = field(default_factory=Flags)
    seq_len: int | None = None
    step: StepSettings = field(default_factory=StepSettings)  # but for `recompute`, which is a choice
    device: Device | None = None
    ranks_per_host: int | None = None
    host_memory: str | None = None
    nvme_path: Path | None = None
    out: Path | None = None
    data: Sources = ()
    reading: DataFlags = field(default_factory=DataFlags)

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        flags, lora = self.flags, self.flags.lora.checked()
        memory = parse_size(self.memory, "--memory")
        host_memory = None if self.host_memory is None else parse_size(self.host_memory, "--host-memory")
        on_host = ranks_per_host(self.ranks, self.ranks_per_host)
        asked = Splits(flags.tp or 1, flags.sp or 1, flags.ep or 1)
        copies = max(1, self.ranks // (asked.tensor_size * asked.sequence_size))
        batch_size = flags.batch_size or -(-DEFAULT_BATCH_SIZE // copies) * copies  # a config gives all ranks as many
        batching(self.ranks, asked, batch_size, flags.micro_batch_size, 1)  # the ranks must divide
        if self.out is not None:
            _check_out(self.out)
        if not self.data and self.reading != DataFlags():
            raise ConfigError("--columns and --chat-template say how to read --data. Add that, or drop them.")
        found = self.reading.find(self.data, report) if self.data else None
        report(Progress("Reading the model's config"))
        import torch

        from shardwise.recipes.plan.proposal import Proposal
        from shardwise.recipes.plan.search import Search
        from shardwise.recipes.pretrained import Pretrained

        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        config, rows = self._read_config(), None
        seq_len = row_length(config, self.model, self.seq_len, usual_seq_len([Census()], device))
        if found:
            data = found.prepare(Pretrained.find(self.model, fresh=True), self.seq_len, device, scratch, report)
            report(Note(data.describe()))
            config, seq_len, rows = data.model.config(), data.tokens.seq_len, data.tokens.rows
            if not (flags.batch_size or self.seq_len):
                batch_size = -(-usual_batch_size(seq_len, device) // copies) * copies
        hardware = Hardware(device, self.ranks, on_host, memory, host_memory)
        search = Search(
            self.model,
            config,
            hardware,
            seq_len,
            batch_size,
            flags.precision or ("bf16" if device == "cuda" else "fp32"),
            lora,
            stages=[0, 1, 2, 3] if flags.stage is None else [flags.stage],
            splits=splits_to_try(hardware, config, seq_len, flags),
            recomputations=["none", "selective", "full"] if flags.recompute is None else [flags.recompute],
            micro_batch_size=flags.micro_batch_size,
            step=self.step,
        )
        return Proposal(search, self.nvme_path and self.nvme_path.expanduser().absolute(), self.out, rows)

    def _read_config(self) -> Any:
        from shardwise.loading import find_model
        from shardwise.models import language_model_class

        config = find_model(self.model, weights=False, companions=False).config()
        language_model_class(config, self.model)
        if (blocks := getattr(config.get_text_config(), "num_hidden_layers", 0)) > _MOST_BLOCKS:
            raise ModelError(
                f"{self.model} has {blocks:,} layers, and a plan takes {_MOST_BLOCKS:,}. Check its config."
            )
        return config


def _check_out(out: Path) -> None:
    if os.path.lexists(out):
        raise ConfigError(f"{out} exists already, and is left as it is. Remove it, or choose another --out.")
    if not os.path.isdir(out.parent):
        raise ConfigError(f"cannot write {out}: there is no folder {out.parent}. Make it, or choose another --out.")
