"""What the native decoder computes: one tensor rank's part of a model. The tensors are the model's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

ACTIVATIONS = {"silu": 0, "swish": 0, "gelu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2, "quick_gelu": 3}
ACTIVATIONS |= {"relu": 4, "relu2": 5}


class Update(NamedTuple):
    """`scale * up @ down` is added to a weight."""

    down: Tensor  # [rank, inputs], where an embedding's inputs are its tokens
    up: Tensor  # [outputs, rank]
    scale: float


class Linear(NamedTuple):
    weight: Any  # [outputs, inputs], float or packed; an embedding's has a row for each token
    bias: Tensor | None = None
    update: Update | None = None
    own: Sequence[tuple[int, int]] | None = None  # the columns that are inputs, where a cut kept packed groups whole

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1] if self.own is None else sum(stop - start for start, stop in self.own)


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    offset: float  # added to the weight
    centered: bool  # a layer norm subtracts the mean, and an RMS norm does not


class Heads(NamedTuple):
    """Where each head starts among the outputs of the QKV layers, laid back to back."""

    size: int
    queries: tuple[int, ...]
    keys: tuple[int, ...]
    values: tuple[int, ...]
    slopes: tuple[float, ...] = ()  # ALiBi's, for each query head


class Rotary(NamedTuple):
    frequencies: Tensor  # one for each pair of features that turns
    gain: float  # multiplies the cosines and sines
    neighbours: bool  # a pair is two features side by side, and not one from each half


@dataclass(frozen=True, kw_only=True)
class Block:
    attention_norm: Norm
    qkv: tuple[Linear, ...]
    query_norm: Norm | None
    key_norm: Norm | None
    rotates: bool
    scaling: float
    window: int | None
    output: Linear
    mlp_norm: Norm
    up: tuple[Linear, ...]  # if gated, the first half of their outputs is the gate
    gated: bool
    activation: str
    down: Linear
    parallel: bool  # the MLP reads the block's input, and not the attention's result


@dataclass(frozen=True, kw_only=True)
class Network:
    embedding: Linear
    embedding_scale: float
    own_tokens: range | None  # where the embedding is cut, the tokens of this rank's rows
    positions: Linear | None  # learned
    first_position: int  # the row of position 0
    embedding_norm: Norm | None
    heads: Heads
    rotary: Rotary | None
    blocks: tuple[Block, ...]
    final_norm: Norm | None
    head: Linear
    logits: int  # how many of the head's rows are no padding
    leads: bool  # of the ranks that add up their products, one adds the residual and the biases

    @property
    def hidden_size(self) -> int:
        return self.embedding.inputs
