import itertools
import random

import pytest
import torch
from torch import nn

from shardwise.formats import Format, dequantize, quantize, unpack
from shardwise.policy import find_blocks
from shardwise.quant.calibrated.batches import read_batches
from shardwise.quant.calibrated.budget import allocate
from shardwise.quant.calibrated.damage.hessians import Moments, band_moments, couple
from shardwise.quant.calibrated.damage.measuring import measure
from shardwise.quant.calibrated.fitting import round_blocks
from shardwise.quant.calibrated.plan import BlockOrder
from shardwise.quant.calibrated.rounding import round_matrix
from shardwise.quant.calibrated.streaming import RoundedMatrices
from shardwise.quant.contents import in_blocks
from shardwise.quant.targets import find_targets
from tests.quant.calibrated.support import Chain, SideChannel, Skips, correlated, tokens
from tests.quant.support import wide
from tests.support.models import seeded

CPU = torch.device("cpu")


def factor_of(inputs):
    moments = Moments("matrix", inputs.shape[1], CPU)
    for part in inputs.chunk(3):
        moments.add(part)
    return moments.factor()


def no_steps(*_):
    return lambda: None


def prepared(model, data, targets=()):
    batches = read_batches(model, data, "calibration", CPU)
    return BlockOrder(model, find_blocks(model) or {"": model}, targets, batches), batches


def test_the_allocation_is_the_best_of_all_that_fit():
    draw = random.Random(0)
    for _ in range(60):
        items = [[(draw.randint(1, 40), draw.random()) for _ in range(draw.randint(1, 4))] for _ in range(5)]
        budget = sum(min(options)[0] for options in items) + draw.randint(0, 70)
        chosen = [options[index] for options, index in zip(items, allocate(items, budget), strict=True)]
        fitting = (each for each in itertools.product(*items) if sum(cost for cost, _ in each) <= budget)
        assert sum(cost for cost, _ in chosen) <= budget
        assert sum(damage for _, damage in chosen) == pytest.approx(min(sum(d for _, d in each) for each in fitting))


@pytest.mark.parametrize("format", [Format(2, 64), Format(3, 96, False), Format(8)], ids=str)
def test_rounding_is_gptq_as_published(format):
    weight, factor = seeded(torch.randn, 9, 210), factor_of(correlated(600, 210))
    packed = round_matrix(weight, format, factor)
    order = factor.order.flip(0)
    upper = torch.linalg.cholesky(torch.cholesky_inverse(factor.lower.double()).flip(0, 1), upper=True)
    rest, codes = weight[:, order].double(), unpack(packed.codes, format.bits, 210)
    for step, column in enumerate(order):
        scale = packed.scales[:, column // format.group_size].double()
        zero = format.middle if format.symmetric else packed.zeros[:, column // format.group_size].double()
        wanted = (rest[:, step] / scale + zero).clamp(int(format.bits == 8), 2**format.bits - 1)
        assert (wanted - codes[:, column]).abs().max() < 0.501
        rest -= ((rest[:, step] - scale * (codes[:, column].double() - zero)) / upper[step, step])[:, None] * upper[
            step
        ]


@pytest.mark.parametrize(("count", "share"), [(1000, 0.15), (40, 0.5), (4, 1)])
def test_compensation_holds_on_new_inputs_even_with_dead_and_repeated_ones(count, share):
    weight, (inputs, new) = seeded(torch.randn, 48, 64), (correlated(n, seed=n) for n in (count, 500))
    weight[5] = 0
    for each in (inputs, new):
        each[:, 3], each[:, 9] = 0, each[:, 8]
    ours, plain = (
        dequantize(each) for each in (round_matrix(weight, Format(4), factor_of(inputs)), quantize(weight, Format(4)))
    )
    assert ((ours - weight) @ new.T).square().sum() < share * ((plain - weight) @ new.T).square().sum()
    assert not ours[5].any()
    assert (ours - weight)[:, 3].square().mean() < 0.1, "an input that is dead here may be live elsewhere"


def test_three_tokens_are_too_few_to_compensate_by():
    assert factor_of(correlated(3)) is None


def test_rows_make_up_for_each_other_only_where_the_loss_feels_them_together():
    weight, factor, gradients = (
        seeded(torch.randn, 100, 64),
        factor_of(seeded(torch.randn, 500, 64)),
        correlated(500, 100),
    )
    coupling = couple(band_moments(gradients), weight)
    errors = (dequantize(round_matrix(weight, Format(4), factor, each)) - weight for each in (coupling, None))
    together, alone = ((correlated(500, 100, seed=1) @ error).square().sum() for error in errors)
    assert together < 0.5 * alone
    assert couple(band_moments(torch.randn(500, 100)), weight) is None


@torch.no_grad()
def test_a_blocks_stages_follow_its_dataflow():
    def stages(name):
        plan, _ = prepared(model := wide(name), tokens(2), in_blocks(model, find_targets(model)))
        found = plan.stages[plan.blocks[0]]
        return [["+".join(t.name.split(".")[-2] for t in r.targets) + "!" * r.is_added for r in each] for each in found]

    assert stages("llama") == [["q_proj+k_proj+v_proj"], ["o_proj!"], ["gate_proj+up_proj"], ["down_proj!"]]
    assert stages("gpt_neox") == [["query_key_value", "dense_h_to_4h"], ["dense!", "dense_4h_to_h!"]]


@pytest.mark.parametrize(("make", "remembers"), [(Chain, True), (Skips, False), (SideChannel, False)])
@torch.no_grad()
def test_replayed_blocks_give_the_models_output_and_run_once_where_they_can(make, remembers):
    model, data = seeded(make), correlated(20).chunk(2)
    plan, batches = prepared(model, data)
    for block in plan.walk(stream := plan.stream(batches)):
        stream.pass_through(block)
    calls = []
    model.blocks[0].up.register_forward_hook(lambda *_: calls.append(1))
    output = stream.play(1, model.blocks[2])
    assert bool(calls) != remembers
    assert torch.equal(output["hidden"] if make is SideChannel else output, model(data[1].clone()))


def test_curvature_is_the_mean_eigenvalue_of_the_hessian_of_half_the_squared_error():
    model, inputs = seeded(lambda: nn.Sequential(nn.Linear(32, 4), nn.Tanh(), nn.Linear(4, 3))), correlated(4000, 32)
    (target,), exact = find_targets(model), model(inputs).detach()

    def loss(weight):
        return (torch.func.functional_call(model, {"0.weight": weight}, inputs) - exact).square().sum(1).mean() / 2

    hessian = torch.autograd.functional.hessian(loss, target.param.detach()).reshape(128, 128)
    with torch.no_grad():
        found = measure(*prepared(model, inputs, [target]), {target: [Format(4)]}, {}, no_steps)
    assert float(found[target]["curvature"]) == pytest.approx(float(hessian.trace()) / 128, rel=0.1)


@torch.no_grad()
def test_later_matrices_undo_the_error_of_an_earlier_one():
    model, new = seeded(Chain), correlated(300, seed=1)
    first, *others = find_targets(model)
    weights = RoundedMatrices({first: Format(2)} | dict.fromkeys(others, Format(8)))
    weights.add({first: quantize(first.param, Format(2))})

    def error():
        rounded = {target.name: dequantize(packed) for target, packed in weights.items()}
        return (torch.func.functional_call(model, rounded, new) - model(new)).square().sum()

    before = error()
    round_blocks(*prepared(model, correlated(1200).chunk(2), others), weights, {}, no_steps)
    assert error() < 0.4 * before
