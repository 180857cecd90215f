"""What a quantized layer has for its `weight`: a tensor that reads as the dequantized values and cannot be written."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise.errors import UsageError
from shardwise.formats import Packed, as_stored, dequantize, lookup, stored_shape
from shardwise.kernels import Product
from shardwise.kernels.gpu import gpu_product
from shardwise.torch_internals import (
    GROUPED_MM,
    make_wrapper,
    no_torch_function,
    parameters_of,
    schema_of,
    swap_contents,
    tree_leaves,
    tree_map_only,
)

Span = tuple[int, int]
aten = torch.ops.aten
_OWN_ATTRIBUTES = ("matrix", "transposed", "_is_param")


class PackedMatrix:
    """[outputs, inputs]. A cut inside a group keeps that group whole: `own` then says which columns are the inputs.

    The matrices of stacked `experts` lie one under the other.
    """

    def __init__(self, packed: Packed, own: Sequence[Span] | None = None, experts: int = 0) -> None:
        self.packed, self.own, self.experts = packed, own, experts
        self._of_experts: dict[int, PackedMatrix] = {}
        self.shape = packed.out_features, packed.in_features if own is None else sum(b - a for a, b in own)
        self._product: Product | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedMatrix, (self.packed.map(torch.clone), self.own, self.experts)  # others share its memory

    @torch.compiler.disable
    def multiply(self, input: Tensor, bias: Tensor | None) -> Tensor:
        """`functional.linear`, recording no gradient."""
        if self.own is not None:
            input = self._widened(input, self.own)
        if not input.is_cpu:
            return gpu_product(input, self.packed, bias)
        product = self._product
        if product is None or product.bias is not bias:
            product = self._product = Product(self.packed, bias)
        return product(input)

    def expert(self, index: int) -> PackedMatrix:
        """A view."""
        if index not in self._of_experts:
            rows = self.shape[0] // self.experts
            self._of_experts[index] = PackedMatrix(self.packed.rows(index * rows, (index + 1) * rows), self.own)
        return self._of_experts[index]

    @torch.compiler.disable
    def multiply_grouped(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """The first `counts[0]` rows go through the first expert, and so on. One that gets none is not read."""
        output, start = rows.new_empty(len(rows), self.shape[0] // self.experts), 0
        for index, count in enumerate(counts):
            if count:
                output[start : start + count] = self.expert(index).multiply(rows[start : start + count], None)
                start += count
        output[start:] = 0
        return output

    def lookup(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self._narrowed(lookup(self.packed, ids, dtype))

    def floats(self, dtype: torch.dtype) -> Tensor:
        return self._narrowed(dequantize(self.packed, dtype))

    def _widened(self, input: Tensor, own: Sequence[Span]) -> Tensor:
        if input.shape[-1:] != self.shape[1:]:
            raise UsageError(f"This layer takes {self.shape[1]} features, not {list(input.shape)}. Check its input.")
        wide = input.new_zeros(*input.shape[:-1], self.packed.in_features)
        for (start, stop), part in zip(own, input.split([stop - start for start, stop in own], -1), strict=True):
            wide[..., start:stop] = part
        return wide

    def _narrowed(self, rows: Tensor) -> Tensor:
        return rows if self.own is None else torch.cat([rows[..., start:stop] for start, stop in self.own], -1)


def _refuse_writing(*_: Any) -> NoReturn:
    raise UsageError(
        "This weight is quantized, so it cannot be changed in place. Change the floating-point model, and give that "
        "to init_inference."
    )


class _ReadOnly(Tensor):
    """Has no memory of its own. Views of it are read-only too, since a write to them would be lost."""

    __torch_function__ = no_torch_function
    __setitem__ = _refuse_writing

    def floats(self) -> Tensor:
        raise NotImplementedError

    def data_ptr(self) -> NoReturn:
        raise UsageError("This weight is quantized, so it has no memory in floats. Take its values with clone().")

    def tolist(self) -> Any:
        return self.floats().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.floats().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in schema_of(func).arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in schema_of(func).arguments if each.is_write]
        if any(isinstance(leaf, _ReadOnly) for leaf in tree_leaves(written)):
            _refuse_writing()
        if (result := _while_packed(func, args, kwargs)) is not None:
            return result
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves that to us
            return result
        args, kwargs = tree_map_only(_ReadOnly, lambda tensor: tensor.floats(), (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, _View, result) if func.is_view else result


def _shell(cls: Any, shape: Sequence[int], **options: Any) -> Any:
    with torch.inference_mode(False):  # a view of an ordinary tensor must be one too
        return make_wrapper(cls, shape, storage_size=0, **options)


class _View(_ReadOnly):
    def __new__(cls, values: Tensor) -> _View:
        return _shell(cls, values.shape, strides=values.stride(), dtype=values.dtype, device=values.device)

    def __init__(self, values: Tensor) -> None:
        self._floats = values

    def floats(self) -> Tensor:
        return self._floats

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._floats)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._floats.clone().__reduce_ex__(protocol)


class QuantizedWeight(_ReadOnly):
    """Has the shape that the layer's own weight had: it ends in [inputs, outputs] if `transposed`."""

    def __new__(cls, matrix: PackedMatrix, transposed: bool, dtype: torch.dtype) -> QuantizedWeight:
        shape = stored_shape(matrix.shape, transposed, matrix.experts)
        return _shell(cls, shape, dtype=dtype, device=matrix.packed.device)

    def __init__(self, matrix: PackedMatrix, transposed: bool, dtype: torch.dtype) -> None:
        self.matrix, self.transposed = matrix, transposed

    def floats(self) -> Tensor:
        return as_stored(self.matrix.floats(self.dtype), self.transposed, self.matrix.experts).contiguous()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """`model.half()` and `model.to(device)` end here, with the dequantized values."""
        if values is not self:
            values = values.floats() if isinstance(values, _View) else values
            trade_places(self, values.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({list(self.shape)}, {self.matrix.packed.format}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restored, (vars(self), self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        return _restored(copy.deepcopy(vars(self), memo), self.dtype)


def _restored(attributes: dict[str, Any], dtype: torch.dtype) -> QuantizedWeight:
    weight = QuantizedWeight(attributes["matrix"], attributes["transposed"], dtype)
    vars(weight).update(attributes)
    return weight


def _while_packed(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an operation that needs no floats of the weight."""
    first, last = (args[0], args[-1]) if args else (None, None)
    if (result := _of_experts(func, args, kwargs)) is not None:
        return result
    if isinstance(first, QuantizedWeight):
        if func in (aten.detach.default, aten.alias.default):
            return QuantizedWeight(first.matrix, first.transposed, first.dtype)
        if _transposes(func, args):
            return QuantizedWeight(first.matrix, not first.transposed, first.dtype)
        if func is aten.embedding.default and not first.transposed and first.dim() == 2:
            return first.matrix.lookup(args[1], first.dtype)
    if func in (aten.mm.default, aten.addmm.default) and isinstance(last, QuantizedWeight) and last.transposed:
        *added, input = args[:-1]
        if not kwargs and type(input) is Tensor and input.dtype == last.dtype and last.dim() == 2:
            output = last.matrix.multiply(input.detach(), None)
            return output.add_(added[0]) if added else output
    return None


def _of_experts(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Each of transformers' ways to run stacked experts reads only the chosen ones."""
    padded: list[Any] = [*args, None, None]
    first, second, *others = padded
    if isinstance(first, QuantizedWeight) and (count := first.matrix.experts):
        if func is aten.select.int and second % 3 == 0 and -count <= others[0] < count:
            return QuantizedWeight(first.matrix.expert(others[0] % count), first.transposed, first.dtype)
        if func is aten.index.Tensor and len(second) == 1 and second[0].dtype == torch.int64 and second[0].dim() == 1:
            rows = torch.arange(first.matrix.shape[0], device=first.device).view(count, -1)[second[0]]
            chosen = first.matrix.lookup(rows, first.dtype)
            return chosen.mT.contiguous() if first.transposed else chosen
    if not (isinstance(second, QuantizedWeight) and second.matrix.experts and second.transposed) or kwargs:
        return None
    if type(first) is not Tensor or first.dtype != second.dtype:
        return None
    if func is GROUPED_MM and first.dim() == 2 and others[0] is not None and all(each is None for each in others[1:]):
        ends = others[0].tolist()
        return second.matrix.multiply_grouped(first.detach(), [b - a for a, b in pairwise([0, *ends])])
    if func is aten.bmm.default and len(first) == len(second):  # Llama 4 gives zeros to an expert that was not chosen
        output, is_chosen = first.new_zeros(*first.shape[:2], second.shape[2]), first.ne(0).any(2)
        output[is_chosen] = second.matrix.multiply_grouped(first.detach()[is_chosen], is_chosen.sum(1).tolist())
        return output
    return None


def _transposes(func: Any, args: Sequence[Any]) -> bool:
    """Whether it swaps the last two dimensions."""
    dims = args[0].dim()
    if func is aten.permute.default:
        return [each % dims for each in args[1]] == [*range(dims - 2), dims - 1, dims - 2]
    if func is aten.transpose.int:
        return {args[1] % dims, args[2] % dims} == {dims - 2, dims - 1}
    return func is aten.t.default and dims == 2


def trade_places(param: Tensor, other: Tensor) -> None:
    """Each object gets the other's values, quantized or not. `param` keeps its ties and a user's attributes."""
    kinds = [QuantizedWeight if isinstance(each, QuantizedWeight) else nn.Parameter for each in (other, param)]
    held = [{key: vars(each).pop(key) for key in _OWN_ATTRIBUTES if key in vars(each)} for each in (other, param)]
    swap_contents(param, other)
    for tensor, kind, attributes in zip((param, other), kinds, held, strict=True):
        tensor.__class__ = kind
        vars(tensor).update(attributes, **({"_is_param": True} if kind is QuantizedWeight else {}))


def floats_in_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A hook. Whatever saves a state dict reads its tensors' memory, which a quantized weight does not have."""
    for name, param in parameters_of(module).items():
        if isinstance(weight := state.get(prefix + name), QuantizedWeight) and weight is not param:
            state[prefix + name] = weight.floats()
