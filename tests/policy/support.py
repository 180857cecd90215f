"""Compares a model on real tensor ranks with the plain one; and a model of a user's own, with its policy."""

import copy
from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional

import shardwise as sw
from shardwise.policy import MLP, Attention, Norm, Policy
from tests.support.models import VOCABULARY
from tests.support.ranks import run_ranks
from tests.support.tiny.architectures import logits_of, scrambled, text_inputs
from tests.support.tiny.megatron import Output


def _on_rank(model, inputs, tensor_size, policy):
    config = {"train_batch_size": 1, "tensor_parallel": {"autotp_size": tensor_size}}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine = sw.initialize(model=model, optimizer=optimizer, config=config, policy=policy)[0].eval()
    output = engine(**inputs)
    engine.backward(output.loss)
    gradients = {name: sw.utils.safe_get_full_grad(param) for name, param in model.named_parameters()}
    shapes = {sharded.name: sharded.shape for sharded in engine.zero.params.values()}
    return _results(output, gradients), shapes


def _results(output, gradients):
    gradients = {name: gradient for name, gradient in gradients.items() if gradient is not None and gradient.any()}
    return {"logits": logits_of(output).detach().clone(), "loss": output.loss.detach(), **gradients}


def assert_split_matches(model, inputs, tensor_size, policy=None):
    """Checks the logits, the loss and every gradient, and returns the names of the parameters that were cut."""
    plain = copy.deepcopy(model)
    output = plain(**inputs)
    output.loss.backward()
    expected = _results(output, {name: param.grad for name, param in plain.named_parameters()})
    per_rank = run_ranks(tensor_size, _on_rank, model, inputs, tensor_size, policy)
    for results, _ in per_rank:
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)
    return {name for name, param in model.named_parameters() if any(s[name] != param.shape for _, s in per_rank)}


class OwnAttention(nn.Module):
    """Six heads in two groups; each group's queries, key and value lie together. Scaled as in muP."""

    def __init__(self):
        super().__init__()
        self.nq, self.nkv = 6, 2
        self.mix, self.out = nn.Linear(24, 40), nn.Linear(24, 24)
        self.q_norm, self.k_norm = nn.RMSNorm(4, 1e-6), nn.RMSNorm(4, 1e-6)

    def forward(self, x):
        groups = self.mix(x).unflatten(-1, (self.nkv, -1, 4)).split([self.nq // self.nkv, 1, 1], -2)
        query, key, value = (part.flatten(2, 3).transpose(1, 2) for part in groups)
        context = functional.scaled_dot_product_attention(
            self.q_norm(query), self.k_norm(key), value, is_causal=True, scale=1 / 4, enable_gqa=True
        )
        return self.out(context.transpose(1, 2).flatten(-2))


class OwnBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.attention = nn.RMSNorm(24, 1e-6), nn.RMSNorm(24, 1e-6), OwnAttention()
        self.mlp = nn.Sequential(nn.Linear(24, 37), nn.ReLU(), sw.nn.Linear(37, 24))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class OwnModel(nn.Module):
    """It has no config."""

    def __init__(self):
        super().__init__()
        self.tokens, self.logits = nn.Embedding(VOCABULARY, 24), nn.Linear(24, VOCABULARY)
        self.stack = nn.Sequential(OwnBlock(), OwnBlock())
        scrambled(self)

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.logits(self.stack(self.tokens(input_ids)))
        return Output(logits, functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


OWN_POLICY = Policy(
    blocks="stack.*",
    hidden_size=24,
    attention=Attention(
        qkv="attention.mix",
        layout="interleaved",
        output="attention.out",
        heads=6,
        kv_heads=2,
        attributes={"attention.nq": "heads", "attention.nkv": "kv_heads"},
        head_norms=["attention.q_norm", "attention.k_norm"],
        norm="norm1",
        scaling="mup",
        positions="none",
        causal=True,
    ),
    mlp=MLP(up="mlp.0", down="mlp.2", width=37, norm="norm2", activation="relu"),
    norm=Norm(kind="rms", eps=1e-6),
    embedding="tokens",
    head="logits",
)
INPUTS = text_inputs()


def with_attention(policy, **changes):
    return replace(policy, attention=replace(policy.attention, **changes))
