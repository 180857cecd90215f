"""The native quantizer writes the bytes that plain PyTorch does."""

import itertools

import pytest
import torch

from shardwise import ModelError, formats
from shardwise.formats import Format, Packed
from shardwise.kernels import dequantize, quantize, rounding

pytestmark = pytest.mark.usefixtures("kernels", "threads")


def assert_same_bytes(first, second):
    for mine, theirs in zip(first.tensors().values(), second.tensors().values(), strict=True):
        assert torch.equal(mine.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))


@pytest.mark.parametrize("bits", range(2, 9))
def test_the_bytes_are_the_twins(bits):
    weight = torch.randn(21, 205) * torch.logspace(-12, 4, 21)[:, None]
    weight[3], weight[4], weight[5] = 0, -0.0, 1e-44
    weight[12], weight[13], weight[14] = weight[12].abs(), -weight[13].abs(), weight[14].sign()
    for size, symmetric, dtype in itertools.product(
        (32, 96), (True, False), (torch.float32, torch.bfloat16, torch.half)
    ):
        format = Format(bits, size, symmetric)
        assert_same_bytes(quantize(weight.to(dtype), format), formats.quantize(weight.to(dtype), format))


@pytest.mark.parametrize("bits", range(2, 9))
def test_the_floats_are_the_twins(bits, threads):
    weight = torch.randn(37, 205) * torch.logspace(-12, 4, 37)[:, None]
    for size, symmetric, count in itertools.product((32, 96, 256), (True, False), (1, 3)):
        threads(count)
        whole = quantize(weight, Format(bits, size, symmetric))
        for packed in whole, whole.rows(3, 3), whole.rows(2, 35).columns(0, min(size, 205)):
            for dtype in torch.float32, torch.bfloat16:
                assert torch.equal(dequantize(packed, dtype), formats.dequantize(packed, dtype))


def test_threads_do_not_change_the_bytes(threads):
    weight = torch.randn(100, 70)
    alone = quantize(weight, Format(4))
    threads(3)
    assert_same_bytes(quantize(weight, Format(4)), alone)


def test_a_transposed_weight_goes_into_part_of_a_matrix(monkeypatch):
    monkeypatch.setattr(rounding, "COPIED_AT_ONCE", 200)
    format, weight = Format(5, symmetric=False), torch.randn(64, 11, requires_grad=True).T
    whole = Packed.empty(format, 20, 128).map(torch.zeros_like)
    part = whole.rows(2, 13).columns(32, 96)
    assert quantize(weight, format, part) is part
    assert_same_bytes(part, formats.quantize(weight, format))
    part.map(torch.Tensor.zero_)
    assert not any(tensor.any() for tensor in whole.tensors().values())


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("value", "reason"), [(torch.nan, "NaN"), (torch.inf, "infinity"), (3e6, "range"), (3e38, "range")]
)
def test_weights_that_no_scale_can_hold_are_refused(value, reason, symmetric):
    for sign in (1, -1):
        weight = torch.randn(20, 70)
        weight[17, 69] = torch.tensor(value).copysign(torch.tensor(sign))
        with pytest.raises(ModelError, match=reason):
            quantize(weight, Format(4, symmetric=symmetric))
