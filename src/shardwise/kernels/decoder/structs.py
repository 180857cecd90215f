"""Mirrors the structs of csrc/decoder/decoder.h, and fills them from a network."""

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from shardwise.kernels.decoder.specs import ACTIVATIONS, BlockSpec, LinearSpec, MixtureSpec, NetworkSpec, NormSpec
from shardwise.kernels.matrices import Matrix, describe, is_native


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


_Linear = _struct(
    "linear", (Matrix, "weight down up"), (c_void_p, "bias spans"), (c_int64, "span_count"), (c_float, "scale gain")
)
_Norm = _struct("norm", (c_void_p, "weight bias"), (c_int64, "present centered"), (c_float, "eps offset"))
_Mixture = _struct(
    "mixture",
    (_Linear, "router up down"),
    (c_void_p, "preferences"),
    (c_int64, "first own chosen sigmoid normalizes groups chosen_groups"),
    (c_float, "gain limit slope"),
)
_Block = _struct(
    "block",
    (_Norm, "attention_norm query_norm key_norm mlp_norm"),
    (_Linear * 3, "qkv"),
    (_Linear * 2, "up"),
    (_Linear, "output down"),
    (_Mixture, "mixture"),
    (c_void_p, "sinks"),
    (c_int64, "rotates window gated activation parallel"),
    (c_float, "scaling"),
)
_Network = _struct(
    "network",
    (_Linear, "embedding head"),
    (Matrix, "positions"),
    (_Norm, "embedding_norm final_norm"),
    (c_void_p, "blocks queries keys values slopes frequencies"),
    (c_int64, "layers hidden heads kv_heads head_size pairs neighbours"),
    (c_int64, "embedding_is_cut first_token tokens first_position leads page_size widest largest_rank padded"),
    (c_int64, "most_experts most_chosen widest_expert"),
    (c_float, "embedding_scale rotary_gain"),
)
Step = _struct(
    "step",
    (c_void_p, "network runs tokens logits workspace channel"),
    (c_int64, "run_count half threads is_split wide_layers stage unsummed overflowed"),
)


class NetworkStruct:
    """A `struct network`, which keeps alive all that it points to. The network must have no `misfit`."""

    def __init__(self, network: NetworkSpec, page_size: int) -> None:
        self._kept: list[Any] = [network]
        self._leads, self._largest_rank, self._padded = network.leads, 0, 0
        heads, rotary, own_tokens = network.heads, network.rotary, network.own_tokens
        blocks = (_Block * len(network.blocks))(*map(self._block, network.blocks))
        self._kept.append(blocks)
        embedding, head = self._embedding(network.embedding), self._linear(network.head)
        head.weight.rows = network.logits
        head.up.rows = min(head.up.rows, network.logits)
        widths = (sum(linear.outputs for linear in both) for block in network.blocks for both in (block.qkv, block.up))
        mixtures = [block.mixture for block in network.blocks if block.mixture is not None]
        self.struct = _Network(
            embedding=embedding,
            head=head,
            positions=Matrix() if network.positions is None else describe(network.positions.weight),
            embedding_norm=self._norm(network.embedding_norm),
            final_norm=self._norm(network.final_norm),
            blocks=ctypes.addressof(blocks),
            queries=self._array(c_int64, heads.queries),
            keys=self._array(c_int64, heads.keys),
            values=self._array(c_int64, heads.values),
            slopes=self._array(c_float, heads.slopes),
            frequencies=self._floats(None if rotary is None else rotary.frequencies),
            layers=len(blocks),
            hidden=network.hidden_size,
            heads=len(heads.queries),
            kv_heads=len(heads.keys),
            head_size=heads.size,
            pairs=0 if rotary is None else len(rotary.frequencies),
            neighbours=rotary is not None and rotary.neighbours,
            embedding_is_cut=own_tokens is not None,
            first_token=0 if own_tokens is None else own_tokens.start,
            tokens=network.embedding.outputs if own_tokens is None else len(own_tokens),
            first_position=network.first_position,
            leads=network.leads,
            page_size=page_size,
            widest=max(widths),
            largest_rank=self._largest_rank,
            padded=self._padded,
            most_experts=max((each.router.outputs for each in mixtures), default=0),
            most_chosen=max((each.routing.chosen for each in mixtures), default=0),
            widest_expert=max((2 * each.down.inputs for each in mixtures), default=0),
            embedding_scale=network.embedding_scale,
            rotary_gain=1.0 if rotary is None else rotary.gain,
        )

    def _block(self, block: BlockSpec) -> Any:
        norms = (block.attention_norm, block.query_norm, block.key_norm, block.mlp_norm)
        return _Block(
            *map(self._norm, norms),
            tuple(map(self._linear, block.qkv)),
            tuple(map(self._linear, block.up)),
            self._summed(block.output),
            _Linear() if block.down is None else self._summed(block.down),
            _Mixture() if block.mixture is None else self._mixture(block.mixture),
            self._floats(block.sinks),
            *(block.rotates, block.window or 0, block.gated, ACTIVATIONS[block.activation], block.parallel),
            block.scaling,
        )

    def _summed(self, linear: LinearSpec) -> Any:
        return self._linear(linear if self._leads else linear._replace(bias=None))

    def _mixture(self, mixture: MixtureSpec) -> Any:
        routing, own = mixture.routing, mixture.own
        return _Mixture(
            *map(self._linear, (mixture.router, mixture.up, mixture.down)),
            self._floats(routing.preferences),
            *(own.start, len(own), routing.chosen, routing.sigmoid, routing.normalizes),
            *(routing.groups, routing.chosen_groups, routing.gain, mixture.limit, mixture.slope),
        )

    def _embedding(self, embedding: LinearSpec) -> Any:
        """The first factor of its update is read like the embedding itself, by a row for each token."""
        update = embedding.update
        return self._linear(embedding._replace(update=update and update._replace(down=update.down.T)))

    def _linear(self, linear: LinearSpec) -> Any:
        struct = _Linear(weight=describe(linear.weight), bias=self._floats(linear.bias))
        struct.gain = 0 if linear.gain == 1 else linear.gain
        columns = struct.weight.columns = struct.weight.columns if linear.inputs else 0
        spans = linear.own if columns else None
        if spans:
            struct.spans, struct.span_count = self._array(c_int64, [end for span in spans for end in span]), len(spans)
            self._padded = max(self._padded, columns)
        if linear.update is not None:
            down, up, struct.scale = linear.update
            if spans:
                places = torch.tensor([column for span in spans for column in range(*span)], device="cpu")
                down = down.new_zeros(len(down), columns).index_copy_(1, places, down)
            struct.down, struct.up = self._factor(down), self._factor(up)
            self._largest_rank = max(self._largest_rank, up.shape[1])
        return struct

    def _factor(self, factor: Tensor) -> Matrix:
        self._kept.append(factor := factor if is_native(factor) else factor.float().contiguous())
        return describe(factor)

    def _norm(self, norm: NormSpec | None) -> Any:
        if norm is None:
            return _Norm()
        return _Norm(self._floats(norm.weight), self._floats(norm.bias), True, norm.centered, norm.eps, norm.offset)

    def _floats(self, vector: Tensor | None) -> int | None:
        if vector is None:
            return None
        self._kept.append(vector := vector.detach().to("cpu", torch.float32).contiguous())
        return vector.data_ptr()

    def _array(self, kind: Any, values: Sequence[float]) -> int | None:
        self._kept.append(array := (kind * len(values))(*values))
        return ctypes.addressof(array) if values else None
