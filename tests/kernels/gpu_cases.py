"""Cases for the Triton kernels. As a program it runs them in the interpreter, which is chosen as Triton is imported."""

import itertools

import torch

from shardwise.formats import Format, Packed, dequantize
from shardwise.kernels.gpu.products import triton_product
from shardwise.kernels.moments import triton_matches_twin

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def random_weight(format, outputs, inputs, device="cpu"):
    """A view inside a larger matrix. Every code occurs, and the padding holds junk."""
    whole = Packed.empty(format, outputs + 2, format.group_size + inputs, device)
    whole.codes.random_(256)
    whole.scales.normal_(0, 2.0**-format.bits)
    if whole.zeros is not None:
        whole.zeros.random_(1 << format.bits)
    return whole.rows(1, outputs + 1).columns(format.group_size, whole.in_features)


def random_input(rows, inputs, dtype, device="cpu"):
    """Lies among NaNs, so that a read beyond a row shows."""
    whole = torch.full((rows + 1, inputs + 35), torch.nan, dtype=dtype, device=device)
    return whole[:rows, 3 : 3 + inputs].normal_()


def assert_right(product, x, weight, bias=None):
    """One rounding of the result is allowed, and that of float32 sums."""
    exact = x.double() @ dequantize(weight).double().T + (0 if bias is None else bias.double())
    out = product(x, weight, bias)
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=1e-4)


def check_formats(device):
    torch.manual_seed(0)
    shapes = itertools.cycle([(32, 77), (96, 203), (64, 17), (160, 64), (32, 1)])
    for bits, symmetric, dtype, rows in itertools.product((4, 8), (True, False), DTYPES, (2, 5)):
        group, inputs = next(shapes)
        weight = random_weight(Format(bits, group, symmetric), 11, inputs, device)
        bias = torch.randn(22, device=device).to(dtype)[::2] if group != 64 else None
        assert_right(triton_product, random_input(rows, inputs, dtype, device), weight, bias)


def check_several_blocks(device):
    for bits, rows, outputs, inputs in [(4, 1, 9, 1061), (8, 3, 17, 531), (4, 19, 67, 45), (8, 70, 131, 45)]:
        weight = random_weight(Format(bits, 96, bits == 8), outputs, inputs, device)
        assert_right(triton_product, random_input(rows, inputs, DTYPES[bits == 8], device), weight)


def check_layouts(device):
    weight = random_weight(Format(4, 32, False), 5, 70, device)
    by_columns = weight.map(lambda tensor: tensor.T.contiguous().T)
    x = torch.randn(70, 3, 2, device=device).permute(2, 1, 0)
    for each in (x, x[0], x[0, 0], x[0, 0].contiguous().expand(3, 70)):
        assert_right(triton_product, each, by_columns)


def check_far_rows(device):
    """Each stride fits 32 bits, and twice it does not. On a CPU the memory between the rows is never touched."""
    near = random_weight(Format(8), 3, 40, device)
    memory = torch.empty(2**31 + 256, dtype=torch.uint8, device=device)
    codes = memory.as_strided(near.codes.shape, (2**30 + 16, 1)).copy_(near.codes)
    for rows in (1, 5):
        x = random_input(rows, 40, torch.float32, device)
        assert_right(triton_product, x, Packed(near.format, 40, codes, near.scales))


def check_packed_adam(device):
    assert all(triton_matches_twin(torch.device(device), dtype) for dtype in (torch.float32, torch.float16))


CHECKS = (check_packed_adam, check_formats, check_several_blocks, check_layouts, check_far_rows)


def teach_the_interpreter_bfloat16():
    """It keeps bfloat16 as 16-bit integers, and its `dot` would multiply those."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def widened(handle):
        if handle.dtype != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype("uint32") << 16).view("float32"), tl.float32)

    InterpreterBuilder.create_dot = lambda self, a, b, *others: dot(self, widened(a), widened(b), *others)


if __name__ == "__main__":
    teach_the_interpreter_bfloat16()
    for check in CHECKS:
        check("cpu")
        print(check.__name__)
