"""The declarations of what a block holds. Module names start at the block; None means that a fact is not stated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shardwise.errors import ConfigError
from shardwise.policy.checks import freeze_mapping, freeze_names, require, require_names
from shardwise.policy.facts import Fact, Facts

LAYOUTS = ("concatenated", "interleaved", "codegen")
POSITIONS = ("none", "learned", "alibi", "relative")
SCALINGS = {"none": 0.0, "usual": -0.5, "mup": -1.0}  # the power of the head size
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2", "silu")  # as in transformers

Attributes = Mapping[str, Any] | Iterable[tuple[str, Any]]


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def _freeze_attributes(declaration: Attention | MLP, words: tuple[str, ...]) -> None:
    freeze_mapping(declaration, "attributes")
    known = all(value in words for value in dict(declaration.attributes).values() if isinstance(value, str))
    require(known, declaration, "attributes", f"a dict whose values are {', '.join(map(repr, words))} or constants")


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotary positions on the first `size` features of each query and key head, or on all of them."""

    base: Fact[float] = 10000.0
    size: Fact[int | None] = None
    pairs: Fact[str] = "halves"  # feature i turns with i + ceil(size / 2), or with its "neighbours"
    variant: Fact[str] = "default"  # any other is a `rope_type` of transformers, which rescales the frequencies

    def _resolve(self, facts: Facts, head_size: int) -> Rotary:
        return Rotary(
            base=facts.value(self.base, "rotary base"),
            size=facts.size(self.size, "rotary size", head_size),
            pairs=facts.word(self.pairs, "rotary pairs", ("halves", "neighbours")),
            variant=facts.value(self.variant, "rotary variant", ("default",)),
        )


@dataclass(frozen=True, kw_only=True)
class Norm:
    """What a block's norms compute, and where. "inline" is "before", with the residual taken from the norm's output."""

    kind: Fact[str]
    eps: Fact[float]
    placement: Fact[str] = "before"
    offset: Fact[float] = 0.0  # added to the stored weight

    def _resolve(self, facts: Facts) -> Norm:
        return Norm(
            kind=facts.word(self.kind, "norm kind", ("layer", "rms")),
            eps=facts.value(self.eps, "norm eps"),
            placement=facts.word(self.placement, "norm placement", ("before", "after", "inline")),
            offset=facts.value(self.offset, "norm offset"),
        )


@dataclass(frozen=True, kw_only=True)
class Attention:
    """An attention. `qkv` names three layers, or one whose rows lie in the given `layout`."""

    qkv: str | Sequence[str]
    output: str
    heads: Fact[int]
    kv_heads: Fact[int | None] = None
    head_size: Fact[int | None] = None
    layout: str | None = None
    attributes: Attributes = ()  # those by which the model's code knows its sizes, and what each counts
    head_norms: Sequence[str] = ()  # of each query head, then of each key head
    head_parameters: Fact[Attributes] = ()  # parameters with a slice for each head, and along which dimension
    head_arguments: Sequence[str] = ()  # "module.keyword", of a tensor whose first dimension is batch x heads
    norm: str | None = None
    scaling: Fact[float | str | None] = None
    positions: Fact[Rotary | str | None] = None
    causal: Fact[bool | None] = None
    window: Fact[int | None] = None

    def __post_init__(self) -> None:
        for field in ("qkv", "head_norms", "head_arguments"):
            freeze_names(self, field)
        require(len(self.qkv) in (1, 3), self, "qkv", "one fused layer, or the query, key and value layers")
        if len(self.qkv) == 1:
            require(self.layout in LAYOUTS, self, "layout", f"one of {', '.join(map(repr, LAYOUTS))} for a fused qkv")
        else:
            require(self.layout is None, self, "layout", "left out, as its qkv is three layers")
        require_names(self, "output")
        require_names(self, "norm", optional=True)
        _freeze_attributes(self, ("heads", "kv_heads", "heads_per_kv", "width", "kv_width"))
        if not callable(self.head_parameters):
            freeze_mapping(self, "head_parameters")

    def _heads(self, facts: Facts, hidden_size: int) -> Heads:
        queries = facts.size(self.heads, "heads")
        keys = facts.size(self.kv_heads, "kv_heads", queries)
        if queries % keys:
            raise ConfigError(f"The policy's {queries} heads do not divide among its {keys} kv_heads. Check both.")
        return Heads(queries, keys, facts.size(self.head_size, "head_size", hidden_size // queries))

    def _resolve(self, facts: Facts, hidden_size: int) -> Attention:
        heads = self._heads(facts, hidden_size)
        scaling = facts.value(self.scaling, "scaling", tuple(SCALINGS))
        positions = facts.value(self.positions, "positions", POSITIONS)
        if isinstance(positions, Rotary):
            positions = positions._resolve(facts, heads.size)
        else:
            positions = facts.word(positions, "positions", POSITIONS)
        return replace(
            self,
            heads=heads.queries,
            kv_heads=heads.keys,
            head_size=heads.size,
            head_parameters=facts.value(self.head_parameters, "head_parameters"),
            scaling=heads.size ** SCALINGS[scaling] if scaling in SCALINGS else scaling,
            positions=positions,
            causal=facts.value(self.causal, "causal"),
            window=facts.value(self.window, "window"),
        )


@dataclass(frozen=True, kw_only=True)
class MLP:
    """`down(activation(up(x)))`, or `down(activation(gate(x)) * up(x))`.

    Where `gate` and `up` name the same layer, its first half is the gate.
    """

    up: str
    down: str
    gate: str | None = None
    width: Fact[int | None]  # None is four times the hidden size
    attributes: Attributes = ()
    norm: str | None = None
    activation: Fact[str | None] = None

    def __post_init__(self) -> None:
        require_names(self, "up", "down")
        require_names(self, "gate", "norm", optional=True)
        _freeze_attributes(self, ("width",))

    def _width(self, facts: Facts, hidden_size: int) -> int:
        return facts.size(self.width, "MLP width", 4 * hidden_size)

    def _resolve(self, facts: Facts, hidden_size: int) -> MLP:
        activation = facts.value(self.activation, "activation", ACTIVATIONS)
        return replace(self, width=self._width(facts, hidden_size), activation=activation)
