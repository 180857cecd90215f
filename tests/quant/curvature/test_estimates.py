"""Both figures against the explicit Hessian."""

import math
import statistics

import pytest
import torch
from torch import nn

import shardwise as sw
from tests.quant.curvature.support import POINTS, TOKENS, Bowl, Chain, assert_matches, largest, on, spectrum
from tests.support import models
from tests.support.models import seeded

BULK = torch.linspace(-0.5, 0.5, 60).tolist()
SPECTRA = {
    "dominant negative": [-3.0, 2.0, *BULK],
    "two close on top": [1.0, 0.99, *BULK],
    "a close rival of the other sign": [-1.0, 0.99, *BULK],
    "a spike on a plateau": [1.1, *[1.0] * 99],
    "all negative": [-value for value in range(1, 20)],
    "rank one": [5.0, *[0.0] * 30],
    "a multiple of the identity": [2.0] * 9,
    "one weight": [-4.0],
    "tiny": [value * 1e-30 for value in (1.0, *BULK)],
}


@pytest.mark.parametrize("name", SPECTRA)
def test_chosen_spectra(name):
    eigenvalues = torch.tensor(SPECTRA[name], dtype=torch.float64)
    for seed in range(3):
        (result,) = sw.curvature(seeded(Bowl, eigenvalues), on({}), tol=1e-3, probes=20, seed=seed).values()
        assert_matches(result, eigenvalues, 1e-3)


def test_the_default_tolerance_is_rarely_fooled_by_a_close_pair():
    model = seeded(Bowl, [1.0, 0.97, *BULK])
    tops = [sw.curvature(model, on({}), mean=False, seed=seed)[""].top_eigenvalue for seed in range(40)]
    assert sum(top < 0.99 for top in tops) <= 4
    assert all(0.96 < top <= 1 + 1e-12 for top in tops)


def test_ends_of_one_magnitude_give_the_positive_one():
    assert sw.curvature(seeded(Bowl, [-1.0, 1.0, 0.3]), on({}), mean=False)[""].top_eigenvalue == pytest.approx(1)


def test_running_on_after_convergence_keeps_the_answer():
    model = seeded(Bowl, [9.0, *BULK]).float()
    result = sw.curvature(model, on({}), tol=0, max_iter=90, mean=False)[""]
    assert result.top_eigenvalue == pytest.approx(9, rel=1e-5)


def test_too_few_products_are_reported():
    result = sw.curvature(seeded(Bowl, BULK), on({}), max_iter=3)[""]
    assert (result.converged, result.products, result.probes) == (False, 3, 3)


def test_a_network_with_nested_and_tied_blocks():
    model = seeded(Chain).double()
    model.layers[2][0].weight = model.layers[0][0].weight
    loss_fn, names = on({"x": POINTS["x"].double()}), ["layers.0", "layers.1", "layers.2", "layers.1.0", ""]
    for name, result in sw.curvature(model, loss_fn, names, tol=1e-6, probes=200).items():
        eigenvalues = spectrum(model, loss_fn, name)
        assert_matches(result, eigenvalues, 1e-6)
        assert result.standard_error < 0.2 * float(eigenvalues.mean())


def test_the_smallest_modules_of_a_transformer():
    model = seeded(models.llama, initializer_range=0.3)
    names = ["model.layers.0.input_layernorm", "model.layers.1.post_attention_layernorm"]
    for name, result in sw.curvature(model, on(TOKENS), names, tol=1e-3, probes=16).items():
        assert_matches(result, spectrum(model, on(TOKENS), name), 1e-3)


def test_the_standard_error_is_the_spread_over_seeds():
    model = seeded(Bowl, [3.0, 2.0, *BULK])
    results = [sw.curvature(model, on({}), top=False, probes=10, seed=seed)[""] for seed in range(40)]
    stated = math.sqrt(statistics.fmean(result.standard_error**2 for result in results))
    assert statistics.stdev(result.mean_eigenvalue for result in results) == pytest.approx(stated, rel=0.3)
    assert (results[0].top_eigenvalue, results[0].converged, results[0].products) == (None, None, 0)


def test_probing_stops_at_the_tolerance():
    result = sw.curvature(seeded(Bowl, [1 + value for value in BULK]), on({}), top=False, max_iter=999)[""]
    assert result.probes < 100
    assert result.standard_error <= 0.01 * result.mean_eigenvalue


def test_frozen_unused_flat_and_non_finite_blocks_leave_the_others_alone():
    model = seeded(nn.ModuleDict, {name: Bowl([3.0, 1.0]) for name in ("good", "frozen", "unused", "flat", "cusp")})
    model["frozen"].requires_grad_(False)

    def loss_fn(model):
        cusp = model["cusp"].point
        gap = (cusp - cusp.detach()).abs().sqrt().sum()
        return (model["good"]() + gap) * (1 + gap) + model["frozen"]() + model["flat"].point.sum()

    model["good"].point.data.zero_()
    results = sw.curvature(model, loss_fn)
    assert_matches(results["good"], torch.tensor([1.0, 3.0]), 1e-6)
    for name in ("frozen", "unused", "flat"):
        assert (results[name].top_eigenvalue, results[name].mean_eigenvalue, results[name].converged) == (0, 0, True)
    assert (results["frozen"].size, results["unused"].size) == (0, 2)
    assert math.isnan(results["cusp"].top_eigenvalue)
    assert math.isnan(results["cusp"].mean_eigenvalue)
    assert not results["cusp"].converged


def test_a_partly_frozen_block():
    model = seeded(Chain)
    model.layers[1][0].weight.requires_grad_(False)
    assert_matches(sw.curvature(model, on(POINTS))["layers.1"], spectrum(model, on(POINTS), "layers.1"), 1e-2)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.bfloat16, 1.0), (torch.float16, 1.0), (torch.float16, 1e-6), (torch.float16, 1e3)]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_neither_underflows_nor_overflows(dtype, factor, autocast):
    exact = seeded(Chain).to(dtype).float()
    model, x = (exact, POINTS["x"]) if autocast else (seeded(Chain).to(dtype), POINTS["x"].to(dtype))

    def loss_fn(model):
        with torch.autocast("cpu", dtype, enabled=autocast):
            return model(x) * factor

    expected = sw.curvature(exact, on(POINTS), top=False, probes=4)
    for name, result in sw.curvature(model, loss_fn, probes=4).items():
        assert result.top_eigenvalue / factor == pytest.approx(largest(spectrum(exact, on(POINTS), name)), rel=0.02)
        assert result.mean_eigenvalue / factor == pytest.approx(expected[name].mean_eigenvalue, rel=0.03)
