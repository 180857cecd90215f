"""The declaration of an architecture. Names in a sublayer start at the block; None means that a fact is not stated.

A fact is a plain value, the name of a config attribute, or a function of the config and the layer.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, TypeVar

from shardwise.errors import ConfigError

T = TypeVar("T")
Fact: TypeAlias = T | str | Callable[[Any, int], T]

_MISSING = object()
LAYOUTS = ("concatenated", "interleaved", "codegen")
POSITIONS = ("none", "learned", "alibi", "relative")
SCALINGS = {"none": 0.0, "usual": -0.5, "mup": -1.0}  # the power of the head size
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2", "silu")  # as in transformers

Attributes = Mapping[str, Any] | Iterable[tuple[str, Any]]


def is_name(value: object) -> bool:
    return isinstance(value, str) and all(value.split("."))


def require(holds: bool, declaration: object, field: str, wanted: str) -> None:
    if not holds:
        raise ConfigError(
            f"{type(declaration).__name__}'s {field} must be {wanted}, not {getattr(declaration, field)!r}."
        )


def require_names(declaration: object, *fields: str, optional: bool = False) -> None:
    for field in fields:
        value = getattr(declaration, field)
        require(is_name(value) or (optional and value is None), declaration, field, "a module's dotted name")


def freeze_names(declaration: object, field: str) -> None:
    """Makes a tuple of one name or several: a list would leave the declaration open to change."""
    value = getattr(declaration, field)
    names = (value,) if isinstance(value, str) else value
    require(isinstance(names, Sequence) and all(map(is_name, names)), declaration, field, "dotted names")
    object.__setattr__(declaration, field, tuple(names))


def freeze_mapping(declaration: object, field: str) -> None:
    """Makes a tuple of pairs of a mapping whose keys are names."""
    try:
        mapping: Mapping[Any, Any] | None = dict(getattr(declaration, field))
    except (TypeError, ValueError):
        mapping = None
    require(mapping is not None and all(map(is_name, mapping)), declaration, field, "a dict with dotted names as keys")
    object.__setattr__(declaration, field, tuple((mapping or {}).items()))


@dataclass(frozen=True)
class Facts:
    """Gives the values of facts for one block."""

    config: Any
    layer: int = 0

    def value(self, fact: Any, field: str, words: tuple[str, ...] = ()) -> Any:
        """A string names a config attribute, unless it is one of the field's own `words`."""
        if callable(fact):
            return fact(self.config, self.layer)
        if not isinstance(fact, str) or fact in words:
            return fact
        value = self.config
        for part in fact.split("."):
            value = value.get(part, _MISSING) if isinstance(value, Mapping) else getattr(value, part, _MISSING)
            if value is _MISSING:
                lack = "the model has no config" if self.config is None else "the config has no such attribute"
                remedy = f"Give one of {', '.join(map(repr, words))}" if words else "Give the value itself"
                raise ConfigError(f"The policy's {field} is '{fact}', but {lack}. {remedy}, or an attribute's name.")
        return value

    def size(self, fact: Any, field: str, default: int | None = None) -> int:
        """A positive whole number. `default` stands in for None, which configs use for "the usual"."""
        value = self.value(fact, field)
        value = default if value is None else value
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
            raise ConfigError(f"The policy's {field} must come to a positive whole number, not {value!r}.")
        return int(value)

    def word(self, fact: Any, field: str, words: tuple[str, ...]) -> Any:
        value = self.value(fact, field, words)
        if value is not None and value not in words:
            raise ConfigError(f"The policy's {field} must be one of {', '.join(map(repr, words))}, not {value!r}.")
        return value


@dataclass(frozen=True, kw_only=True)
class FileNames:
    """How a file's keys may differ from the model's names.

    Each of the `prefixes`, outermost first, may be there or not, in the file and in the model. `renames` maps whole
    dotted parts of a key to what the model calls them.
    """

    prefixes: Sequence[str] = ()
    renames: Mapping[str, str] | Iterable[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        freeze_names(self, "prefixes")
        freeze_mapping(self, "renames")
        require(all(map(is_name, dict(self.renames).values())), self, "renames", "a dict of dotted names")

    def name_in_model(self, key: str, known_names: Container[str]) -> str:
        spellings = [key]
        for old, new in dict(self.renames).items():
            spellings += [f".{name}.".replace(f".{old}.", f".{new}.")[1:-1] for name in spellings if old in name]
        for prefix in self.prefixes:
            spellings += [name.removeprefix(f"{prefix}.") for name in spellings if name.startswith(f"{prefix}.")]
        for prefix in reversed(self.prefixes):
            spellings += [f"{prefix}.{name}" for name in spellings]
        return next((name for name in spellings if name in known_names), key)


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
    width_norms: Sequence[str] = ()  # of all query heads together, then of all key heads
    gated: bool = False  # the query layer gives each head's query, and then the gate of its output
    head_parameters: Fact[Attributes] = ()  # parameters with a slice for each head, and along which dimension
    head_arguments: Sequence[str] = ()  # "module.keyword", of a tensor whose first dimension is batch x heads
    norm: str | None = None
    scaling: Fact[float | str | None] = None
    positions: Fact[Rotary | str | None] = None
    causal: Fact[bool | None] = None
    window: Fact[int | None] = None

    def __post_init__(self) -> None:
        for field in ("qkv", "head_norms", "width_norms", "head_arguments"):
            freeze_names(self, field)
        require(len(self.qkv) in (1, 3), self, "qkv", "one fused layer, or the query, key and value layers")
        if len(self.qkv) == 1:
            require(self.layout in LAYOUTS, self, "layout", f"one of {', '.join(map(repr, LAYOUTS))} for a fused qkv")
        else:
            require(self.layout is None, self, "layout", "left out, as its qkv is three layers")
        is_separate = self.layout is None
        require(len(self.width_norms) in (0, 2 * is_separate), self, "width_norms", "two, after separate layers")
        require(self.gated in (False, is_separate), self, "gated", "False, or True with a query layer of its own")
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


@dataclass(frozen=True, kw_only=True)
class Mixer:
    """Any other way to mix tokens in which `heads` work apart, such as latent or linear attention.

    The outputs of the `inputs` layers, the first dimension of the `parameters` and the inputs of `output` lie head
    by head. Where one holds several things back to back, `parts` gives their sizes.
    """

    inputs: str | Sequence[str]
    output: str
    heads: Fact[int]
    parameters: Sequence[str] = ()
    parts: Attributes = ()
    attributes: Sequence[str] = ()  # those by which the model's code knows sizes that grow with the heads
    head_norms: Sequence[str] = ()
    shared: Attributes = ()  # whole layers whose last so many outputs go straight to every head

    def __post_init__(self) -> None:
        for field in ("inputs", "parameters", "attributes", "head_norms"):
            freeze_names(self, field)
        require(bool(self.inputs), self, "inputs", "at least one layer")
        require_names(self, "output")
        freeze_mapping(self, "parts")
        freeze_mapping(self, "shared")
        is_known = dict(self.parts).keys() <= {*self.inputs, *self.parameters}
        require(is_known, self, "parts", "a dict whose keys are among its inputs and parameters")

    def _resolve(self, facts: Facts, hidden_size: int) -> Mixer:
        parts = {name: tuple(facts.value(sizes, "parts")) for name, sizes in dict(self.parts).items()}
        shared = {name: facts.size(count, "shared outputs") for name, count in dict(self.shared).items()}
        return replace(self, heads=facts.size(self.heads, "heads"), parts=parts, shared=shared)


SUBLAYERS = {"attention": Attention, "cross_attention": Attention, "mixer": Mixer, "mlp": MLP}


@dataclass(frozen=True)
class Policy:
    """Where a model's blocks are, and what the weights in them do. A block is gathered, freed and reduced as one unit.

    `blocks` is a pattern of module names such as "model.layers.*", or several. Each dotted part is a shell-style
    pattern for one level. A pattern that does not match at the top of the model is looked for further in, so one
    policy serves a backbone, its task heads and any wrapper around them.

    ZeRO needs nothing else. Tensor parallelism splits what the other fields declare, and leaves the rest whole.
    """

    blocks: str | Sequence[str]
    _: KW_ONLY
    hidden_size: Fact[int] = "hidden_size"
    attention: Fact[Attention | None] = None
    cross_attention: Fact[Attention | None] = None
    mixer: Fact[Mixer | None] = None
    mlp: Fact[MLP | None] = None
    norm: Norm | None = None
    parallel_residual: Fact[bool] = False
    transposed: bool = False  # the layers are transformers' Conv1D, which stores [in, out]
    embedding: str | Callable[[Any, int], str | None] | None = None  # of the tokens; starts where `blocks` does
    head: str | None = None  # the output layer, where `get_output_embeddings()` does not give it
    file_names: FileNames = FileNames()
    # llama.cpp's architecture that computes the same. It goes by `model_type`, so a derived policy inherits no claim.
    gguf: Mapping[str, str] | Iterable[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        patterns = self.patterns if isinstance(self.blocks, Sequence) else ()
        if not patterns or not all(map(is_name, patterns)):
            raise ConfigError(
                f"A policy's blocks are patterns of module names, such as 'model.layers.*', not {self.blocks!r}."
            )
        if not isinstance(self.blocks, str):
            object.__setattr__(self, "blocks", patterns)  # a list would leave the policy open to change
        for name, kind in SUBLAYERS.items():
            value = getattr(self, name)
            require(
                isinstance(value, kind | None) or callable(value), self, name, f"a shardwise.policy.{kind.__name__}"
            )
        require(isinstance(self.norm, Norm | None), self, "norm", "a shardwise.policy.Norm")
        require(isinstance(self.file_names, FileNames), self, "file_names", "a shardwise.policy.FileNames")
        require(isinstance(self.transposed, bool), self, "transposed", "True or False")
        require_names(self, "head", optional=True)
        freeze_mapping(self, "gguf")
        if not callable(self.embedding):
            require_names(self, "embedding", optional=True)

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.blocks,) if isinstance(self.blocks, str) else tuple(self.blocks)

    @property
    def splits(self) -> bool:
        """Whether it declares anything that tensor parallelism can cut."""
        return any(getattr(self, name) is not None for name in (*SUBLAYERS, "embedding", "head"))

    def name_in_model(self, key: str, known_names: Container[str]) -> str:
        """The one of `known_names` that a checkpoint file's key stands for, or the key itself if there is none."""
        return self.file_names.name_in_model(key, known_names)

    def resolve(self, config: Any, layer: int = 0) -> Policy:
        """This policy for one block of one model: every fact is a plain value, and the scaling is a number."""
        facts = Facts(config, layer)
        hidden_size = facts.size(self.hidden_size, "hidden_size")
        sublayers: dict[str, Any] = {
            name: sublayer and sublayer._resolve(facts, hidden_size)
            for name, sublayer in self._sublayers(facts).items()
        }
        return replace(
            self,
            hidden_size=hidden_size,
            norm=self.norm and self.norm._resolve(facts),
            parallel_residual=facts.value(self.parallel_residual, "parallel_residual"),
            embedding=self._embedding(facts),
            **sublayers,
        )

    def _sublayers(self, facts: Facts) -> dict[str, Attention | Mixer | MLP | None]:
        sublayers = {name: facts.value(getattr(self, name), name) for name in SUBLAYERS}
        for name, kind in SUBLAYERS.items():
            if not isinstance(sublayers[name], kind | None):
                raise ConfigError(f"The policy's {name} must come to a {kind.__name__}, not {sublayers[name]!r}.")
        return sublayers

    def _embedding(self, facts: Facts) -> str | None:
        return self.embedding(facts.config, facts.layer) if callable(self.embedding) else self.embedding


def require_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise ConfigError(f"The policy must be a shardwise.Policy, such as Policy(blocks='layers.*'), not {policy!r}.")
