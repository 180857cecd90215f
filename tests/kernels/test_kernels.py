"""Each native kernel against plain PyTorch, with every instruction set that this processor has, and the twins too."""

import pytest
import torch

from shardwise import ConfigError
from shardwise.kernels import AdamRule, AdamShard, adam_step, adopt_edits, native, sum_into, sum_squares, wide_dtype

SIZES = [0, 1, 17, 1025, 200_003]
HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("decoupled", [True, False])
def test_adam_equals_torch(size, decoupled):
    reference = torch.nn.Parameter(torch.randn(size))
    kind = torch.optim.AdamW if decoupled else torch.optim.Adam
    optimizer = kind([reference], lr=0.01, betas=(0.8, 0.99), eps=1e-6, weight_decay=0.1)
    weight, mean, variance = reference.detach().clone(), torch.zeros(size), torch.zeros(size)
    for step in (1, 2, 3):
        reference.grad = torch.randn(size)
        rule = AdamRule(0.01, 0.8, 0.99, 1e-6, 0.1, decoupled, step)
        adam_step([AdamShard(weight, reference.grad * 4, mean, variance)], rule, grad_scale=0.25)
        optimizer.step()
    state = optimizer.state[reference]
    torch.testing.assert_close([weight, mean, variance], [reference.data, state["exp_avg"], state["exp_avg_sq"]])


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", HALVES)
def test_the_16_bit_copy_rounds_as_torch_does(dtype):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    finite = every_half[every_half.isfinite()].sort().values
    ties = finite[:-1] / 2 + finite[1:] / 2
    weight = torch.cat([finite, ties, ties.nextafter(finite[1:]), torch.tensor([65519.9, 65520, 1e9, -3.4e38, 1e-42])])
    zeros, working = [torch.zeros_like(weight) for _ in range(3)], torch.empty_like(weight, dtype=dtype)
    adam_step([AdamShard(weight, *zeros, working)], AdamRule(0.0, 0.9, 0.999, 1e-8, 0.0, True, 1), 1.0)
    assert torch.equal(working, weight.to(dtype))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_value_widens_exactly(dtype):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    out = torch.empty(len(every_half))
    sum_into(out, [every_half], 1.0, accumulate=False)
    torch.testing.assert_close(out, every_half.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES])
@pytest.mark.parametrize("accumulate", [False, True])
def test_sum_into(dtype, accumulate):
    for size in SIZES:
        terms = [torch.randn(size).to(dtype) for _ in range(3)]
        out = torch.full((size,), 2.0 if accumulate else torch.nan, dtype=wide_dtype(dtype))
        sum_into(out, terms, 1 / 3, accumulate)
        torch.testing.assert_close(out, (sum(term.double() for term in terms) / 3 + 2 * accumulate).to(out))


@pytest.mark.usefixtures("kernels")
def test_sum_squares_is_accurate_over_long_tensors_and_sees_non_finite_values():
    tensors, cpu = [torch.rand(size) for size in [*SIZES, 20_000_000]], torch.device("cpu")
    expected = sum(tensor.double().square().sum() for tensor in tensors)
    torch.testing.assert_close(sum_squares(tensors, cpu), expected, rtol=1e-5, atol=0)
    for bad in (torch.inf, torch.nan):
        tensors[3][-1] = bad
        assert not sum_squares(tensors, cpu).isfinite()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", HALVES)
def test_only_edited_weights_lose_their_precision(dtype):
    master = torch.randn(1027)
    edited, expected = master.to(dtype), master.clone()
    edited[::3] = expected[::3] = 17
    adopt_edits(master, edited)
    assert torch.equal(master, expected)


@pytest.mark.usefixtures("kernels")
def test_state_of_another_shape_is_refused():
    shard = AdamShard(torch.ones(9), torch.ones(9), torch.zeros(3), torch.zeros(3))
    with pytest.raises(ValueError, match="shape"):
        adam_step([shard], AdamRule(0.1, 0.9, 0.999, 1e-8, 0.0, True, 1), 1.0)


def test_results_do_not_depend_on_the_thread_count():
    threads, values, results = torch.get_num_threads(), torch.randn(1_000_003), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            weight = values.clone()
            shard = AdamShard(weight, values.flip(0), torch.zeros_like(values), torch.zeros_like(values))
            adam_step([shard], AdamRule(0.1, 0.9, 0.999, 1e-8, 0.1, True, 1), 1.0)
            results.append((weight, sum_squares([weight], weight.device)))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("SHARDWISE_KERNELS", "avx3")
    native.library.cache_clear()
    with pytest.raises(ConfigError, match=r"avx3.*avx2"):
        native.library()
