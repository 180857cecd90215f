"""How one model is split over a number of tensor ranks. Names are qualified module names, as in `named_modules()`.

Whatever a plan does not name stays whole on every rank, which is always right. A name may lead to a PEFT wrapper.
"""

from dataclasses import dataclass
from typing import Any

from shardwise.layout import Cut, Part


@dataclass(frozen=True)
class Projection:
    """A linear layer, and the cut of its outputs (a column layer) or of its inputs (a row layer)."""

    name: str
    parts: tuple[Part, ...]
    transposed: bool = False  # stored as [in, out], like transformers' Conv1D
    # A rank may get no head at all. Its module then computes on stand-in heads, this many features wide, in vain.
    idle_width: int = 1


@dataclass(frozen=True)
class Setting:
    """An attribute by which a module's own code knows its sizes, such as `num_heads`."""

    module: str
    attribute: str  # "config.num_heads" changes what this module alone sees of the config
    values: tuple[Any, ...]  # by tensor rank


@dataclass(frozen=True)
class HeadArgument:
    """A keyword argument of a module whose first dimension is batch x heads, such as BLOOM's `alibi`."""

    module: str
    keyword: str
    heads: Part  # in units of one head


@dataclass(frozen=True)
class HeadParameter:
    """A parameter with a slice for each head, such as T5's relative position bias."""

    module: str
    attribute: str
    cut: Cut


@dataclass(frozen=True)
class WidthNorm:
    """A norm of a column layer's whole output, of which a rank has only its `part`."""

    module: str
    part: Part


@dataclass(frozen=True)
class SharedOutputs:
    """A whole layer inside a region, whose last `count` outputs reach every head by no column layer."""

    module: str
    count: int


@dataclass(frozen=True)
class Region:
    """An attention or an MLP: from its column layers to its row layer, each rank computes its own features."""

    owner: str  # the innermost module whose call runs all of it
    columns: tuple[Projection, ...]
    row: Projection
    same_input: bool = True  # whether all columns read one tensor, so that they can be fused; false in cross-attention
    head_norms: tuple[str, ...] = ()  # modules that stay whole but see only this rank's heads
    head_parameters: tuple[HeadParameter, ...] = ()
    head_arguments: tuple[HeadArgument, ...] = ()
    settings: tuple[Setting, ...] = ()
    width_norms: tuple[WidthNorm, ...] = ()
    shared: tuple[SharedOutputs, ...] = ()


@dataclass(frozen=True)
class Vocabulary:
    """Embeddings and output layers that are cut by token. Every module that holds one of their weights is here."""

    cut: Cut
    embeddings: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    ranks: int
    regions: tuple[Region, ...] = ()
    vocabularies: tuple[Vocabulary, ...] = ()
    gathering: tuple[Projection, ...] = ()  # column layers outside a region, whose output is made whole
    scattering: tuple[Projection, ...] = ()  # row layers outside a region, whose input is whole
