"""What the native decoder computes: one tensor rank's part of a model. The tensors are the model's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

ACTIVATIONS = {"silu": 0, "swish": 0, "gelu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2, "quick_gelu": 3}
ACTIVATIONS |= {"relu": 4, "relu2": 5}
MOST_EXPERTS = 1024


class UpdateSpec(NamedTuple):
    """`scale * up @ down` is added to a weight."""

    down: Tensor  # [rank, inputs], where an embedding's inputs are its tokens
    up: Tensor  # [outputs, rank]
    scale: float


class LinearSpec(NamedTuple):
    weight: Any  # [outputs, inputs], float or packed; an embedding's has a row for each token
    bias: Tensor | None = None
    update: UpdateSpec | None = None
    own: Sequence[tuple[int, int]] | None = None  # the columns that are inputs, where a cut kept packed groups whole
    gain: float = 1.0  # multiplies all that the layer gives; never 0

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] if self.own is None else sum(stop - start for start, stop in self.own)


class NormSpec(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    offset: float  # added to the weight
    centered: bool  # a layer norm subtracts the mean, and an RMS norm does not


class HeadOffsets(NamedTuple):
    """Where each head starts among the outputs of the QKV layers, laid back to back."""

    size: int
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    values: tuple[int, ...]
    slopes: tuple[float, ...] = ()  # ALiBi's, for each query head


class RotarySpec(NamedTuple):
    frequencies: Tensor  # one for each pair of features that turns
    gain: float  # multiplies the cosines and sines
    neighbours: bool  # a pair is two features side by side, and not one from each half


class RoutingSpec(NamedTuple):
    """How a token's experts and their weights follow from the router's logits."""

    chosen: int
    sigmoid: bool  # gives the scores, in place of a softmax
    preferences: Tensor | None  # added to the scores for the choice alone
    groups: int  # of adjacent experts. A group counts as much as its two best
    chosen_groups: int
    normalizes: bool  # the weights of the chosen ones add up to `gain`
    gain: float


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    router: LinearSpec
    routing: RoutingSpec
    own: range  # this rank's experts, whose rows lie one under the other in the next two
    up: LinearSpec  # the first half of an expert's outputs is the gate
    down: LinearSpec
    limit: float = 0.0  # if not 0, gates and factors alternate, and give `(factor + 1) * gate * sigmoid(slope * gate)`
    slope: float = 0.0  # once both are clamped


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    attention_norm: NormSpec
    qkv: tuple[LinearSpec, ...]
    query_norm: NormSpec | None
    key_norm: NormSpec | None
    rotates: bool
    scaling: float
    window: int | None
    output: LinearSpec
    mlp_norm: NormSpec
    up: tuple[LinearSpec, ...]  # if gated, the first half of their outputs is the gate
    gated: bool
    activation: str
    down: LinearSpec | None  # beside experts, the MLP is one that all tokens share, or there is none
    parallel: bool  # the MLP reads the block's input, and not the attention's result
    mixture: MixtureSpec | None = None
    sinks: Tensor | None = None  # for each head, a score that takes its share of the softmax and has no value


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    embedding: LinearSpec
    embedding_scale: float
    own_tokens: range | None  # where the embedding is cut, the tokens of this rank's rows
    positions: LinearSpec | None  # learned
    first_position: int  # the row of position 0
    embedding_norm: NormSpec | None
    heads: HeadOffsets
    rotary: RotarySpec | None
    blocks: tuple[BlockSpec, ...]
    final_norm: NormSpec | None
    head: LinearSpec
    logits: int  # how many of the head's rows are no padding
    leads: bool  # of the ranks that add up their products, one adds the residual and the biases

    @property
    def hidden_size(self) -> int:
        return self.embedding.inputs


def misfit(network: NetworkSpec) -> str | None:
    """A clause about the first part whose size does not suit the others."""
    return next((f"the sizes of its {part} do not fit together" for part, fits in _parts(network) if not fits), None)


def _parts(network: NetworkSpec) -> Iterator[tuple[str, bool]]:
    hidden, heads, embedding, rotary = network.hidden_size, network.heads, network.embedding, network.rotary
    yield "embedding", hidden > 0 and _update_fits(embedding, embedding.outputs, hidden)
    whole = (embedding, network.positions, network.head, *(each for b in network.blocks for each in (*b.qkv, *b.up)))
    yield "layers", all(linear is None or linear.own is None for linear in whole)
    yield "embedding", len(network.own_tokens or ()) <= embedding.outputs
    if network.positions is not None:
        yield "positions", network.positions.inputs == hidden and network.first_position >= 0
    if rotary is not None:
        yield "rotary positions", rotary.frequencies.dim() == 1 and 2 * len(rotary.frequencies) <= heads.size
    queries, keys = len(heads.queries), len(heads.keys)
    yield "heads", heads.size > 0 and keys == len(heads.values) and len(heads.slopes) in (0, queries)
    yield "heads", (0 < keys <= queries and queries % keys == 0) or queries == keys == 0
    yield "blocks", bool(network.blocks)
    for block in network.blocks:
        yield from _block_parts(block, network)
    yield "norms", _norm_fits(network.embedding_norm, hidden) and _norm_fits(network.final_norm, hidden)
    yield "output layer", _fits(network.head, hidden) and 0 <= network.logits <= network.head.outputs


def _block_parts(block: BlockSpec, network: NetworkSpec) -> Iterator[tuple[str, bool]]:
    hidden, heads = network.hidden_size, network.heads
    last_start = sum(linear.outputs for linear in block.qkv) - heads.size
    yield "norms", _norm_fits(block.attention_norm, hidden) and _norm_fits(block.mlp_norm, hidden)
    yield "head norms", _norm_fits(block.query_norm, heads.size) and _norm_fits(block.key_norm, heads.size)
    yield "attention", 1 <= len(block.qkv) <= 3 and all(_fits(linear, hidden) for linear in block.qkv)
    yield "attention", all(0 <= start <= last_start for start in (*heads.queries, *heads.keys, *heads.values))
    yield "attention", _fits(block.output, len(heads.queries) * heads.size) and block.output.outputs == hidden
    yield "window", block.window is None or (type(block.window) is int and 0 < block.window < 2**62)
    yield "sinks", _has_size(block.sinks, len(heads.queries))
    if block.mixture is not None:
        yield "experts", _mixture_fits(block.mixture, hidden) and not block.parallel
    if block.down is None:
        yield "MLP", block.mixture is not None and not block.up
        yield "share on the first rank", not network.leads or block.output.inputs > 0
        return
    yield "MLP", 1 <= len(block.up) <= 2 and all(_fits(linear, hidden) for linear in block.up)
    yield "MLP", sum(linear.outputs for linear in block.up) == block.down.inputs * (1 + block.gated)
    yield "MLP", _fits(block.down, block.down.inputs) and block.down.outputs == hidden
    yield "share on the first rank", not network.leads or (block.output.inputs > 0 and block.down.inputs > 0)


def _mixture_fits(mixture: MixtureSpec, hidden: int) -> bool:
    router, up, down, routing, own = mixture.router, mixture.up, mixture.down, mixture.routing, mixture.own
    count, groups, width = router.outputs, routing.groups, down.inputs
    if not (0 < routing.chosen_groups <= groups <= count <= MOST_EXPERTS and count % groups == 0):
        return False
    size = count // groups
    return (
        all(each.own is None and each.update is None for each in (router, up, down))
        and (_fits(router, hidden) and _fits(up, hidden) and _fits(down, width) and width > 0)
        and 0 < routing.chosen <= routing.chosen_groups * size
        and (size > 1 or routing.chosen_groups == groups)
        and _has_size(routing.preferences, count)
        and 0 <= own.start <= own.stop <= count
        and (not own or (up.outputs, down.outputs) == (len(own) * 2 * width, len(own) * hidden))
    )


def _fits(linear: LinearSpec, inputs: int) -> bool:
    outputs = linear.outputs
    if not all(0 <= start <= stop <= linear.weight.shape[1] for start, stop in linear.own or ()):
        return False
    return linear.inputs == inputs and _has_size(linear.bias, outputs) and _update_fits(linear, inputs, outputs)


def _update_fits(linear: LinearSpec, inputs: int, outputs: int) -> bool:
    if linear.update is None:
        return True
    down, up, _ = linear.update
    return down.dim() == 2 and down.shape[1] == inputs and up.shape == (outputs, len(down))


def _norm_fits(norm: NormSpec | None, size: int) -> bool:
    return norm is None or (_has_size(norm.weight, size) and _has_size(norm.bias, size))


def _has_size(vector: Tensor | None, size: int) -> bool:
    return vector is None or vector.shape == (size,)
