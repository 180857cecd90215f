"""DeepSpeed's interface."""

import pytest
import torch

import shardwise as sw
from tests.quant.curvature.support import POINTS, TOKENS, Chain, largest, on, spectrum
from tests.quant.curvature.test_models import MarkedCube
from tests.support import models
from tests.support.models import seeded
from tests.support.training import Run, assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:Using backward\\(\\) with create_graph")


def test_magnitudes_are_divided_by_the_largest_and_a_zero_becomes_one(capsys):
    model = seeded(Chain, depth=4)
    model.layers[1].requires_grad_(False)
    sizes = {index: abs(largest(spectrum(model, on(POINTS), f"layers.{index}"))) for index in (0, 2)}
    for half in POINTS["x"].chunk(2):
        (-512 * model(half)).backward(create_graph=True)
    grads, state = [param.grad.clone() for param in model.layers[0].parameters()], torch.get_rng_state()
    eigenvalue = sw.Eigenvalue(verbose=True, tol=1e-4, layer_name="layers", layer_num=3)
    assert eigenvalue.compute_eigenvalue(model, "cpu", scale=1024) == {
        id(param): (pytest.approx(sizes[index] / max(sizes.values()) if index in sizes else 1.0, rel=1e-4), index)
        for index in range(3)
        for param in model.layers[index].parameters()
    }
    assert float(capsys.readouterr().out.split()[3]) == pytest.approx(-sizes[0], rel=1e-4)
    assert_identical(([param.grad for param in model.layers[0].parameters()], torch.get_rng_state()), (grads, state))
    floored = sw.Eigenvalue(stability=sum(sizes.values()) / 2, layer_num=3).compute_eigenvalue(model, scale=1024)
    assert {value for value, _ in floored.values()} == {1.0}


def test_eager_attention_works_and_fused_points_to_curvature():
    model = seeded(models.llama)
    model(**TOKENS).loss.backward(create_graph=True)
    with pytest.raises(sw.UsageError, match=r"shardwise\.curvature"):
        sw.Eigenvalue().compute_eigenvalue(model)
    model.zero_grad()
    model.config._attn_implementation = "eager"
    model(**TOKENS).loss.backward(create_graph=True)
    tops = [abs(each.top_eigenvalue) for each in sw.curvature(model, on(TOKENS), mean=False).values()]
    by_block = {index: value for value, index in sw.Eigenvalue().compute_eigenvalue(model).values()}
    assert by_block == pytest.approx({index: top / max(tops) for index, top in enumerate(tops)}, rel=1e-4)


def test_a_function_that_is_differentiable_once_is_refused():
    model = seeded(Chain, call=lambda layer, x: MarkedCube.apply(layer(x)))
    model(**POINTS).backward(create_graph=True)
    with pytest.raises(sw.UsageError, match="once_differentiable"):
        sw.Eigenvalue().compute_eigenvalue(model)


def test_without_a_graph_it_warns():
    model = seeded(Chain)
    model(**POINTS).backward()
    with pytest.warns(UserWarning, match="create_graph=True"):
        assert sw.Eigenvalue().compute_eigenvalue(model) == {}


@pytest.mark.parametrize("stage", [0, 3])
def test_an_engine_s_model_is_refused(stage):
    engine = Run(Chain, [POINTS]).engine(stage)
    for model in (engine, engine.module):
        with pytest.raises(sw.UsageError, match=r"shardwise\.curvature"):
            sw.Eigenvalue().compute_eigenvalue(model)


@pytest.mark.parametrize(
    "settings", [{"layer_name": "blocks"}, {"layer_name": "layers.0.0"}, {"layer_num": 4}, {"max_iter": 0}, {"tol": -1}]
)
def test_bad_settings(settings):
    with pytest.raises(sw.ConfigError):
        sw.Eigenvalue(**settings).compute_eigenvalue(Chain())
