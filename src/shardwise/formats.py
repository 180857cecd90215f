"""Weights of 2 to 8 bits: `value = scale * (code - zero)`. docs/formats/quantized.md specifies the bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwise.errors import ConfigError, ModelError
from shardwise.ggml import GRIDS, Grid, choose_scales, inverses

UNIT = 32  # codes that are packed together, into 4 * bits bytes
BLOCK = 1 << 17  # values converted at a time on a CPU, so that the temporaries stay in its cache
LARGEST_SCALE = 65504.0


@dataclass(frozen=True)
class Format:
    bits: int
    group_size: int = 32
    symmetric: bool = True
    positive: bool = field(default=False, repr=False)  # rounding picks no negative scale; the bytes are laid out alike

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ConfigError(f"Weights cannot have {self.bits!r} bits. Use a whole number from 2 to 8.")
        if type(self.group_size) is not int or not 0 < self.group_size < 2**31 or self.group_size % UNIT:
            raise ConfigError(f"The group size is {self.group_size!r}. Use a positive multiple of {UNIT}.")
        if type(self.symmetric) is not bool:
            raise ConfigError(f"symmetric is {self.symmetric!r}. Use true or false.")

    @property
    def middle(self) -> int:
        """The zero point of symmetric groups."""
        return 1 << (self.bits - 1)

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and the greatest code that rounding gives. Readers of GGUF's Q8_0 need not cope with -128."""
        return int(self.symmetric and self.bits == 8), (1 << self.bits) - 1

    @property
    def bits_per_weight(self) -> float:
        return self.bits + (16 if self.symmetric else 24) / self.group_size

    def row_bytes(self, in_features: int) -> int:
        return -(-in_features // UNIT) * 4 * self.bits

    def groups(self, in_features: int) -> int:
        return -(-in_features // self.group_size)

    def padded_group(self, in_features: int) -> int:
        """A group that is longer than the row is padded only to whole units."""
        return min(self.group_size, max(1, -(-in_features // UNIT)) * UNIT)


@dataclass(frozen=True, kw_only=True, repr=False)
class BlockFormat(Format):
    """A type of GGUF whose blocks hold their own scales. They are a matrix's `codes`, and no cut may split one."""

    grid: Grid

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.grid.name

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.grid.block_bytes / self.grid.block

    def row_bytes(self, in_features: int) -> int:
        if in_features % self.grid.block:
            raise ModelError(f"{self} takes rows of a multiple of {self.grid.block}, not {in_features}. Use another.")
        return in_features // self.grid.block * self.grid.block_bytes

    def groups(self, in_features: int) -> int:
        return 0


BLOCK_FORMATS = {grid.name: BlockFormat((len(grid.levels) - 1).bit_length(), grid.block, grid=grid) for grid in GRIDS}


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix [out_features, in_features]. The rows of its tensors may lie any distance apart."""

    format: Format
    in_features: int
    codes: Tensor  # uint8 [out_features, format.row_bytes(in_features)]
    scales: Tensor  # float16 [out_features, format.groups(in_features)]
    zeros: Tensor | None = None  # uint8, shaped like the scales; None if symmetric

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        if type(self.in_features) is not int or self.in_features < 0:
            raise ModelError(f"A packed matrix cannot have {self.in_features!r} inputs. Give a whole number.")
        if (self.zeros is None) != self.format.symmetric:
            raise ModelError("Asymmetric weights need zero points, and symmetric ones have none. Check the format.")
        rows, groups = self.codes.shape[:1], self.format.groups(self.in_features)
        expected = {"codes": (torch.uint8, self.format.row_bytes(self.in_features))}
        expected |= {"scales": (torch.float16, groups), "zeros": (torch.uint8, groups)}
        for name, tensor in self.tensors().items():
            dtype, width = expected[name]
            if (tensor.dtype, tensor.shape, tensor.device) != (dtype, (*rows, width), self.device):
                raise ModelError(
                    f"The {name} are {tensor.dtype} {list(tensor.shape)} on {tensor.device}, but {self.format} with "
                    f"{self.in_features} inputs needs {dtype} {[*rows, width]} on {self.device}. Check the format."
                )

    @classmethod
    def empty(cls, format: Format, out_features: int, in_features: int, device: torch.device | str = "cpu") -> Packed:
        codes = torch.empty(out_features, format.row_bytes(in_features), dtype=torch.uint8, device=device)
        scales = torch.empty(out_features, format.groups(in_features), dtype=torch.float16, device=device)
        zeros = None if format.symmetric else torch.empty_like(scales, dtype=torch.uint8)
        return cls(format, in_features, codes, scales, zeros)

    @classmethod
    def of_blocks(cls, format: BlockFormat, blocks: Tensor) -> Packed:
        in_features = blocks.shape[1] // format.grid.block_bytes * format.grid.block
        return cls(format, in_features, blocks, blocks.new_empty(len(blocks), 0, dtype=torch.float16))

    @property
    def out_features(self) -> int:
        return self.codes.shape[0]

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        return {"codes": self.codes, "scales": self.scales} | ({} if self.zeros is None else {"zeros": self.zeros})

    def map(self, change: Callable[[Tensor], Tensor]) -> Packed:
        """The matrix after `change` (a move, a copy, a choice of rows) was made to each of its tensors."""
        return Packed(self.format, self.in_features, *map(change, self.tensors().values()))

    def rows(self, start: int, stop: int) -> Packed:
        """A view."""
        if not 0 <= start <= stop <= self.out_features:
            raise ConfigError(f"Rows {start} to {stop} are outside a matrix of {self.out_features}. Choose others.")
        return self.map(lambda tensor: tensor[start:stop])

    def columns(self, start: int, stop: int) -> Packed:
        """A view of whole groups."""
        format, size = self.format, self.format.group_size
        if not 0 <= start <= stop <= self.in_features or start % size or (stop % size and stop != self.in_features):
            raise ConfigError(f"Columns {start} to {stop} of {self.in_features} split a group. Cut at every {size}.")
        codes, *per_group = self.tensors().values()
        codes = codes[:, format.row_bytes(start) : format.row_bytes(stop)]
        return Packed(format, stop - start, codes, *(t[:, start // size : format.groups(stop)] for t in per_group))


def stored_shape(shape: tuple[int, int], transposed: bool, experts: int = 0) -> tuple[int, ...]:
    """Of the tensor that a matrix stands for. That of stacked `experts` has their matrices one under the other."""
    (rows, inputs), order = shape, -1 if transposed else 1
    return (experts, *(rows // experts, inputs)[::order]) if experts else shape[::order]


def as_matrix(tensor: Tensor, transposed: bool) -> Tensor:
    """[rows, inputs]. A view, unless it is of transposed experts."""
    return (tensor.mT if transposed else tensor).flatten(0, -2)


def as_stored(matrix: Tensor, transposed: bool, experts: int = 0) -> Tensor:
    """A view that undoes `as_matrix`."""
    stacked = matrix.unflatten(0, (experts, -1)) if experts else matrix
    return stacked.mT if transposed else stacked


def _planes(bits: int, device: torch.device) -> Iterator[tuple[int, int, Tensor]]:
    """For each plane of a unit: the lowest bit of the codes that it holds, its width, and its shifts within a byte."""
    low = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield low, width, torch.arange(0, 8, width, dtype=torch.uint8, device=device)[:, None]
            low += width


def pack(codes: Tensor, bits: int) -> Tensor:
    """Integer codes [..., count], each from 0 to 2**bits - 1, as bytes. The last unit is padded."""
    if codes.is_floating_point() or (codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) < 1 << bits):
        raise ConfigError(
            f"Codes of {bits} bits are integers from 0 to {(1 << bits) - 1}. Add the zero point, and clamp."
        )
    return _pack(codes, bits)


def _pack(codes: Tensor, bits: int) -> Tensor:
    units = pad(codes.to(torch.uint8), (0, -codes.shape[-1] % UNIT), value=Format(bits).middle).unflatten(
        -1, (-1, UNIT)
    )
    planes = [
        ((units >> low & (1 << width) - 1).unflatten(-1, (-1, 4 * width)) << shifts).sum(-2, dtype=torch.uint8)
        for low, width, shifts in _planes(bits, codes.device)
    ]
    return torch.cat(planes, -1).flatten(-2)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """The uint8 codes [..., count] that `pack` was given."""
    if packed.dtype != torch.uint8 or packed.shape[-1] != Format(bits).row_bytes(count):
        raise ConfigError(f"{packed.dtype} {list(packed.shape)} are not rows of {count} {bits}-bit codes. Check both.")
    units = packed.unflatten(-1, (-1, 1, 4 * bits))
    first, *others = (
        (units[..., 4 * low : 4 * (low + width)] >> shifts & (1 << width) - 1).flatten(-3) << low
        for low, width, shifts in _planes(bits, packed.device)
    )
    return sum(others, first)[..., :count]


def row_blocks(rows: int, columns: int, device: torch.device) -> Iterator[tuple[int, int]]:
    step = max(1, (BLOCK if device.type == "cpu" else 64 * BLOCK) // max(1, columns))
    return ((start, min(rows, start + step)) for start in range(0, rows, step))


def centered(weight: Packed) -> Tensor:
    """`code - zero` in float32 [rows, groups, padded_group], with zeros past the last column."""
    format, count = weight.format, weight.in_features
    codes, size = unpack(weight.codes, format.bits, count).float(), format.padded_group(count)
    codes -= format.middle if weight.zeros is None else weight.zeros.repeat_interleave(size, 1)[:, :count]
    return in_groups(codes, size)


def in_groups(values: Tensor, size: int) -> Tensor:
    missing = -values.shape[1] % size
    return (pad(values, (0, missing)) if missing else values).unflatten(1, (-1, size))


def dequantize(weight: Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The matrix in floats. In float32 it is exact."""
    out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    format, size = weight.format, weight.format.padded_group(weight.in_features)
    for start, stop in row_blocks(*weight.shape, weight.device):
        block = weight.rows(start, stop)
        if isinstance(format, BlockFormat):
            out[start:stop] = format.grid.values(block.codes)
        elif weight.zeros is None and not weight.in_features % size:  # a GPU widens and narrows in its registers
            codes = (unpack(block.codes, format.bits, weight.in_features) - format.middle).view(torch.int8)
            torch.mul(in_groups(codes, size), block.scales[..., None].float(), out=in_groups(out[start:stop], size))
        else:
            out[start:stop] = centered(block).mul_(block.scales[..., None]).flatten(1)[:, : weight.in_features]
    return out


def lookup(weight: Packed, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The rows `ids` in floats, as an embedding gives them. Like it, raises IndexError for a row that is not there."""
    chosen = weight.map(lambda tensor: tensor.index_select(0, ids.flatten()))
    return dequantize(chosen, dtype).view(*ids.shape, weight.in_features)


def spans(format: Format) -> tuple[float, ...]:
    """What `quantize` tries: how many steps a group's extreme (if asymmetric, its range) should span."""
    if not format.symmetric:
        return tuple((1 << format.bits) - 1 + more for more in (0, 0.2, 0.4, 0.6, 0.8, 1, -0.2, -0.4))
    if format.bits == 8:
        return tuple(127 - 0.75 * index for index in range(8))
    return tuple(format.middle + more for more in (0, 0.25, 0.5, 0.75, -0.25, -0.5, -0.75, -1))


def destination(weight: Tensor, format: Format, out: Packed | None) -> Packed:
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ModelError(f"Cannot quantize {weight.dtype} {list(weight.shape)}. Give a matrix of floats.")
    if out is None:
        return Packed.empty(format, weight.shape[0], weight.shape[1], weight.device)
    if (out.format, out.shape) != (format, weight.shape):
        raise ConfigError(f"{out.format} {list(out.shape)} cannot hold {format} {list(weight.shape)}. Make them agree.")
    return out


@torch.no_grad()
def quantize(weight: Tensor, format: Format, out: Packed | None = None) -> Packed:
    """Rounds to nearest, giving each group the best of a few scales. `kernels.quantize` gives the same bytes faster."""
    out = destination(weight, format, out)
    check_reach([round_into(weight, out)], format)
    return out


def round_into(weight: Tensor, out: Packed) -> Tensor:
    """With no wait for the device. Returns the widest reach of a group, for `check_reach`."""
    format, widest = out.format, torch.zeros((), dtype=torch.float32, device=weight.device)
    for start, stop in row_blocks(*out.shape, weight.device):
        if isinstance(format, BlockFormat):
            sizes = (rows := weight[start:stop].float()).abs()
            chosen = choose_scales(format.grid, rows, sizes + sizes.mean(1, keepdim=True))[0]
            out.codes[start:stop], widest = format.grid.nearest(rows, chosen), widest.maximum(sizes.amax())
            continue
        groups = in_groups(weight[start:stop].float(), format.padded_group(out.in_features))
        codes, scales, zeros, reach = _round(groups, format)
        widest = torch.maximum(widest, reach.amax()) if reach.numel() else widest
        out.codes[start:stop] = _pack(codes.flatten(1)[:, : -(-out.in_features // UNIT) * UNIT], format.bits)
        out.scales[start:stop] = scales[..., 0]
        if out.zeros is not None:
            out.zeros[start:stop] = zeros[..., 0]
    return widest


def check_reach(reaches: Sequence[Tensor], format: Format) -> None:
    widest = torch.stack(list(reaches)).amax().cpu() if reaches else torch.zeros((), device="cpu")
    if not widest.isfinite():
        raise ModelError("The weights hold NaN or infinity, so they cannot be quantized. Use a sound checkpoint.")
    if widest / spans(format)[0] > LARGEST_SCALE:
        raise ModelError(
            f"Weights as large as {widest:.3g} need a scale beyond float16's range at {format.bits} bits. Keep this "
            "matrix in floats."
        )


def _round(groups: Tensor, format: Format) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    reach = torch.maximum(high, -low) if format.symmetric else high - low
    steps = torch.tensor(spans(format), device="cpu").to(groups.device, non_blocking=True)
    # There is one more code below the zero point than above it, so the sign of the scale sends the extreme there.
    sign = torch.where((high > -low) & (format.symmetric and not format.positive), -1.0, 1.0)
    bottom, top = format.code_range

    def codes_for(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inverse = inverses(scales)
        zeros = torch.full_like(low, format.middle) if format.symmetric else (-low * inverse).round().clamp(max=top)
        return (groups * inverse).round_().clamp_(bottom - zeros, top - zeros), scales, zeros

    best, least = torch.zeros_like(reach), torch.full_like(reach, torch.inf)
    importance = groups.abs()  # plain squared error would sacrifice the largest weights, which matter most
    for span in steps:
        wanted = positive_step(low, high, span, format) if format.symmetric and format.positive else reach / span
        codes, scales, _ = codes_for(up_to_half(wanted) * sign)
        error = _sum_in_order(codes.mul_(scales).sub_(groups).square_().mul_(importance))
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    codes, scales, zeros = codes_for(best)
    return codes.add_(zeros).to(torch.uint8), scales, zeros, reach


def positive_step(low: Tensor, high: Tensor, span: Tensor, format: Format) -> Tensor:
    """The step of a symmetric group that has `span` steps below zero, and above it as many as there are codes for."""
    return torch.maximum(-low / span, high / (span - int(format.bits < 8)))


def up_to_half(values: Tensor) -> Tensor:
    """Rounds up, because a subnormal scale that was rounded down would clip much of its group."""
    values = values.clamp(max=LARGEST_SCALE).abs()
    nearest = values.half()
    return (nearest.view(torch.int16) + (nearest < values)).view(torch.float16).float()


def _sum_in_order(values: Tensor) -> Tensor:
    """Sums the last dimension in an order that is the same on every device and in the native code."""
    total, *others = values.split(8, -1)
    total = sum(others, total)
    for half in (4, 2, 1):
        total = total[..., :half] + total[..., half:]
    return total
