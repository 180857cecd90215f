"""What the program that is to run a quantized model can run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from shardwise.config import did_you_mean
from shardwise.errors import ConfigError
from shardwise.export.writers import compressed_tensors
from shardwise.formats import Format
from shardwise.quant.targets import Target

FORMATS = ("shardwise", "gguf", "compressed-tensors")


@dataclass(frozen=True)
class Restrictions:
    allowed: Mapping[Target, Sequence[Format]] = field(default_factory=dict)
    together: list[list[Target]] = field(default_factory=list)  # each list is fused, and so has one format

    def formats(self, target: Target) -> Sequence[Format] | None:
        """None: any. Empty: it stays in floats."""
        return self.allowed.get(target)


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise ConfigError(
            f"The format is {format!r}, and not one of {', '.join(FORMATS)}. {did_you_mean(str(format), FORMATS)}"
        )


def restrictions_for(format: str, model: nn.Module, targets: Sequence[Target]) -> Restrictions:
    """Raises for a model that the format cannot hold. The model may be on meta."""
    check_format(format)
    if format == "gguf":
        from shardwise.export.writers.gguf import WIDTHS, check_model

        check_model(model, targets)
        return Restrictions(dict.fromkeys(targets, tuple(map(Format, WIDTHS))))
    if format == "compressed-tensors":
        return Restrictions(compressed_tensors.formats_of(model, targets), compressed_tensors.fused(targets))
    return Restrictions()
