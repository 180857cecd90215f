"""Muon on any mesh equals a reference that runs in one process, on whole matrices."""

from functools import partial

import pytest
import torch

import shardwise as sw
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import Run, describe_engine, rows_of
from tests.support.turns import extra

PARAMS = {"muon_lr": 0.02, "adam_lr": 0.003, "weight_decay": 0.1, "eps": 1e-3}
CASES = {
    "llama": (partial(models.llama, tie_word_embeddings=False), models.token_batch),
    "mixtral": (models.mixtral, partial(models.token_batch, length=24)),
    "resnet": (models.ResNet, models.image_batch),
}


def polar(matrix):
    """Newton-Schulz steps act on the singular values alone."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (values.norm() + 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right * max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5).float()


def reference(name, data_ranks):
    run = run_of(name)
    model = models.seeded(run.make_model)
    hidden = {
        p: torch.zeros_like(p)
        for n, p in model.named_parameters()
        if p.dim() > 1 and "embed" not in n and "lm_head" not in n
    }
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in hidden], 0.003, (0.9, 0.95), 1e-3, 0.1)
    for batch in run.batches:
        for rank in range(data_ranks):
            (models.loss_of(model(**rows_of(batch, rank, data_ranks))) / data_ranks).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adam.step()
        for param, momentum in hidden.items():
            update = 0.05 * param.grad + 0.95 * momentum.mul_(0.95).add_(0.05 * param.grad)
            update = torch.stack(list(map(polar, update))) if param.dim() == 3 else polar(update.flatten(1))
            param.data.mul_(1 - 0.02 * 0.1).sub_(0.02 * update.view_as(param))
        model.zero_grad()
    return {name: param.detach() for name, param in model.named_parameters()}


def run_of(name):
    return Run(CASES[name][0], models.batches(CASES[name][1], steps=4))


def train(name, steps, zero, tensor_size=1, folder=None):
    run = run_of(name)
    config = {"train_batch_size": 12, "gradient_clipping": 0.5, "optimizer": {"type": "Muon", "params": PARAMS}}
    config |= {"zero_optimization": zero, "tensor_parallel": {"autotp_size": tensor_size}}
    engine = sw.initialize(model=models.seeded(run.make_model), config=config)[0]
    if steps.start:
        engine.load_checkpoint(folder)
    for step in steps:
        run.step(engine, step)
    if folder and not steps.start:
        engine.save_checkpoint(folder)
    return describe_engine(engine)["weights"]


def assert_close(results, expected):
    for result in results:  # the steps multiply a small singular value's rounding by up to 3.4 ** 5
        torch.testing.assert_close(result, expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    ("name", "ranks", "tensor_size", "zero", "transport"),
    [
        ("llama", 1, 1, {"stage": 0}, "shm"),
        ("llama", 3, 3, {"stage": 1}, "gloo"),
        ("llama", 4, 2, {"stage": 3}, "deferred"),
        ("mixtral", 3, 1, {"stage": 3}, "packed"),
        ("resnet", 2, 1, {"stage": 0}, "shm"),
        extra("resnet", 4, 1, {"stage": 2, "mics_shard_size": 2}, "shm"),
    ],
)
def test_equals_the_reference(name, ranks, tensor_size, zero, transport):
    results = run_ranks(ranks, train, name, range(4), zero, tensor_size, transport=transport)
    assert_close(results, reference(name, ranks // tensor_size))


def test_resumes_on_another_mesh_and_with_offload(tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    run_ranks(
        3, train, "llama", range(2), {"stage": 3, "offload_optimizer": disk, "offload_param": disk}, 1, tmp_path / "run"
    )
    zero = {"stage": 2, "offload_optimizer": disk}
    assert_close(run_ranks(2, train, "llama", range(2, 4), zero, 2, tmp_path / "run"), reference("llama", 1))


def test_a_groups_own_settings_win():
    model = models.llama()
    first, rest = list(model.model.layers[0].parameters()), list(model.model.layers[1].parameters())
    config = {"train_batch_size": 1, "optimizer": {"type": "muon", "params": {"lr": 0.5, "adam_lr": 0.25}}}
    groups = [{"params": first, "lr": 0.125, "weight_decay": 0.5}, {"params": rest}]
    optimizer = sw.initialize(model=model, model_parameters=groups, config=config)[1]
    found = [(group["use_muon"], group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
    assert found == [(True, 0.125, 0.5), (False, 0.125, 0.5), (True, 0.5, 0), (False, 0.25, 0)]
