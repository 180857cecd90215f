"""Unpickling that imports nothing and calls nothing that a file names.

Every global in the pickle is answered from here: plain containers by themselves, a tensor by a description of where its
values lie, and all else by a `Foreign` that only keeps what it is given. `torch.load(weights_only=True)` would give up
on the whole file at a subclass of `dict` or `list`, or at anything from `os`, even with a stand-in for it.
"""

from __future__ import annotations

import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, BinaryIO, ClassVar, NamedTuple

import torch

from shardwise.layout import Shape


class Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    nbytes: int


class TensorView(NamedTuple):
    """A tensor, as a window on a storage. The offset and strides count elements."""

    storage: Storage
    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype


class Foreign:
    """What would have been an object of the class `kind`, or the result of calling the function `kind`."""

    kind: ClassVar[str]
    arguments: tuple[Any, ...]
    items: Any = None  # of a subclass of `dict` or `list`
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Foreign:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __call__(self, *arguments: Any) -> Foreign:
        return type(self)(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", {})[key] = value

    def extend(self, items: Iterable[Any]) -> None:
        vars(self).setdefault("items", []).extend(items)

    @property
    def attributes(self) -> dict[str, Any]:
        return self.state if isinstance(self.state, dict) else {}


def unpickle(file: BinaryIO) -> tuple[Any, dict[str, Storage]]:
    """The next object in a file, and the storages that it refers to."""
    unpickler = _Unpickler(file)
    return unpickler.load(), unpickler.storages


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        kind = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if kind in _DTYPES:
            return _DTYPES[kind]
        # A pickle can set attributes on whatever it is given, so it is given nothing that outlives it.
        if kind in _BUILDERS:
            return partial(_BUILDERS[kind])
        return type("Foreign", (Foreign,), {"kind": kind})

    def persistent_load(self, reference: Any) -> Storage:
        _, dtype, key, _, count, *_ = reference
        return self.storages.setdefault(key, Storage(key, dtype, count * dtype.itemsize))


def _view(storage: Storage, offset: int, shape: Shape, strides: Shape, *_: Any, dtype: Any = None) -> TensorView:
    dtype = storage.dtype if dtype is None else dtype
    counts = (offset, *shape, *strides)
    if len(shape) != len(strides) or not all(type(n) is int and n >= 0 for n in counts) or dtype not in _DTYPE_SET:
        raise pickle.UnpicklingError("a tensor's description is malformed")
    return TensorView(storage, offset, tuple(shape), tuple(strides), dtype)


_DTYPE_SET = frozenset(value for value in vars(torch).values() if isinstance(value, torch.dtype))
_DTYPES = {str(dtype): dtype for dtype in _DTYPE_SET} | {
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),  # how protocol 2 spells bytes
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda items=(), *_: list(items),
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_tensor_v3": lambda *arguments: _view(*arguments, dtype=arguments[6]),
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, *_: view,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
}
