"""Picks the cheapest choice that fits, and writes its config."""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardwise.errors import ConfigError
from shardwise.launch.events import Report
from shardwise.recipes.plan.search import Estimate, Search

_EQUAL_COST = 1.01  # among costs this close, the one that needs least memory wins


@dataclass(frozen=True)
class Proposal:
    search: Search
    nvme_path: Path | None
    out: Path | None
    rows: int | None = None  # of the data

    def __call__(self, report: Report) -> dict[str, Any]:
        search, hardware = self.search, self.search.hardware
        parameters, estimates, notes = search.run(report)
        allowed = [each for each in estimates if self.nvme_path or not each.choice.uses_disk]
        best = cheapest(allowed, search.batch_size) or min(allowed, key=lambda each: (each.excess, each.seconds))
        config = best.choice.config(search.precision, self.nvme_path and str(self.nvme_path), search.step)  # type: ignore[arg-type]
        if best.fits and self.out is not None:
            _write(config, self.out)
        least = min(each.seconds for each in estimates)
        return {
            "model": search.name,
            "parameters": parameters,
            **{key: getattr(hardware, key) for key in ("device", "ranks", "ranks_per_host")},
            "memory_limit_bytes": hardware.memory,
            **{key: getattr(search, key) for key in ("seq_len", "precision")},
            **_described(best, least),
            "rows": self.rows,
            "steps_per_epoch": self.rows and -(-self.rows // best.choice.batch_size),
            "config": config,
            "out": str(self.out) if best.fits and self.out else None,
            "command": self._command(),
            "notes": [*notes, *self._advice(best, estimates)],
            "choices": [_described(each, least) for each in estimates],
        }

    def _advice(self, best: Estimate, estimates: list[Estimate]) -> list[str]:
        search, hardware, notes = self.search, self.search.hardware, []
        if best.choice.batch_size != search.batch_size:
            notes.append(
                f"The batch is {best.choice.batch_size} rows, not {search.batch_size}: a config gives each of the "
                f"{best.choice.data_size} data ranks as many."
            )
        if hardware.on_gpu and hardware.host_memory is None:
            notes.append(f"Each host needs {best.host_memory / 1e9:,.0f} GB of its own. --host-memory checks that.")
        if best.fits:
            return notes
        if hardware.host_memory and best.host_memory > hardware.host_memory:
            notes.append(f"It needs {best.host_memory / 1e9:,.1f} GB on each host, which is more than --host-memory.")
        if any(each.fits for each in estimates):
            return [*notes, "It fits with offload to disk: add --nvme-path FOLDER."]
        levers = ["more --ranks", "a shorter --seq-len", "--base-bits 4" if search.lora else "--lora-rank 16"]
        levers += ["--optimizer-state int8"] * (search.step.optimizer_state == "fp32" and not search.lora)
        levers += ["--precision bf16"] * (search.precision == "fp32")
        return [*notes, f"Try {', '.join(levers[:-1])} or {levers[-1]}."]

    def _command(self) -> str:
        search, hardware = self.search, self.search.hardware
        words = ["shardwise", "train", search.name, "--data", "FILE", "--out", "DIR"]
        words += ["--config", str(self.out or "CONFIG"), "--seq-len", str(search.seq_len)]
        words += ["--precision", "fp32"] * (hardware.on_gpu and search.precision == "fp32")
        if hardware.ranks == hardware.ranks_per_host:
            words += ["--ranks", str(hardware.ranks)]
        else:
            words[:1] = ["shardwise", "launch", "--hostfile", "HOSTFILE", "--module", "shardwise"]
        if lora := search.lora:
            words += ["--lora-rank", str(lora.rank)]
            words += ["--lora-targets", ",".join(lora.targets)] * bool(lora.targets)
            words += ["--base-bits", str(lora.base_bits)] * (lora.base_bits is not None)
        return shlex.join(words)


def cheapest(estimates: list[Estimate], batch_size: int) -> Estimate | None:
    """One that keeps the batch as it was asked for, if any does."""
    fitting = [each for each in estimates if each.fits]
    fitting = [each for each in fitting if each.choice.batch_size == batch_size] or fitting
    least = min((each.seconds for each in fitting), default=0)
    close = [each for each in fitting if each.seconds <= least * _EQUAL_COST]
    return min(close, key=lambda each: (each.memory.needed, each.seconds), default=None)


def _described(estimate: Estimate, least_seconds: float) -> dict[str, Any]:
    parts = asdict(estimate.memory)
    needed, _, disk = parts.pop("needed"), parts.pop("host"), parts.pop("disk")
    return {
        **asdict(estimate.choice),
        "activation_checkpointing": estimate.choice.recompute != "none",
        "batch_size": estimate.choice.batch_size,
        "fits": estimate.fits,
        "cost": estimate.seconds / least_seconds,
        "peak_memory_bytes": estimate.memory.peak,
        "needed_memory_bytes": needed,
        "host_memory_bytes": estimate.host_memory,
        "disk_bytes": disk,
        "memory_bytes": parts,
        "traffic_bytes": asdict(estimate.traffic),
    }


def _write(config: dict[str, Any], out: Path) -> None:
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(json.dumps(config, indent=2) + "\n")
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error.strerror}. Choose another --out.") from error
