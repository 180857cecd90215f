"""The loss on rows that a step does not train on. Taking it changes nothing of the run."""

from dataclasses import dataclass

import torch

from shardwise.data.marks import Marked
from shardwise.data.tokenfile import TokenFile
from shardwise.recipes.language_model import LanguageModel, keeping_random_state
from shardwise.train import Engine


@dataclass(frozen=True)
class Validation:
    tokens: TokenFile
    every: int  # steps

    def loss(self, engine: Engine, model: LanguageModel) -> float:
        """Collective. The mean cross-entropy of the targets."""
        return mean_loss(engine, model, self.tokens.open(), self.tokens.targets)


def mean_loss(engine: Engine, model: LanguageModel, rows: Marked, targets: int) -> float:
    """Collective. No rank runs more rows at once than it does in a step."""
    mesh = engine.zero.mesh
    size = mesh.data_size * engine.train_micro_batch_size_per_gpu()
    total, factor = torch.zeros((), dtype=torch.float64, device=model.device), mesh.data_size / targets
    with model.probing(), keeping_random_state(model.device):
        for start in range(0, len(rows), size):
            total += model.loss(model.batch(rows[start + mesh.data_rank : start + size : mesh.data_size]), factor)
    return sum(mesh.share(float(total))) / mesh.world_size
