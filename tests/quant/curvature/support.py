"""The explicit Hessian, which is the oracle, and models whose spectrum is chosen."""

import pytest
import torch
from torch import nn

from tests.support import models
from tests.support.models import loss_of, seeded

TOKENS = seeded(models.token_batch, 12, 4, seed=1)


def on(batch):
    return lambda model: loss_of(model(**batch))


def spectrum(model, loss_fn, name):
    """The eigenvalues of a block's explicit Hessian, over its trainable weights."""
    params = [param for param in model.get_submodule(name).parameters() if param.requires_grad]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        gradient = torch.cat([g.reshape(-1) for g in torch.autograd.grad(loss_fn(model), params, create_graph=True)])
    rows = [torch.autograd.grad(each, params, retain_graph=True, materialize_grads=True) for each in gradient]
    return torch.linalg.eigvalsh(torch.stack([torch.cat([part.reshape(-1) for part in row]) for row in rows]).double())


def largest(eigenvalues):
    return float(eigenvalues[eigenvalues.abs().argmax()])


def assert_matches(result, eigenvalues, tol):
    assert result.converged
    assert result.size == len(eigenvalues)
    assert result.top_eigenvalue == pytest.approx(largest(eigenvalues), rel=tol)
    assert result.mean_eigenvalue == pytest.approx(float(eigenvalues.mean()), abs=4 * result.standard_error, rel=1e-6)


def assert_same(actual, expected, rel=1e-4):
    assert list(actual) == list(expected)
    for name, right in expected.items():
        assert vars(actual[name]) == pytest.approx(vars(right), rel=rel, abs=0), name


class Bowl(nn.Module):
    """A quadratic with these eigenvalues, in a random basis."""

    def __init__(self, eigenvalues):
        super().__init__()
        eigenvalues = torch.as_tensor(eigenvalues, dtype=torch.float64)
        basis = torch.linalg.qr(torch.randn(len(eigenvalues), len(eigenvalues), dtype=torch.float64)).Q
        self.register_buffer("matrix", basis * eigenvalues @ basis.T)
        self.point = nn.Parameter(torch.randn(len(eigenvalues), dtype=torch.float64))

    def forward(self):
        return self.point @ self.matrix @ self.point / 2


class Chain(nn.Module):
    def __init__(self, width=3, depth=3, call=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        self.call = call or (lambda layer, x: layer(x))

    def forward(self, x):
        for layer in self.layers:
            x = x + self.call(layer, x)
        return x.float().square().mean() if x.dtype.itemsize == 2 else x.square().mean()


POINTS = {"x": seeded(torch.randn, 12, 3, seed=1)}
