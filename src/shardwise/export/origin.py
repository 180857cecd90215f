"""What an export takes from the model that a run began from: its tokenizer, and tensors that its class ignores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardwise.checkpoint.folder import logger
from shardwise.errors import ModelError
from shardwise.materialize import Source
from shardwise.materialize.adapters import unwrapped
from shardwise.materialize.report import listing
from shardwise.models import Companions, companions_of, resolve
from shardwise.storage import WeightFiles


@dataclass(frozen=True)
class Origin:
    name: str | None = None  # a folder, or a hub id with its commit
    unused: list[str] = field(default_factory=list)  # keys in its files, such as a head that predicts further tokens

    @staticmethod
    def of(source: Source) -> Origin:
        pinned = source.origin and source.origin + (f"@{source.revision}" if source.revision else "")
        return Origin(pinned, list(source.unused))

    def companions(self, model: Any = None) -> Companions | None:
        """They are not worth the export: where they cannot be had, a warning says so."""
        try:
            if self.name is not None:
                return resolve(self.name, weights=False).companions
            return None if model is None else companions_of(unwrapped(model))
        except ModelError as error:
            logger.warning("The export has no tokenizer, so save yours into it. %s", error)
            return None

    @contextmanager
    def unused_tensors(self) -> Iterator[tuple[Any, list[str]]]:
        """The opened files, and the keys to copy from them."""
        with ExitStack() as stack:
            files, keys = None, []
            try:
                if self.name is not None and self.unused:
                    files = stack.enter_context(WeightFiles(resolve(self.name).base.path))
                    if gone := [key for key in self.unused if key not in files.specs]:
                        raise ModelError(f"{files.path} no longer has {gone[0]}.")
                    keys = self.unused
            except ModelError as error:
                logger.warning("The export lacks %s, which the model does not use. %s", listing(self.unused), error)
            yield files, keys
