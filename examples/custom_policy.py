"""Tensor parallelism for an architecture of your own: declare it, check the declaration, and train.

torchrun --nproc-per-node 2 examples/custom_policy.py
"""

import os

import torch
from torch import nn
from torch.nn import functional

import shardwise as sw
from shardwise.policy import MLP, Attention, Policy

VOCABULARY, WIDTH, HEADS = 50, 32, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = HEADS
        self.norm1, self.qkv, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        queries, keys, values = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embedding(tokens[:, :-1])))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


policy = Policy(
    blocks="blocks.*",
    hidden_size=WIDTH,
    # `attributes` names what `forward` reshapes by, which each rank must be told anew.
    attention=Attention(qkv="qkv", layout="concatenated", output="mix", heads=HEADS, attributes={"heads": "heads"}),
    mlp=MLP(up="up", down="down", width=4 * WIDTH),
)

torch.manual_seed(0)
model = Counter()
batches = (torch.randint(VOCABULARY, (20, 8, 1)) + torch.arange(9)) % VOCABULARY  # the same on every rank
sw.check_policy(model, batches[0], policy)  # compares split copies with the whole model, in this process

config = {
    "train_batch_size": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2}},
    "tensor_parallel": {"autotp_size": int(os.environ.get("WORLD_SIZE", 1))},
}
engine, *_ = sw.initialize(model=model, config=config, policy=policy)
for step, tokens in enumerate(batches, 1):
    loss = engine(tokens.to(engine.device))
    engine.backward(loss)
    engine.step()
    if engine.global_rank == 0 and step % 5 == 0:
        print(f"step {step}: loss {loss:.4f}")
