"""The packed layout against its specification, and the properties of quantizing."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwise import ConfigError, ModelError, formats
from shardwise.formats import Format, Packed, dequantize, lookup, pack, quantize, unpack
from tests.support.operators import Counting

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
any_format = st.builds(Format, st.integers(2, 8), st.sampled_from([32, 64, 96]), st.booleans())


@st.composite
def weights(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    values = torch.randn(draw(st.integers(1, 9)), draw(st.integers(1, 200)), generator=generator)
    return (values + draw(st.sampled_from([0, 0, 4, -4]))) * 10.0 ** draw(st.integers(-9, 3))


def random_weight(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def code_by_the_manual(row: bytes, bits: int, column: int) -> int:
    unit, place = divmod(column, 32)
    code = low = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            field, byte = divmod(place, 4 * width)
            code |= (row[4 * (unit * bits + low) + byte] >> field * width) % 2**width << low
            low += width
    return code


@seeded
@given(weights(), any_format)
def test_a_reader_written_from_the_manual_gets_the_same_values(weight, format):
    packed, (rows, columns) = quantize(weight, format), weight.shape
    codes = torch.tensor(
        [[code_by_the_manual(row, format.bits, i) for i in range(columns)] for row in packed.codes.tolist()]
    )
    groups = torch.arange(columns) // format.group_size
    zeros = 2 ** (format.bits - 1) if format.symmetric else packed.zeros[:, groups]
    assert torch.equal(dequantize(packed).double(), (codes - zeros) * packed.scales[:, groups].double())
    assert packed.codes.shape == (rows, (columns + 31) // 32 * 4 * format.bits)


def test_the_bytes_never_change():
    codes = (torch.arange(32) ** 2 // 3 + torch.arange(32)) % 256
    assert [bytes(pack(codes % 2**bits, bits).tolist()).hex() for bits in (3, 4)] == [
        "1451efbe5145befb1c8e38e3",
        "5011e3b6998d72778d94bbe31c55affa",
    ]


@pytest.mark.parametrize("bits", range(2, 9))
def test_unpack_undoes_pack(bits):
    for shape in [(1,), (3, 32), (2, 3, 77), (0, 5), (4, 0)]:
        codes = torch.randint(2**bits, shape, generator=torch.Generator().manual_seed(0))
        assert torch.equal(unpack(pack(codes, bits), bits, shape[-1]), codes.to(torch.uint8))


@seeded
@given(weights(), any_format)
def test_values_stay_within_a_step_and_zero_stays_zero(weight, format):
    weight[:, ::7] = 0
    packed = quantize(weight, format)
    restored, groups = dequantize(packed), formats.in_groups(weight, format.group_size)
    steps = packed.scales.float().abs()
    assert (formats.in_groups(restored - weight, format.group_size).abs().amax(2) <= 1.76 * steps).all()
    assert (steps <= 1.06 * groups.abs().amax(2) / (format.middle - 1) + 2**-24).all()
    assert not restored[:, ::7].any()
    assert format.symmetric or int(packed.zeros.max()) < 2**format.bits


@pytest.mark.parametrize(("bits", "ratio"), [(4, 0.95), (5, 0.92), (8, 0.9)])
def test_the_error_is_below_that_of_ggufs_rounding(bits, ratio):
    groups = random_weight(2000, 32) * 0.05
    extremes, half = groups.gather(1, groups.abs().argmax(1, keepdim=True)), 2 ** (bits - 1)
    scales = extremes.abs() / 127 if bits == 8 else extremes / -half
    theirs = (groups / scales).round().clamp(-half, half - 1) * scales.half()
    ours = quantize(groups, Format(bits))
    assert (dequantize(ours) - groups).square().sum() < ratio * (theirs - groups).square().sum()
    assert bits != 8 or ours.codes.min() > 0  # Q8_0 has no -128


def test_subnormal_scales_do_not_clip():
    weight = random_weight(500, 32) * torch.logspace(-8, -3, 500)[:, None]
    packed = quantize(weight, Format(8))
    assert ((dequantize(packed) - weight).abs() <= 0.501 * packed.scales.float().abs()).all()


def test_the_largest_scale_is_usable():
    weight = torch.tensor([[8 * 65504.0, -65504.0]])
    assert torch.equal(dequantize(quantize(weight, Format(4))), weight)


@pytest.mark.parametrize("format", [Format(4), Format(7, 64, symmetric=False)], ids=str)
def test_neither_blocks_nor_cuts_change_the_result(format, monkeypatch):
    weight = random_weight(11, 300)
    whole = quantize(weight, format)
    monkeypatch.setattr(formats, "BLOCK", 700)
    pieces = Packed.empty(format, 11, 300)
    for (top, bottom), (left, right) in itertools.product([(0, 4), (4, 4), (4, 11)], [(0, 128), (128, 300)]):
        view = pieces.rows(top, bottom).columns(left, right)
        quantize(weight[top:bottom, left:right], format, out=view)
        assert torch.equal(dequantize(view), dequantize(whole)[top:bottom, left:right])
    torch.testing.assert_close(pieces.tensors(), whole.tensors(), rtol=0, atol=0)


def test_quantizing_leaves_the_weight_alone():
    weight = random_weight(3, 64).requires_grad_()
    assert not quantize(weight, Format(4)).scales.requires_grad
    assert torch.equal(weight, random_weight(3, 64))


@pytest.mark.parametrize("format", [Format(3), Format(8, 128, symmetric=False)], ids=str)
def test_the_size_is_what_the_format_says(format):
    assert Packed.empty(format, 5, 256).nbytes * 8 == format.bits_per_weight * 5 * 256


def test_lookup_is_an_embedding():
    packed = quantize(random_weight(10, 70), Format(5, symmetric=False))
    for ids in (torch.tensor([[9, 0], [3, 3]]), torch.tensor(4), torch.zeros(2, 0, dtype=torch.int32)):
        assert torch.equal(lookup(packed, ids, torch.bfloat16), dequantize(packed)[ids].bfloat16())
    for wrong in (10, -1):
        with pytest.raises(IndexError):
            lookup(packed, torch.tensor([wrong]))


@pytest.mark.parametrize("arguments", [(1,), (9,), (4.0,), (True,), (4, 0), (4, 48), (4, -32), (4, 32, "yes")])
def test_impossible_formats_are_refused(arguments):
    with pytest.raises(ConfigError):
        Format(*arguments)


def test_parts_that_do_not_fit_are_refused():
    good = Packed.empty(Format(4), 3, 64)
    for arguments in [
        (Format(5), 64, good.codes, good.scales),
        (Format(4), 65, good.codes, good.scales),
        (Format(4), 64.0, good.codes, good.scales),
        (Format(4), 64, good.codes, good.scales.float()),
        (Format(4), 64, good.codes, good.scales[:2]),
        (Format(4), 64, good.codes, good.scales.to("meta")),
        (Format(4), 64, good.codes, good.scales, good.scales.to(torch.uint8)),
        (Format(4, symmetric=False), 64, good.codes, good.scales),
    ]:
        with pytest.raises(ModelError):
            Packed(*arguments)


def test_impossible_requests_are_refused():
    good = Packed.empty(Format(4, 64), 3, 200)
    for request in [
        lambda: good.columns(32, 128),
        lambda: good.columns(0, 96),
        lambda: good.columns(0, 256),
        lambda: good.rows(2, 4),
        lambda: pack(torch.tensor([16]), 4),
        lambda: pack(torch.tensor([-1]), 8),
        lambda: pack(torch.tensor([1.5]), 4),
        lambda: unpack(good.codes, 4, 300),
        lambda: quantize(torch.ones(3, 201), good.format, out=good),
    ]:
        with pytest.raises(ConfigError):
            request()
    for weight in (torch.ones(32), torch.ones(2, 32, dtype=torch.int8)):
        with pytest.raises(ModelError, match="matrix of floats"):
            quantize(weight, Format(4))


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_group_far_longer_than_the_row_costs_no_memory(symmetric):
    weight = torch.randn(3, 77, generator=torch.Generator().manual_seed(0))
    fitting, longer = (quantize(weight, Format(4, size, symmetric)) for size in (96, 2**16))
    assert formats.centered(longer).shape == (3, 1, 96)
    assert torch.equal(dequantize(longer), dequantize(fitting))


def test_rounding_reads_nothing_back_and_unpacking_makes_no_fp32_matrix():
    weight, packed = torch.randn(64, 8192), formats.Packed.empty(formats.Format(4), 64, 8192)
    with Counting() as rounding:
        formats.round_into(weight, packed)
    with Counting() as unpacking:
        narrow = formats.dequantize(packed, torch.bfloat16)
    assert rounding.reads == 0
    assert 0 < unpacking.largest[torch.float32] <= unpacking.largest[torch.bfloat16] / 16
    assert narrow.equal((formats.centered(packed) * packed.scales[..., None]).flatten(1).bfloat16())
