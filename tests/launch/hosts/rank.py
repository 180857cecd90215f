"""A rank that needs no torch: it writes down how it was started, and then does as ACTION says."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

rank, action = os.environ["RANK"], os.environ["ACTION"]
helper = subprocess.Popen(["sleep", "600"])
if action == "save":
    signal.signal(signal.SIGINT, lambda *_: (time.sleep(1), Path(f"saved-{rank}").touch(), sys.exit(1)))
elif action == "hang":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
facts = {"arguments": sys.argv[1:], "variables": dict(os.environ), "pids": [os.getpid(), helper.pid]}
facts["cores"] = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
Path(f"part-{rank}").write_text(json.dumps(facts))
Path(f"part-{rank}").rename(f"rank-{rank}")
print(f"rank {rank} is up")
while not Path("go").exists() or (action.isdecimal() and int(rank) + 1 < int(os.environ["WORLD_SIZE"])):
    time.sleep(0.05)
sys.exit(int(action) if action.isdecimal() else 0)
