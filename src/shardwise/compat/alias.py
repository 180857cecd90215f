"""Makes this process, and those that it spawns, find shardwise under the name `deepspeed`. Writes no file."""

import multiprocessing.spawn
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwise.compat import lightning
from shardwise.compat.huggingface import accelerate, from_pretrained, trainer
from shardwise.compat.names import DEEPSPEED_VERSION, Finder
from shardwise.errors import UsageError

# The modules of other libraries that are changed as they are imported.
_ADJUSTMENTS = {
    "accelerate.state": accelerate.adjust_state,
    "accelerate.accelerator": accelerate.adjust_accelerator,
    "transformers.modeling_utils": from_pretrained.adjust,
    "transformers.trainer": trainer.adjust,
    **lightning.ADJUSTMENTS,
}


def install() -> None:
    """Safe to repeat. An installed DeepSpeed stays where it is, unseen."""
    if any(isinstance(finder, _AliasFinder) for finder in sys.meta_path):
        return
    if "deepspeed" in sys.modules:
        raise UsageError("DeepSpeed was imported before the script started. Look for a .pth or sitecustomize file.")
    sys.meta_path.insert(0, _AliasFinder("deepspeed"))
    for name in _ADJUSTMENTS.keys() & sys.modules.keys():
        _ADJUSTMENTS[name](sys.modules[name])
    # A spawned process, such as a loader's worker, unpickles this before it imports the script again.
    preparation = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: {**preparation(name), "shardwise": _Installation()}


class _Installation:
    def __reduce__(self) -> tuple[Any, ...]:
        return install, ()


class _Metadata(Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {DEEPSPEED_VERSION}\nSummary: shardwise\n"
        return {"METADATA": fields, "top_level.txt": "deepspeed\n"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _AliasFinder(Finder):
    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        if context is None or (context.name or "deepspeed").lower() == "deepspeed":
            yield _Metadata()

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if fullname not in _ADJUSTMENTS:
            return super().find_spec(fullname, path, target)
        spec = PathFinder.find_spec(fullname, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_adjust(module: ModuleType) -> None:
                execute(module)
                _ADJUSTMENTS[fullname](module)

            spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec
