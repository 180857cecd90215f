"""What users' models bring along, and that they are left as they were."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils import checkpoint

import shardwise as sw
from tests.quant.curvature.support import POINTS, TOKENS, Chain, assert_matches, assert_same, on, spectrum
from tests.support import models
from tests.support.models import seeded
from tests.support.training import assert_identical

quick = partial(sw.curvature, max_iter=3)


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("make_model", [models.llama, models.gpt2])
def test_fused_attention_gives_what_eager_gives(make_model, attention):
    model = seeded(make_model)
    model.config._attn_implementation = "eager"
    expected = quick(model, on(TOKENS))
    model.config._attn_implementation = attention
    assert_same(quick(model, on(TOKENS)), expected)
    assert model.config._attn_implementation == attention
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    usual = checkpoint.CheckpointFunction, checkpoint._checkpoint_without_reentrant_generator
    model = seeded(Chain, call=partial(checkpoint.checkpoint, use_reentrant=reentrant))
    assert_same(quick(model, on(POINTS)), quick(seeded(Chain), on(POINTS)))
    model = seeded(models.llama)
    expected = quick(model, on(TOKENS))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(quick(model, on(TOKENS)), expected)
    assert model.is_gradient_checkpointing
    assert usual == (checkpoint.CheckpointFunction, checkpoint._checkpoint_without_reentrant_generator)


def test_compiled_blocks():
    model = seeded(Chain)
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    assert_same(quick(model, on(POINTS)), quick(seeded(Chain), on(POINTS)))


def test_experts():
    model = seeded(models.mixtral)
    name = "model.layers.0.post_attention_layernorm"
    result = sw.curvature(model, on(TOKENS), [name, "model.layers.1"], probes=8)[name]
    model.config._experts_implementation = "eager"
    assert_matches(result, spectrum(model, on(TOKENS), name), 1e-2)


def test_of_a_peft_model_the_adapters_are_measured():
    import peft

    settings = peft.LoraConfig(r=1, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(seeded(models.llama), settings)
    name, result = list(sw.curvature(model, on(TOKENS), probes=8).items())[-1]
    assert_matches(result, spectrum(model, on(TOKENS), name), 1e-2)


def test_dropout_batch_norm_gradients_and_random_state_are_left_as_they_were():
    model, batch = seeded(models.ResNet), seeded(models.image_batch, 3)
    model.stages[0].norm1 = nn.Sequential(model.stages[0].norm1, nn.Dropout(0.5))
    model(**batch).backward()
    calls = []
    model.stages[0].norm2.weight.register_hook(lambda grad: calls.append(grad) or grad * 2)

    def loss_fn(model):
        random.random(), np.random.rand()
        loss = model(**batch)
        model.eval()
        return loss

    def state():
        tensors = model.state_dict(), [param.grad for param in model.parameters()], torch.get_rng_state()
        others = random.getstate(), np.random.get_state()[1:3], [module.training for module in model.modules()]
        return copy.deepcopy(tensors), repr(others), [id(buffer) for buffer in model.buffers()]

    before = state()
    with torch.no_grad():
        result = sw.curvature(model, loss_fn, ["stages.0.norm2"], probes=8)["stages.0.norm2"]
    assert_identical(state()[0], before[0])
    assert state()[1:] == before[1:]
    assert not calls
    assert len(model.stages[0].norm2.weight._backward_hooks) == 1
    model.stages[0].norm2.weight._backward_hooks.clear()
    assert_matches(result, spectrum(model, on(batch), "stages.0.norm2"), 1e-2)  # with the same dropout mask


def test_a_block_s_product_stops_at_that_block():
    model, passes = seeded(Chain), []

    def watch(module, inputs, output):
        output.register_hook(passes.append)

    model.layers[0].register_forward_hook(watch)
    results = sw.curvature(model, on(POINTS), ["layers.1"], max_iter=5)
    assert results["layers.1"].products > 1
    assert not passes


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


class MarkedCube(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class KernelCube(Cube):
    backward = staticmethod(torch.no_grad()(Cube.backward))


def test_a_custom_function_needs_a_second_derivative():
    model = seeded(Chain)
    expected = quick(model, lambda model: model(**POINTS) ** 3)
    assert_same(quick(model, lambda model: Cube.apply(model(**POINTS))), expected)
    for function in (MarkedCube, KernelCube):
        with pytest.raises(sw.UsageError, match=f"{function.__name__} in this loss has no second derivative"):
            quick(model, lambda model, function=function: function.apply(model(**POINTS)))


def fused_attention(layer, x):
    heads = layer(x)[None, None]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads)[0][0, 0]


def test_a_fused_kernel_that_the_model_insists_on():
    with pytest.raises(sw.UsageError, match=r"flash_attention.*no second derivative"):
        quick(seeded(Chain, call=fused_attention), on(POINTS))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "torch.nn.Module"),
        ({"model": Chain().requires_grad_(False)}, "frozen"),
        ({"model": Chain().to("meta")}, "no values"),
        ({"loss_fn": torch.ones(())}, "Give a function"),
        ({"loss_fn": lambda model: model.layers[0](POINTS["x"])}, r"shape \(12, 3\)"),
        ({"loss_fn": lambda model: None}, "NoneType"),
        ({"loss_fn": lambda model: model(**POINTS).detach()}, "no graph"),
        ({"blocks": "layers.0"}, "list of module names"),
        ({"blocks": []}, "list of module names"),
        ({"blocks": ["layer.1"]}, "Did you mean 'layers.1'"),
        ({"tol": float("nan")}, "tol is nan"),
        ({"max_iter": 0}, "max_iter is 0"),
        ({"probes": 2.5}, "probes is 2.5"),
        ({"probes": 2, "mean": False}, "probes is for the mean"),
        ({"top": False, "mean": False}, "nothing to measure"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.curvature(**{"model": Chain(), "loss_fn": on(POINTS), **arguments})


@pytest.mark.gpu
def test_a_gpu_gives_what_the_cpu_gives():
    model, batch = seeded(models.llama), {key: value.cuda() for key, value in TOKENS.items()}
    expected = quick(model, on(TOKENS))
    state = torch.cuda.get_rng_state()
    assert_same(quick(model.cuda(), on(batch)), expected, rel=1e-3)
    assert torch.equal(torch.cuda.get_rng_state(), state)
