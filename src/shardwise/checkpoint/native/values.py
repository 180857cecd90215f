"""Python values to JSON and back, exactly and without pickle.

What JSON lacks becomes an object whose "$" names the type. The bytes of arrays travel beside the JSON, as attachments.
"""

import math
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from shardwise.errors import CheckpointError

_MAX_DEPTH = 100
_INLINE_ELEMENTS = 16  # so that step counts can be read in the manifest
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_NAMESPACES: dict[str, Any] = {"Namespace": Namespace, "SimpleNamespace": SimpleNamespace}
_FACTORIES: dict[str, Any] = {"NoneType": None, "int": int, "float": float, "list": list, "dict": dict, "set": set}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order as one row of bytes; a view where that is possible."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class ValueEncoder:
    """Collects the attachments of the values that it encodes, as rows of bytes named `prefix/0`, `prefix/1`..."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.attachments: dict[str, torch.Tensor] = {}

    def encode(self, value: Any, where: str, depth: int = 0) -> Any:
        """`where` names the value in an error."""
        kind, name = type(value), type(value).__name__
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if depth > _MAX_DEPTH:
            raise CheckpointError(f"Cannot save {where[:80]}...: it contains itself, or is nested too deeply.")

        def each(items: Any) -> list[Any]:
            return [self.encode(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(items)]

        def inner(key: Any, item: Any) -> Any:
            return self.encode(item, f"{where}[{key!r}]", depth + 1)

        def pairs(mapping: Any) -> list[Any]:
            return [[self.encode(k, f"a key of {where}", depth + 1), inner(k, v)] for k, v in mapping.items()]

        if kind is list:
            return each(value)
        if kind is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: inner(key, item) for key, item in value.items()}
        if kind is _SEQUENCES.get(name):
            return {"$": name, "items": each(value)}
        if kind is _MAPPINGS.get(name):
            return {"$": name, "items": pairs(value)}
        if kind is _NAMESPACES.get(name):
            return {"$": name, "items": pairs(vars(value))}
        if kind is deque:
            return {"$": name, "items": each(value), "maxlen": value.maxlen}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            factory = getattr(value.default_factory, "__name__", "NoneType")
            return {"$": name, "items": pairs(value), "factory": factory}
        if kind is complex:
            return {"$": name, "items": each([value.real, value.imag])}
        if kind is range:
            return {"$": name, "items": [value.start, value.stop, value.step]}
        if kind in (float, torch.dtype, torch.device):
            return {"$": name, "text": str(value).removeprefix("torch.")}
        if isinstance(value, Path):
            return {"$": "Path", "text": str(value)}
        if kind in (bytes, bytearray):
            return {"$": name, "data": self._attach_bytes(value)}
        if kind in (torch.Tensor, torch.nn.Parameter) and _is_dense(value):
            head = {"$": "tensor", "dtype": dtype_name(value.dtype), "shape": list(value.shape)}
            if value.numel() <= _INLINE_ELEMENTS and value.dtype in (torch.float32, torch.float64, torch.int64):
                return head | {"items": each(value.detach().reshape(-1).tolist())}
            return head | {"data": self._attach(raw_bytes(value))}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
            head = {"$": "ndarray" if kind is np.ndarray else "generic", "dtype": value.dtype.str}
            return head | {"shape": list(value.shape), "data": self._attach_bytes(value.tobytes())}
        raise CheckpointError(
            f"Cannot save {where}, which is a {kind.__module__}.{kind.__qualname__}: checkpoints hold no pickles. Turn "
            "it into numbers, strings, bytes, dense tensors, NumPy arrays, or lists, tuples, sets and dicts of those."
        )

    def _attach(self, data: torch.Tensor) -> str:
        name = f"{self._prefix}/{len(self.attachments)}"
        self.attachments[name] = data
        return name

    def _attach_bytes(self, data: bytes) -> str:
        return self._attach(tensor_of(data))


def tensor_of(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), dtype=np.uint8))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


def decode(value: Any, attachment: Callable[[str], torch.Tensor]) -> Any:
    """Tensors come back on the CPU. What we did not encode raises ValueError, KeyError, TypeError or RuntimeError."""
    if isinstance(value, list):
        return [decode(item, attachment) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: decode(item, attachment) for key, item in value.items()}
    name, items = value["$"], decode(value.get("items"), attachment)
    if name in _SEQUENCES:
        return _SEQUENCES[name](items)
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(items))
    if name in _NAMESPACES:
        return _NAMESPACES[name](**dict(items))
    match name:
        case "deque":
            return deque(items, value["maxlen"])
        case "defaultdict":
            return defaultdict(_FACTORIES[value["factory"]], items)
        case "complex":
            return complex(*items)
        case "range":
            return range(*items)
        case "float":
            return float(value["text"])
        case "dtype":
            return dtype_named(value["text"])
        case "device":
            return torch.device(value["text"])
        case "Path":
            return Path(value["text"])
        case "bytes" | "bytearray":
            return (bytes if name == "bytes" else bytearray)(attachment(value["data"]).numpy())
        case "tensor":
            dtype = dtype_named(value["dtype"])
            if items is not None:
                return torch.tensor(items, dtype=dtype, device="cpu").reshape(value["shape"])
            tensor = torch.empty(value["shape"], dtype=dtype, device="cpu")
            raw_bytes(tensor).copy_(attachment(value["data"]))
            return tensor
        case "ndarray" | "generic":
            if np.dtype(value["dtype"]).hasobject:
                raise ValueError("an array of objects")
            array = np.ndarray(value["shape"], value["dtype"], bytearray(attachment(value["data"]).numpy()))
            return array if name == "ndarray" else array[()]
    raise ValueError(f"the unknown type {name!r}")
