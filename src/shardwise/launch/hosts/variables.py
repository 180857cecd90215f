"""The environment variables that go to every host."""

import os
import re
from pathlib import Path

from shardwise.config.text import read_lines
from shardwise.errors import ConfigError

_FORWARDED = ("SHARDWISE_", "NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "PYTHON", "OMP_", "UCX_", "MV2_", "MLFLOW_")
_ASSIGNMENT = re.compile(r"""(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*(?:"([^"]*)"|'([^']*)'|(.*))""")
_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR", "MASTER_PORT")


def job_variables() -> dict[str, str]:
    """The file in the current folder wins over the one at home, and both over this process's variables."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # the CPU was asked for
        variables["CUDA_VISIBLE_DEVICES"] = ""
    name = os.environ.get("DS_ENV_FILE")
    paths = [Path(os.path.expanduser(folder), name or ".deepspeed_env") for folder in ("~", ".")]
    found = [path for path in paths if os.path.isfile(path)]
    if name and not found:
        raise ConfigError(f"DS_ENV_FILE names {name}, which is neither here nor in your home folder. Correct it.")
    for path in found:
        variables |= read_variables(path)
    return variables


def read_variables(path: Path) -> dict[str, str]:
    """A value is taken as it stands, less any quotes around it. No shell sees it."""
    variables = {}
    for where, line in read_lines(path, "file of variables"):
        if not (match := _ASSIGNMENT.fullmatch(line)):  # the line is not shown: it may hold a secret
            raise ConfigError(f"{where} is not of the form NAME=value. Correct it.")
        if match[1] in _PER_RANK:
            raise ConfigError(f"{where}: the launcher sets {match[1]} itself. Remove the line, and see its flags.")
        variables[match[1]] = match[2] or match[3] or match[4] or ""
    return variables
