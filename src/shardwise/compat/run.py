"""Runs a script in this process, with shardwise answering to `import deepspeed`.

usage: python -m shardwise.compat.run SCRIPT [ARGS...]
       python -m shardwise.compat.run -m MODULE [ARGS...]

example: torchrun --nproc-per-node 2 -m shardwise.compat.run train.py --deepspeed ds_config.json
"""

import os
import runpy
import sys
from importlib.util import find_spec

from shardwise.compat.alias import install
from shardwise.compat.huggingface.accelerate import name_the_ranks
from shardwise.errors import ConfigError


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    as_module = arguments[:1] == ["-m"]
    if len(arguments) <= as_module:
        return _refuse("Name a script, or -m and a module. --help shows an example.")
    sys.argv = arguments[as_module:]
    target = sys.argv[0]
    install()
    try:
        name_the_ranks()
    except ConfigError as error:
        return _refuse(str(error))
    if not (_is_module(target) if as_module else os.path.exists(target)):
        return _refuse(f"There is no {'module' if as_module else 'script'} {target!r}. Check the name and the folder.")
    succeeded = False
    try:
        _run(target, as_module)
        succeeded = True
    except SystemExit as ending:
        if not (succeeded := ending.code in (None, 0)):
            raise
    finally:
        if (collectives := sys.modules.get("shardwise.compat.api.collectives")) is not None:
            collectives.finish(succeeded)
    return 0


def _run(target: str, as_module: bool) -> None:
    if as_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    runpy.run_path(target, run_name="__main__")


def _is_module(name: str) -> bool:
    try:
        return bool(name.partition(".")[0]) and find_spec(name) is not None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # its package lacks something else
        return False


def _refuse(message: str) -> int:
    print(f"Error: {message}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
