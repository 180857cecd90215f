"""The declaration of an architecture."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwise.errors import ConfigError


@dataclass(frozen=True)
class Policy:
    """Where a model's blocks are. A block is gathered, freed and reduced as one unit.

    `blocks` is a pattern of module names such as "model.layers.*", or several. Each dotted part is a shell-style
    pattern for one level. A pattern that does not match at the top of the model is looked for further in, so one
    policy serves a backbone, its task heads and any wrapper around them.
    """

    blocks: str | Sequence[str]

    def __post_init__(self) -> None:
        patterns = self.patterns if isinstance(self.blocks, Sequence) else ()
        if not patterns or not all(isinstance(pattern, str) and all(pattern.split(".")) for pattern in patterns):
            raise ConfigError(
                f"A policy's blocks are patterns of module names, such as 'model.layers.*', not {self.blocks!r}."
            )
        if not isinstance(self.blocks, str):
            object.__setattr__(self, "blocks", patterns)  # a list would leave the policy open to change

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.blocks,) if isinstance(self.blocks, str) else tuple(self.blocks)
