"""Small models that do awkward things, and data for them."""

import torch
from torch import nn

from tests.support.models import VOCABULARY


def tokens(rows=8, length=24, seed=0):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def correlated(count, width=64, seed=0):
    """A few directions are far stronger than the rest, and they are the same for every seed."""
    mixing = (
        torch.randn(width, width, generator=torch.Generator().manual_seed(99)) / torch.arange(1, width + 1)[:, None]
    )
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) @ mixing


def kl(reference, model, ids):
    with torch.no_grad():
        log_p, log_q = (each(input_ids=ids).logits[:, :-1].float().log_softmax(-1) for each in (reference, model))
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Chain(nn.Module):
    block = Block

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Skips(Chain):
    """The last block reads the first one's output too, and the model's own code writes into the outputs."""

    def forward(self, x):
        first = self.blocks[0](x).mul_(0.5)
        return self.blocks[2](self.blocks[1](first) + first)


class SideChannel(Chain):
    """Takes keywords only, returns a dictionary, changes its input, and talks to later blocks through a list."""

    class block(Block):
        def forward(self, *, hidden, notes):
            notes.append(self.up(input=hidden.clone()).tanh())
            hidden += self.down(sum(notes))
            return {"hidden": hidden, "nothing": None}

    def forward(self, x):
        notes = []
        for block in self.blocks:
            x = block(hidden=x, notes=notes)["hidden"]
        return x


class TwiceAndNever(Chain):
    def __init__(self):
        super().__init__()
        self.blocks[1].up.weight = self.blocks[0].up.weight

    def forward(self, x):
        return self.blocks[0](self.blocks[1](self.blocks[0](x)))


class Experts(Chain):
    class block(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.experts = nn.Linear(64, 2), nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            chosen, out = x[:, 0] > 0, x * self.router(x).sigmoid().mean(1, keepdim=True)
            for rows, expert in zip((chosen, ~chosen, chosen & ~chosen), self.experts, strict=True):
                out[rows] += expert(x[rows])
            return out


class NoBlocks(Block):
    pass


class NoGradients(Chain):
    @torch.inference_mode()
    def forward(self, x):
        return super().forward(x)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
    return nn.Sequential(nn.Unflatten(0, (-1, 8)), nn.TransformerEncoder(layer, 2), nn.Flatten(0, 1))


def sequential():
    return nn.Sequential(nn.Linear(64, 96), nn.ReLU(inplace=True), nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 40))
