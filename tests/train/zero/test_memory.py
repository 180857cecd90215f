"""What is alive when, measured from the allocator's own events."""

import itertools

import pytest
import torch
from torch import nn
from torch.profiler import profile

import shardwise as sw
from shardwise.quant.curvature.hessian import Hessian
from shardwise.quant.curvature.modes import twice_differentiable
from tests.support import models
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, describe_engine, rows_of
from tests.support.turns import extra, in_turns

WIDTH, DEPTH = 256, 24
LAYER_BYTES = 4 * WIDTH * WIDTH


def allocations(action):
    """The result of `action`, and the sizes that it allocated (positive) and freed (negative), in order."""
    with profile(profile_memory=True) as profiler:
        result = action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return result, [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def peak(sizes):
    return max(itertools.accumulate(sizes))


def deep(layer=nn.Linear):
    return nn.Sequential(*(nn.Sequential(layer(WIDTH, WIDTH), nn.Tanh()) for _ in range(DEPTH)))


def deep_engine(stage, model, **options):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    return sw.initialize(model=model, config=config | {"optimizer": {"type": "AdamW"}}, **options)[0]


def bytes_between_the_passes(stage, layer, autocast, frozen):
    model, x = seeded(deep, layer).requires_grad_(not frozen), torch.randn(1, WIDTH, requires_grad=True)
    engine = deep_engine(stage, model)

    def forward():
        with torch.autocast("cpu", enabled=autocast):
            return engine(x).float().square().sum()

    loss, sizes = allocations(forward)
    if stage == 3:  # whatever the reusable buffers still hold, the backward pass must not depend on it
        engine.zero.stage3.cache.expire()
        for buffer in engine.zero.stage3.cache:
            assert not buffer.is_held
            buffer.memory.fill_(255)
    engine.backward(loss)
    return sum(sizes), x.grad


@pytest.mark.parametrize(("frozen", "layer"), list(in_turns([False, True], [nn.Linear, sw.nn.Linear])))
@pytest.mark.parametrize("autocast", [False, True])
def test_stage_3_keeps_no_weight_or_cast_between_forward_and_backward(layer, autocast, frozen):
    kept, grad = run_ranks(2, bytes_between_the_passes, 3, layer, autocast, frozen)[0]
    whole_kept, expected = run_ranks(2, bytes_between_the_passes, 0, nn.Linear, autocast, frozen)[0]
    assert kept < 1.5 * LAYER_BYTES  # the one buffer that every layer is gathered into, and the activations
    assert not autocast or whole_kept > DEPTH * LAYER_BYTES / 2  # the measure does see casts that are kept
    torch.testing.assert_close(grad, expected, rtol=1e-5, atol=0)


def large_allocations_in_a_step(stage):
    engine = deep_engine(stage, deep())

    def step():
        engine.backward(engine(torch.ones(1, WIDTH)).sum())
        engine.step()

    for _ in range(3):
        step()
    sizes = allocations(step)[1]
    return [size for size in sizes if size >= LAYER_BYTES // 4], peak(sizes)


@pytest.mark.parametrize(("stage", "transport"), list(in_turns(range(4), ["gloo", "shm"])))
def test_a_step_allocates_only_autograds_gradients_and_frees_them_as_it_goes(stage, transport):
    for sizes, most in run_ranks(2, large_allocations_in_a_step, stage, transport=transport):
        assert sizes == [LAYER_BYTES] * DEPTH
        assert most < 4 * LAYER_BYTES


def table_sized_allocations(stage, tied):
    tokens = models.batches(models.token_batch, rows=4)
    padding = tokens[0]["labels"][0, 0].item()
    run = Run(lambda: models.large_vocabulary(tied, pad_token_id=padding), tokens, accumulation=2)
    engine = run.engine(stage)
    norms = [run.step(engine, step) for step in range(2)]
    norm, sizes = allocations(lambda: run.step(engine, 2))
    assert_equal(describe_engine(engine, [*norms, norm]), run.reference())
    return [size for size in sizes if size >= engine.module.lm_head.weight.numel() * 4]


@pytest.mark.parametrize(("stage", "tied"), list(in_turns([1, 2, 3], [True, False])))
def test_the_gradients_of_a_large_vocabulary_are_not_allocated_anew(stage, tied):
    assert run_ranks(2, table_sized_allocations, stage, tied) == [[], []]


STAGE_3 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def peaks_of_loading_and_export(weights, folder):
    with sw.OnDevice(torch.float32):
        model = deep()
    engine, loading = allocations(lambda: sw.initialize(model=model, config=STAGE_3, weights=weights)[0])
    return peak(loading), peak(allocations(lambda: engine.export(folder))[1])


def test_no_rank_ever_holds_the_whole_model(tmp_path):
    for weights, folder in [(None, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")]:
        for loading, export in run_ranks(3, peaks_of_loading_and_export, weights, folder):
            assert loading < (DEPTH / 3 + 3) * LAYER_BYTES
            assert export < 3 * LAYER_BYTES


def collectives_in_flight():
    """For each layer of a step: whether a gather is under way as it runs forward, and a reduction as it runs back."""
    engine, gathering, reducing = deep_engine(3, deep()), [], []
    cache, gradients = engine.zero.stage3.cache, engine.zero.gradients
    for block in engine.module:
        block[0].register_forward_hook(lambda *_: gathering.append(any(buffer._work for buffer in cache)))
        block[1].register_full_backward_hook(lambda *_: reducing.append(gradients._in_flight._finish is not None))
    for _ in range(2):
        engine.backward(engine(torch.ones(1, WIDTH)).sum())
        engine.step()
    return gathering[DEPTH:], reducing[DEPTH:]


def test_gathers_and_reductions_overlap_with_compute():
    for gathering, reducing in run_ranks(2, collectives_in_flight, transport="gloo"):
        assert gathering == [True] * (DEPTH - 1) + [False]
        assert reducing == [False] + [True] * (DEPTH - 1)


def square_loss(model, batch):
    return model(batch["x"]).square().mean()


def language_loss(model, batch):
    return model(**batch).loss


def directions(shapes):
    torch.manual_seed(2)
    return [torch.randn(shape) for shape in shapes]


def sharded_product(make_model, compute_loss, batch, tensor_size=1):
    engine = Run(make_model, [batch], tensor_size=tensor_size).engine(3)
    holder, rows = engine._weight_holder(), rows_of(batch, engine.data_rank, engine.data_size)
    weights = holder.weights_of(engine.module)
    wholes = zip(weights, directions(weight.logical_shape for weight in weights), strict=True)
    vector = torch.cat([weight.local_of(whole).reshape(-1) for weight, whole in wholes])
    with twice_differentiable(engine.module):
        loss = compute_loss(engine, rows)
    with Hessian(holder, [(loss, 1.0)], [weights]) as hessian:
        operator = hessian.block(weights)
        product = operator.parts(operator(vector))
    assert all(param.grad is None for param in engine.parameters())
    params = {sharded.name: sharded for sharded in engine.zero.params.values()}
    return [params[weight.name].logical_of(part) for weight, part in product.items()]


def plain_product(make_model, compute_loss, batch):
    model = seeded(make_model)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        grads = torch.autograd.grad(compute_loss(model, batch), model.parameters(), create_graph=True)
    return list(torch.autograd.grad(grads, model.parameters(), directions(grad.shape for grad in grads)))


@pytest.mark.parametrize("make_model", [extra(models.llama), models.gpt2, models.large_vocabulary])
def test_a_hessian_vector_product_at_stage_3(make_model):
    case = make_model, language_loss, models.batches(models.token_batch)[0]
    expected = plain_product(*case)
    for product in run_ranks(3, sharded_product, *case, transport="deferred"):
        for actual, right in zip(product, expected, strict=True):
            scale = right.abs().max().clamp(min=1)
            assert_equal(actual / scale, right / scale)


def peak_of_curvature():
    engine, batch = deep_engine(3, seeded(deep)), {"x": seeded(torch.randn, 1, WIDTH)}
    _, sizes = allocations(lambda: sw.curvature(engine, lambda model: square_loss(model, batch), max_iter=1))
    _, more = allocations(lambda: sw.curvature(engine, lambda model: square_loss(model, batch), ["3"], max_iter=9))
    return max(peak(sizes), peak(more))


def test_curvature_keeps_few_layers_whole():
    for most in run_ranks(2, peak_of_curvature):
        assert most < 8 * LAYER_BYTES
