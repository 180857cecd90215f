"""What the program that is to run a quantized model can run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from shardwise.formats import Format
from shardwise.quant.targets import Target


@dataclass(frozen=True)
class Restrictions:
    allowed: Mapping[Target, Sequence[Format]] = field(default_factory=dict)
    together: list[list[Target]] = field(default_factory=list)  # each list is fused, and so has one format
    format: str = "shardwise"  # of its files
    mixes_tables: bool = False  # the embedding and the output layer get their widths by curvature too, unless told
    rounds_inputs: bool = False  # to 8 bits, in groups as long as the format's

    def formats(self, target: Target) -> Sequence[Format] | None:
        """None: any. Empty: it stays in floats."""
        return self.allowed.get(target)


Restrict = Callable[[nn.Module, Sequence[Target]], Restrictions]  # raises for a model that the program cannot run
