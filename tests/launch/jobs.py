"""A command whose ranks meet and then do as they are told: python -m tests.launch.jobs FOLDER ACTION"""

import os
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from shardwise.launch.stopping import stop_request


@dataclass
class Meet:
    folder: Path
    action: str

    def prepare(self, ranks, scratch, report):
        return self

    def __call__(self, report):
        with stop_request.deferred("Saving first.") if self.action.startswith("hang") else nullcontext():
            self.meet()

    def meet(self):
        from shardwise.comm import get_mesh

        mesh = get_mesh()
        pids = mesh.share(os.getpid())
        if mesh.rank == 0:
            (self.folder / "pids.part").write_text(" ".join(map(str, pids)))
            (self.folder / "pids.part").rename(self.folder / "pids")
        mesh.barrier("ready")
        if self.action == "raise" and mesh.rank == 1:
            raise ZeroDivisionError("[red]no\x1b[2J luck")
        while True:
            mesh.barrier("busy")
            time.sleep(0.05)


if __name__ == "__main__":
    from shardwise.cli.execute import execute
    from tests.launch import jobs

    execute(jobs.Meet(Path(sys.argv[1]), sys.argv[2]), 1 if sys.argv[2].endswith("alone") else 2, False, str)
