"""Matrix products against float64 PyTorch, with every instruction set that this processor has, and the twin too."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardwise import UsageError
from shardwise.formats import Format, Packed, dequantize, pack
from shardwise.kernels import Product, product, products, quantize
from shardwise.kernels.products import round_activations

pytestmark = pytest.mark.usefixtures("kernels", "threads")

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
KINDS = [Format(8), Format(4), Format(3, 64, symmetric=False), Format(6, symmetric=False), *FLOATS]
# Rows of the input, outputs and inputs: around the sizes of strips, bands, tiles, units and chunks.
SHAPES = [(1, 1, 1), (2, 7, 33), (1, 41, 288), (3, 17, 95), (9, 24, 700), (2, 35, 2650), (3, 600, 290), (70, 19, 1345)]


def weight_of(kind, outputs, inputs):
    """Random codes, scales of either sign, and zero points: more than quantizing would produce."""
    if not isinstance(kind, Format):
        return torch.randn(outputs, inputs).to(kind)
    codes, groups = torch.randint(1 << kind.bits, (outputs, inputs)), (outputs, kind.groups(inputs))
    zeros = None if kind.symmetric else torch.randint(1 << kind.bits, groups, dtype=torch.uint8)
    return Packed(kind, inputs, pack(codes, kind.bits), torch.randn(groups).half(), zeros)


def assert_right(out, x, weight, bias=None):
    """Equal to the exact product of the rounded activations, but for float32's own rounding."""
    if isinstance(weight, Packed):
        x, weight = round_activations(x, weight.format.bits), dequantize(weight)
    bias = torch.zeros(len(weight)) if bias is None else bias
    exact = x.double() @ weight.double().T + bias
    assert out.shape == exact.shape
    assert ((out - exact).abs() <= 1e-6 * (x.abs() @ weight.float().abs().T + bias.abs())).all()


@pytest.mark.parametrize("bits", range(2, 9))
def test_packed_products(bits):
    for (rows, outputs, inputs), group_size, symmetric in itertools.product(SHAPES, (32, 96), (True, False)):
        weight = weight_of(Format(bits, group_size, symmetric), outputs, inputs)
        x, bias = torch.randn(rows, inputs), torch.randn(outputs)
        assert_right(product(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_products(dtype):
    for rows, outputs, inputs in SHAPES:
        weight, x, bias = weight_of(dtype, outputs, inputs), torch.randn(rows, inputs), torch.randn(outputs).to(dtype)
        assert_right(product(x, weight, bias), x, weight, bias)


@pytest.mark.parametrize(("bits", "limit"), [(4, 127), (5, 32767), (8, 32767)])
def test_the_stated_bound_against_float_activations(bits, limit):
    weight, x = weight_of(Format(bits), 50, 256), torch.randn(5, 256)
    x[:, 37] *= 1000
    dense = dequantize(weight).double()
    half_steps = x.view(5, 8, 32).abs().amax(2).repeat_interleave(32, 1).double() / (2 * limit)
    error = (product(x, weight) - x.double() @ dense.T).abs()
    assert (error <= half_steps @ dense.abs().T).all()
    x[:, 32:64] = 0  # the outlier harms only its own unit
    assert (product(x, weight) - x.double() @ dense.T).norm() < (x.double() @ dense.T).norm() / limit


@pytest.mark.parametrize("bits", range(2, 9))
def test_extreme_codes_do_not_saturate(bits):
    top = (1 << bits) - 1
    codes = pack(torch.tensor([[top], [0]]).expand(2, 96), bits)
    zeros = torch.tensor([[0] * 3, [top] * 3], dtype=torch.uint8)
    for format, rows, sign in itertools.product((Format(bits), Format(bits, symmetric=False)), (1, 5), (1, -1)):
        weight = Packed(format, 96, codes, torch.ones(2, 3).half(), None if format.symmetric else zeros)
        x = torch.full((rows, 96), float(sign))
        torch.testing.assert_close(product(x, weight), x @ dequantize(weight).T)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [2, 6])
def test_activations_that_are_not_finite_give_nan_in_their_row_only(bits, rows):
    weight = quantize(torch.cat([torch.randn(9, 70), torch.zeros(1, 70)]), Format(bits))
    for value, column in itertools.product((torch.nan, torch.inf, -torch.inf), (0, 41, 69)):
        x = torch.randn(rows, 70)
        x[1, column] = value
        assert product(x, weight).isnan().sum(1).tolist() == [0, 10] + [0] * (rows - 2)


@pytest.mark.parametrize("bits", [4, 8])
def test_activations_of_any_size(bits):
    weight = weight_of(Format(bits), 9, 64)
    x = torch.randn(5, 64) * torch.tensor([0, 1e-42, 1e-33, 1e-25, 1e30])[:, None]
    assert_right(product(x, weight), x, weight)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_row_depends_on_neither_the_batch_nor_the_threads(kind, kernels, threads, monkeypatch):
    if kernels == "torch":
        pytest.skip("PyTorch's own products make no such promise")
    layer, x = Product(weight_of(kind, 85, 900), torch.randn(85)), torch.randn(67, 900)
    monkeypatch.setattr(products, "WORTH_A_CROWD", 0)
    alone = torch.stack([layer(row) for row in x])
    for count, rows in [(1, 67), (2, 2), (3, 3), (8, 8), (3, 67)]:
        threads(count)
        assert torch.equal(layer(x[:rows]), alone[:rows])


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_views_of_a_weight(kind):
    whole = weight_of(kind, 30, 333)
    for (start, stop), rows in itertools.product([(64, 192), (128, 333)], (1, 5)):
        part = whole.rows(3, 22).columns(start, stop) if isinstance(whole, Packed) else whole[3:22, start:stop]
        x = torch.randn(rows, stop - start)
        assert_right(product(x, part), x, part)


def test_inputs_of_any_shape_layout_and_dtype():
    weight = weight_of(Format(8), 5, 40)
    layer, x = Product(weight), torch.randn(2, 300, 40)
    assert_right(layer(x).flatten(0, 1), x.flatten(0, 1), weight)
    torch.testing.assert_close(layer(x.transpose(0, 1)), layer(x).transpose(0, 1))
    assert torch.equal(layer(x.bfloat16()), layer(x.bfloat16().float()).bfloat16())
    assert not layer(x.requires_grad_()).requires_grad
    with torch.autocast("cpu"):
        assert_right(layer(x[0]), x[0], weight)


def test_weights_that_native_code_cannot_read():
    x = torch.randn(3, 40)
    for weight in (torch.randn(40, 7).T, torch.randn(7, 40).double(), torch.randn(7, 1).expand(7, 40)):
        assert_right(product(x, weight), x, weight)


@pytest.mark.parametrize("kind", [Format(4), torch.float32], ids=str)
def test_empty_products(kind):
    assert product(torch.ones(0, 40), weight_of(kind, 3, 40)).shape == (0, 3)
    assert product(torch.ones(2, 40), weight_of(kind, 0, 40)).shape == (2, 0)
    assert product(torch.ones(2, 0), weight_of(kind, 3, 0), torch.ones(3)).tolist() == [[1] * 3] * 2


def test_a_product_follows_its_weight():
    weight, x = weight_of(Format(4), 9, 64), torch.randn(2, 64)
    layer = Product(weight)
    weight.codes.share_memory_().fill_(0x3A)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_right(each(x), x, weight)
    weight.codes.data = weight.codes.clone()
    weight.codes.untyped_storage().resize_(0)
    with pytest.raises(UsageError, match="freed"):
        layer(x)
    dense = torch.randn(9, 64)
    layer = Product(dense)
    dense.data = dense[:4]
    assert_right(layer(x), x, dense)


def test_calls_from_several_threads(threads):
    threads(2)
    layer, batches = Product(weight_of(Format(4), 200, 256)), torch.randn(12, 3, 256)
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(layer, batches)), [layer(x) for x in batches])


def test_what_does_not_fit_is_refused():
    weight = weight_of(Format(8), 5, 40)
    for x in (torch.ones(2, 41), torch.ones(()), torch.ones(2, 40, dtype=torch.int32), torch.ones(40, device="meta")):
        with pytest.raises(UsageError, match="last dimension is 40"):
            product(x, weight)
    for bias in (torch.ones(4), torch.ones(1, 5), torch.ones(5, device="meta")):
        with pytest.raises(UsageError, match="one value for each row"):
            Product(weight, bias)
    with pytest.raises(UsageError, match="matrix of floats"):
        Product(torch.ones(5, 40, dtype=torch.int8))
