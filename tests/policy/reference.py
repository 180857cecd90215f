"""A transformer block computed from a resolved policy's facts and the block's weights, with none of its code."""

import torch
from torch.nn import functional

from shardwise.policy import Rotary

_ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_new": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu_pytorch_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "silu": functional.silu,
}


class ReferenceBlock:
    def __init__(self, policy, block, relative_bias=None):
        self.policy, self.weights, self.relative_bias = policy, dict(block.named_parameters()), relative_bias

    def __call__(self, x, encoded=None):
        policy = self.policy
        steps = [(policy.attention, self.attend)]
        if policy.cross_attention:
            steps.append((policy.cross_attention, lambda attention, x: self.attend(attention, x, encoded)))
        steps.append((policy.mlp, self.mlp))
        if policy.parallel_residual:
            return x + sum(step(facts, self.norm(facts.norm, x)) for facts, step in steps)
        for facts, step in steps:
            if policy.norm.placement == "after":
                x = self.norm(facts.norm, x + step(facts, x))
            else:
                normed = self.norm(facts.norm, x)
                x = step(facts, normed) + (normed if policy.norm.placement == "inline" else x)
        return x

    def linear(self, name, x):
        weight = self.weights[f"{name}.weight"]
        return x @ (weight if self.policy.transposed else weight.T) + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        norm = self.policy.norm
        x = x - x.mean(-1, keepdim=True) if norm.kind == "layer" else x
        x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        return x * (self.weights.get(f"{name}.weight", 1) + norm.offset) + self.weights.get(f"{name}.bias", 0)

    def mlp(self, mlp, x):
        activation, up = _ACTIVATIONS[mlp.activation], self.linear(mlp.up, x)
        if mlp.gate is None:
            return self.linear(mlp.down, activation(up))
        gate, up = up.split(mlp.width, -1) if mlp.gate == mlp.up else (self.linear(mlp.gate, x), up)
        return self.linear(mlp.down, activation(gate) * up)

    def qkv(self, attention, x, other):
        size, group = attention.head_size, attention.heads // attention.kv_heads
        if attention.layout is None:
            return [self.linear(*pair) for pair in zip(attention.qkv, (x, other, other), strict=True)]
        fused = self.linear(*attention.qkv, x)
        if attention.layout == "concatenated":
            return fused.split([attention.heads * size, attention.kv_heads * size, attention.kv_heads * size], -1)
        if attention.layout == "interleaved":
            parts = fused.unflatten(-1, (attention.kv_heads, -1)).split([group * size, size, size], -1)
            return [part.flatten(-2) for part in parts]
        query, value, key = (part.flatten(-2) for part in fused.unflatten(-1, (4, -1)).chunk(3, -1))
        return query, key, value

    def attend(self, attention, x, other=None):
        parts = self.qkv(attention, x, x if other is None else other)
        query, key, value = (part.unflatten(-1, (-1, attention.head_size)).transpose(1, 2) for part in parts)
        if attention.head_norms:
            query, key = map(self.norm, attention.head_norms, (query, key))
        if isinstance(attention.positions, Rotary):
            query, key = _rotated(query, attention.positions), _rotated(key, attention.positions)
        key, value = (each.repeat_interleave(attention.heads // attention.kv_heads, 1) for each in (key, value))
        scores = query @ key.mT * attention.scaling
        behind = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        if attention.positions == "alibi":
            scores = scores - _slopes(attention.heads)[:, None, None] * behind
        if attention.positions == "relative":  # short distances have a bucket each
            buckets = behind.abs() + (behind < 0) * (len(self.relative_bias) // 2)
            scores = scores + self.relative_bias[buckets].permute(2, 0, 1)
        if attention.causal:
            scores = scores.masked_fill(behind < 0, -torch.inf)
        if attention.window is not None:
            scores = scores.masked_fill(behind >= attention.window, -torch.inf)
        return self.linear(attention.output, (scores.softmax(-1) @ value).transpose(1, 2).flatten(-2))


def _rotated(x, rotary):
    assert rotary.variant == "default"
    index = torch.arange((rotary.size + 1) // 2)
    first, second = (index, index + len(index)) if rotary.pairs == "halves" else (2 * index, 2 * index + 1)
    angles = torch.arange(x.shape[2])[:, None] * rotary.base ** (-2 * index / rotary.size)
    turned = x.clone()
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return turned


def _slopes(heads):
    lower = 1 << heads.bit_length() - 1
    steps = torch.cat([torch.arange(1, lower + 1), torch.arange(heads - lower) + 0.5])
    return 2 ** (-8 * steps / lower)
