"""A run's record, step by step, as JSON Lines and for TensorBoard."""

import json
import math
import resource
import sys
from pathlib import Path
from typing import Any

import torch


class MetricsLog:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only one rank needs it

        self._lines = (folder / "metrics.jsonl").open("w", encoding="utf-8", buffering=1)
        # The purge hides the curves of an earlier run that was cut short.
        self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=0, flush_secs=10)

    def write(self, step: int, values: dict[str, float | None]) -> None:
        finite = {name: value for name, value in values.items() if value is not None and math.isfinite(value)}
        record: dict[str, Any] = {"step": step, **dict.fromkeys(values), **finite}
        self._lines.write(json.dumps(record) + "\n")
        for name, value in finite.items():
            self._board.add_scalar(f"train/{name}", value, step)

    def close(self) -> None:
        self._lines.close()
        self._board.close()


def peak_memory(device: torch.device) -> int:
    """The most bytes that this rank has held: allocated on a GPU, resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # getrusage would count the launcher's peak as well: it survives exec.
        status = Path("/proc/self/status").read_bytes()
        if b"VmHWM:" in status:
            return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
