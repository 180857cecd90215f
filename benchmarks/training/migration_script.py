"""A DeepSpeed user's training script. It knows nothing of shardwise; `migration.py` runs it under both."""

import json
import os
import sys

import deepspeed
import torch
from torch import nn

from benchmarks.harness import report


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class NextToken(nn.Module):
    def __init__(self, vocabulary=67, width=48, depth=3):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, recompute):
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = deepspeed.checkpointing.checkpoint(block, x) if recompute else block(x)
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens[:, 1:].flatten())


def train(config, steps, recompute=False, own_optimizer=False):
    generator = torch.Generator().manual_seed(0)
    stage = config["zero_optimization"]["stage"]
    with deepspeed.zero.Init(config_dict_or_path=config, enabled=stage == 3):
        model = NextToken()
    for name, param in model.named_parameters():
        with deepspeed.zero.GatheredParameters(param, modifier_rank=0):
            values = 0.08 * torch.randn(param.shape, generator=generator)
            param.data.copy_(values + name.endswith("norm.weight"))
    optimizer = None
    if own_optimizer:
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(model.parameters(), lr=3e-3, weight_decay=0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    rank, ranks = deepspeed.comm.get_rank(), deepspeed.comm.get_world_size()
    curves = {"loss": [], "rate": []}
    for _ in range(steps):
        curves["rate"].append(engine.get_lr()[0])
        total = torch.zeros((), device=engine.device)
        for _ in range(engine.gradient_accumulation_steps()):
            starts = torch.randint(67, (ranks * engine.train_micro_batch_size_per_gpu(), 1), generator=generator)
            tokens = (starts + 3 * torch.arange(9) + torch.randint(2, (len(starts), 9), generator=generator)) % 67
            loss = engine(tokens.chunk(ranks)[rank].to(engine.device), recompute)
            engine.backward(loss)
            engine.step()
            total += loss.detach()
        deepspeed.comm.all_reduce(total)
        curves["loss"].append(total.item() / (ranks * engine.gradient_accumulation_steps()))
    return curves | {"engine": type(engine).__module__}


if __name__ == "__main__":
    deepspeed.init_distributed()
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    report(runs={name: train(**settings) for name, settings in json.loads(sys.argv[1]).items()})
