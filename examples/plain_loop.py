"""A plain PyTorch model and loop, at ZeRO stage 3. It learns to fit a wave.

torchrun --nproc-per-node 2 examples/plain_loop.py
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import shardwise as sw

with sw.OnDevice(torch.float32):  # takes no memory: `initialize` makes each rank's shards
    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))

points = torch.linspace(-3, 3, 240)[:, None]
config = {
    "train_batch_size": 24,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-3}},
    "zero_optimization": {"stage": 3},
}
engine, _, loader, _ = sw.initialize(model=model, config=config, training_data=TensorDataset(points, points.sin()))

for epoch in range(5):
    for x, y in loader:
        loss = nn.functional.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        engine.step()  # after every micro-batch; every second call updates
    with torch.no_grad():
        error = nn.functional.mse_loss(engine(points.to(engine.device)).cpu(), points.sin())
    if engine.global_rank == 0:
        print(f"epoch {epoch + 1}: error {error:.5f}")
