"""The Triton kernels, in the interpreter and through the compiler, and the choice between them and their twin."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from shardwise import formats
from shardwise.errors import UsageError
from shardwise.formats import Format
from shardwise.kernels.gpu import gpu_product, products
from tests.kernels.gpu_cases import CHECKS, DTYPES, assert_right, random_input, random_weight
from tests.support.turns import extra

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")


@needs_triton
def test_kernels_are_right_in_the_interpreter():
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.gpu_cases"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout.split()) == (0, [check.__name__ for check in CHECKS]), done.stderr


def compiled(capability, rows, format, dtype, has_bias):
    """Specialized on its arguments as a launch would be."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    weight, target = formats.Packed.empty(format, 48, 256), GPUTarget("cuda", capability, 32)
    x, out = torch.empty(rows, 256, dtype=dtype), torch.empty(rows, 48, dtype=dtype)
    kernel, _, arguments, constants = products.plan_launch(x, weight, out[0] if has_bias else None, out)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **constants)
    _, *source = kernel._pack_args(backend, constants, *bound)
    return triton.compile(ASTSource(kernel, *source), target)


@needs_triton
@pytest.mark.parametrize(
    ("capability", "rows", "format", "dtype", "has_bias"),
    [
        (80, 1, Format(4, 96, False), torch.float16, True),
        extra(90, 3, Format(8), torch.bfloat16, False),
        extra(80, 9, Format(8, 64, False), torch.float16, False),
        (90, 70, Format(4), torch.bfloat16, True),
    ],
)
def test_kernels_compile_for_real_cards(capability, rows, format, dtype, has_bias, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    code = compiled(capability, rows, format, dtype, has_bias).asm
    assert code["cubin"].startswith(b"\x7fELF")
    assert ("mma.sync" in code["ptx"] or "wgmma." in code["ptx"]) == (rows > products.FEW_ROWS)


@pytest.mark.parametrize("bits", range(2, 9))
def test_the_twin_multiplies_block_by_block(bits, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK", 300)
    weight = random_weight(Format(bits, 64, bits % 2 == 0), 11, 77)
    for x in (torch.randn(2, 3, 77), torch.randn(77), torch.randn(0, 77)):
        assert_right(gpu_product, x, weight, torch.randn(11))


@pytest.fixture
def use_kernel(monkeypatch):
    """Puts a function in the kernels' place, and gives the list of its calls."""
    monkeypatch.setattr(products, "_has_triton", lambda _: True)
    monkeypatch.setattr(products, "_trusted", {})

    def use(kernel):
        calls = []
        monkeypatch.setattr(products, "triton_product", lambda *args: calls.append(args) or kernel(*args))
        return calls

    return use


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [
        (lambda *args: products.blockwise_product(*args).flip(-1), "another result"),
        (lambda *args: products.blockwise_product(*args) * torch.nan, "another result"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_is_dropped_with_one_warning(kernel, warning, use_kernel, caplog):
    use_kernel(kernel)
    weight = random_weight(Format(4), 11, 77)
    for x in (torch.zeros(2, 77), torch.randn(2, 77), torch.randn(3, 77)):
        assert_right(gpu_product, x, weight)
    assert caplog.text.count(warning) == 1


@pytest.mark.parametrize(("bits", "launches"), [(4, 4), (8, 4), (5, 0)])
def test_a_sound_kernel_is_kept_for_its_widths(bits, launches, use_kernel):
    calls, weight = use_kernel(products.blockwise_product), random_weight(Format(bits), 11, 77)
    for x in (torch.full((2, 77), torch.inf), torch.randn(2, 77), torch.randn(2, 77)):
        gpu_product(x, weight)
    assert len(calls) == launches  # one is the trial


def test_what_does_not_fit_reaches_no_kernel(use_kernel):
    calls, weight = use_kernel(products.blockwise_product), random_weight(Format(8), 11, 77)
    x, freed = torch.randn(2, 77), weight.map(torch.clone)
    freed.codes.untyped_storage().resize_(0)
    for arguments in [(x[:, 1:], weight), (x.long(), weight), (x.to("meta"), weight), (x, weight, x[0]), (x, freed)]:
        with pytest.raises(UsageError):
            gpu_product(*arguments)
    assert not calls


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize("check", CHECKS)
def test_kernels_are_right_on_a_gpu(check):
    check("cuda")


@pytest.mark.gpu
@needs_triton
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 9, 300])
def test_a_gpu_uses_the_kernels(dtype, rows, monkeypatch):
    monkeypatch.setattr(products, "_trusted", {})
    weight = random_weight(Format(4), 1536, 576, "cuda").map(torch.clone)
    assert_right(gpu_product, random_input(rows, 576, dtype, "cuda").clone(), weight)
    assert list(products._trusted.values()) == [True]
