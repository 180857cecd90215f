"""The `gguf` package decodes the blocks."""

import pickle

import gguf
import pytest
import torch

import shardwise as sw
from shardwise import kernels
from shardwise.formats import BLOCK_FORMATS, Packed, dequantize, lookup
from shardwise.quant.calibrated.damage.hessians import Moments, band_moments, couple
from shardwise.quant.calibrated.rounding import round_matrix

every_type = pytest.mark.parametrize("format", BLOCK_FORMATS.values(), ids=str)
# The relative errors of llama.cpp's own rounding of `normal(64, 512)`, from `ggml_quantize_chunk` of its build 9222.
THEIRS = {"Q2_K": 0.2981, "Q3_K": 0.1507, "IQ4_XS": 0.0765, "Q4_K": 0.0715, "IQ4_NL": 0.0759, "Q5_K": 0.036}
THEIRS |= {"Q6_K": 0.0176}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def decoded(packed):
    return torch.tensor(gguf.dequantize(packed.codes.numpy(), gguf.GGMLQuantizationType[packed.format.name]))


@every_type
def test_any_bytes_are_read_as_gguf_reads_them(format):
    grid, generator = format.grid, torch.Generator().manual_seed(0)
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.name]] == (grid.block, grid.block_bytes)
    data = torch.randint(256, (40, format.row_bytes(512)), generator=generator, dtype=torch.uint8)
    data = data[grid.unpack(data)[0].units.isfinite().flatten(1).all(1)]
    packed = pickle.loads(pickle.dumps(Packed.of_blocks(format, data)))
    assert len(data) > 10
    assert torch.equal(dequantize(packed), decoded(packed))
    assert torch.equal(grid.pack(*grid.unpack(data)), data)
    assert torch.equal(dequantize(packed.columns(256, 512)), decoded(packed)[:, 256:])
    assert torch.equal(lookup(packed, torch.tensor([3, 1])), decoded(packed)[[3, 1]])


@every_type
def test_plain_rounding_is_as_good_as_llama_cpps(format):
    packed, x = kernels.quantize(weight := normal(64, 512), format), normal(3, 512, seed=1)
    assert (decoded(packed) - weight).norm() / weight.norm() < THEIRS[format.name]
    torch.testing.assert_close(kernels.Product(packed)(x), x @ decoded(packed).T)


@every_type
def test_awkward_rows(format):
    weight = normal(7, 256)
    weight[0], weight[1], weight[2], weight[3] = 0, 0.7, -0.7, weight[3].abs()
    weight[4] *= 1e-4
    weight[5] *= 1e4
    weight[6, 32:] = 0
    errors = (decoded(kernels.quantize(weight, format)) - weight).norm(dim=1)
    assert (errors <= 1.6 / 2**format.bits * weight.norm(dim=1)).all()
    weight[0, 0] = torch.nan
    with pytest.raises(sw.ModelError, match="NaN"):
        kernels.quantize(weight, format)
    with pytest.raises(sw.ModelError, match="multiple of"):
        kernels.quantize(weight[:, :240], format)


@every_type
def test_errors_are_made_up_for_on_the_types_own_grid(format):
    weight, mixing = normal(70, 256), normal(256, 256, seed=1) * torch.logspace(0, -2, 256)[:, None]
    (moments := Moments("w", 256, weight.device)).add(normal(8192, 256, seed=2) @ mixing)
    felt = normal(4, 70, seed=3)
    coupling = couple(band_moments(normal(512, 4, seed=4) @ felt), weight)
    plain, alone, coupled = (
        (decoded(packed) - weight) @ mixing.T
        for packed in (
            kernels.quantize(weight, format),
            round_matrix(weight, format, moments.factor()),
            round_matrix(weight, format, moments.factor(), coupling),
        )
    )
    assert alone.norm() < 0.6 * plain.norm()
    assert (felt @ coupled).norm() < 0.6 * (felt @ alone).norm()
