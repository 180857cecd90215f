"""Published weights that are small floats times a scale for each block: MXFP4, as gpt-oss has it, and block FP8."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.errors import ModelError
from shardwise.layout import Box, Shape
from shardwise.storage.tensors import Tensors, TensorSpec

METHODS = ("mxfp4", "fp8")  # as a config's "quant_method"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the low three bits; the fourth is the sign
_MX_GROUP = 32
_AT_ONCE = 1 << 20  # values
_AGAIN = "Download the model again, or give the one in floats."


class _Scaled(NamedTuple):
    """Matrices [..., rows, columns], which a transposed weight has the other way round."""

    codes: str
    scales: str
    block: tuple[int, int]  # the rows and columns that share a scale
    is_fp4: bool  # two values a byte, the first below
    transposed: bool = False


class ScaledWeights(Tensors):
    """Each reads as its values, under the name that it has in a model in floats. It takes the files over."""

    def __init__(self, files: Tensors, settings: dict[str, Any]) -> None:
        """`settings` are the config's "quantization_config"."""
        self.path, self._files, self.specs = files.path, files, dict(files.specs)
        self._scaled: dict[str, _Scaled] = {}
        try:
            if settings["quant_method"] == "mxfp4":
                self._find_mxfp4()
            else:
                self._find_fp8(settings.get("weight_block_size") or (128, 128))
            if not self._scaled:
                raise ModelError(
                    f'The config of {self.path} has the "quant_method" {settings["quant_method"]}, and no tensor is '
                    'stored so. If they have been dequantized, take "quantization_config" out of the config.'
                )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._files.close()

    def _find_mxfp4(self) -> None:
        for key in [key for key in self.specs if key.endswith("_blocks")]:
            name = key.removesuffix("_blocks")
            (shape, dtype), scales = self.specs.pop(key), self.specs.pop(f"{name}_scales", None)
            if len(shape) != 4 or (shape[3], dtype, scales) != (_MX_GROUP // 2, torch.uint8, (shape[:3], torch.uint8)):
                raise ModelError(f"{self.path} has {key} without MXFP4's shape, dtype or scales. {_AGAIN}")
            self._scaled[name] = _Scaled(key, f"{name}_scales", (1, _MX_GROUP), is_fp4=True, transposed=True)
            self.specs[name] = TensorSpec((shape[0], shape[2] * _MX_GROUP, shape[1]), torch.bfloat16)  # which is exact

    def _find_fp8(self, usual: Any) -> None:
        for name, (shape, dtype) in self._files.specs.items():
            key, is_fp4 = f"{name}_scale_inv", dtype == torch.int8
            if name.endswith("activation_scale"):  # for kernels that round their inputs too
                del self.specs[name]
            elif dtype in _FP8 or (is_fp4 and key in self.specs):
                shape = (*shape[:-1], 2 * shape[-1]) if is_fp4 else shape
                scales = self.specs.pop(key, None)
                if scales is None or (block := _block_of(shape, scales, usual)) is None:
                    raise ModelError(f"{self.path} has {name} in FP8, and no {key} that fits it. {_AGAIN}")
                self._scaled[name] = _Scaled(name, key, block, is_fp4)
                self.specs[name] = TensorSpec(shape, torch.float32)

    def read_into(self, name: str, box: Box, out: Tensor) -> None:
        if (scaled := self._scaled.get(name)) is None:
            self._files.read_into(name, box, out)
            return
        if scaled.transposed:
            box, out = Box(*((*ends[:-2], ends[-1], ends[-2]) for ends in (box.start, box.stop))), out.mT
        step = max(1, _AT_ONCE // max(1, box.shape[-1]))
        experts = (
            [(box.along(0, at, at + 1), each) for at, each in enumerate(out, box.start[0])] if out.dim() == 3 else None
        )
        for matrix, part in [] if not box.numel else experts or [(box, out)]:
            for row in range(0, len(part), step):
                first = box.start[-2] + row
                rows = matrix.along(out.dim() - 2, first, min(box.stop[-2], first + step))
                part[row : row + step].copy_(self._values(scaled, rows))

    def _values(self, scaled: _Scaled, box: Box) -> Tensor:
        """Of a box within one matrix, in float32 [rows, columns]."""
        (top, left), (bottom, right), (height, width) = box.start[-2:], box.stop[-2:], scaled.block
        rows, columns = torch.arange(top, bottom, device="cpu"), torch.arange(left, right, device="cpu")
        codes = self._read_rows(scaled.codes, box, top, bottom)
        values = (_from_fp4(codes) if scaled.is_fp4 else codes)[:, left:right].float()
        if math.prod(self._files.specs[scaled.scales].shape) == 1:
            return values * _as_factors(self._files.read(scaled.scales)).view(())
        scales = _as_factors(self._read_rows(scaled.scales, box, top // height, (bottom - 1) // height + 1))
        return values * scales[:, columns // width][rows // height - top // height]

    def _read_rows(self, key: str, like: Box, top: int, bottom: int) -> Tensor:
        """Whole rows, of the same expert as `like`."""
        (shape, dtype), dim = self._files.specs[key], len(like.start) - 2
        box = Box(
            (*like.start[:dim], top, *(0 for _ in shape[dim + 1 :])), (*like.stop[:dim], bottom, *shape[dim + 1 :])
        )
        self._files.read_into(key, box, rows := torch.empty(box.shape, dtype=dtype, device="cpu"))
        return rows.view(bottom - top, -1)


def _block_of(shape: Shape, scales: TensorSpec, usual: Any) -> tuple[int, int] | None:
    """The config's where that fits, with the last blocks cut short. Otherwise the one that divides the matrix."""
    if len(shape) not in (2, 3) or not (scales.dtype.is_floating_point or scales.dtype == torch.uint8):
        return None
    if math.prod(scales.shape) == 1:
        return shape[-2], shape[-1]
    if len(scales.shape) != len(shape) or scales.shape[:-2] != shape[:-2] or 0 in scales.shape:
        return None
    sides = list(zip(shape[-2:], scales.shape[-2:], strict=True))
    match usual:
        case [int(height), int(width)] if min(height, width) > 0:
            if all(-(-size // each) == count for (size, count), each in zip(sides, usual, strict=True)):
                return height, width
    (rows, across), (columns, along) = sides
    return None if rows % across or columns % along else (rows // across, columns // along)


def _from_fp4(pairs: Tensor) -> Tensor:
    values = torch.tensor([*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)], dtype=torch.float32, device="cpu")
    of_bytes = torch.cartesian_prod(values, values).flip(1)
    return of_bytes.index_select(0, pairs.view(torch.uint8).flatten().int()).view(len(pairs), -1)


def _as_factors(scales: Tensor) -> Tensor:
    """A byte is an exponent."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
