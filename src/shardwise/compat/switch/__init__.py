"""`shardwise as-deepspeed`: an environment in which every Python process finds shardwise under the name `deepspeed`.

The folder `site` goes first on `PYTHONPATH`, for its `sitecustomize`, and on `PATH`, for its `deepspeed` command.
Launchers hand both variables on, so the switch needs no help from them.
"""

import os
import sys
from pathlib import Path

SITE = Path(__file__).with_name("site")


def variables() -> dict[str, str]:
    def with_site(name: str) -> str:
        others = [each for each in os.environ.get(name, "").split(os.pathsep) if each and each != str(SITE)]
        return os.pathsep.join([str(SITE), *others])

    return {"PYTHONPATH": with_site("PYTHONPATH"), "PATH": with_site("PATH"), "SHARDWISE_PYTHON": sys.executable}
