"""From what a pickle held to ordinary values: containers, numbers, text and tensors."""

import re
from argparse import Namespace
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from shardwise.storage.inert import Foreign, Storage, TensorView
from shardwise.storage.torchfile import TorchFile

_NAMESPACES = {"argparse.Namespace": Namespace, "types.SimpleNamespace": SimpleNamespace}
_NUMPY_BUILDER = re.compile(r"numpy\._?core\.multiarray\.(scalar|_reconstruct)")
_NUMPY_NUMBER = re.compile(r"b1|[iu][1248]|f[248]")


class Plain:
    """An object of any other class becomes `{"class", "arguments", "state"}`, and is noted in `foreign`."""

    def __init__(self, file: TorchFile) -> None:
        self._file = file
        self._done: dict[int, tuple[Any, Any]] = {}  # with the value itself, so that its id is not used again
        self.foreign: set[str] = set()

    def __call__(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, None  # what a value that holds itself finds
            self._done[id(value)] = value, self._convert(value)
        return self._done[id(value)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, TensorView):
            return self._file.locate(value).read()
        if isinstance(value, Storage):
            return None
        if isinstance(value, dict):
            items = {self._key(key): self(item) for key, item in value.items()}
            return Counter(items) if isinstance(value, Counter) else items
        if isinstance(value, set | frozenset):
            return {self._key(item) for item in value}
        if isinstance(value, list | tuple):
            return type(value)(map(self, value))
        if isinstance(value, Foreign):
            if (numbers := _from_numpy(value)) is not None:
                return numbers
            if value.kind in _NAMESPACES:
                return _NAMESPACES[value.kind](**self(value.attributes))
            if re.fullmatch(r"pathlib\.(_local\.)?PosixPath", value.kind):
                return Path(*value.arguments)
            self.foreign.add(value.kind)
            state = self(value.items or value.state)
            return {"class": value.kind, "arguments": list(map(self, value.arguments)), "state": state}
        return getattr(value, "kind", None) if callable(value) else value  # a class or a function is only named

    def _key(self, key: Any) -> Any:
        converted = self(key)
        try:
            hash(converted)
        except TypeError:
            return repr(converted)
        return converted


def _from_numpy(value: Foreign) -> Any:
    """Arrays and scalars of numbers are only bytes, and common in a client's state: a best loss, a generator."""
    match = _NUMPY_BUILDER.fullmatch(value.kind)
    if match is None:
        return None
    scalar = match[1] == "scalar"
    shape, dtype, fortran, content = ((), value.arguments[0], False, value.arguments[1]) if scalar else value.state[1:]
    if not _NUMPY_NUMBER.fullmatch(dtype.arguments[0]):
        return None
    array = np.frombuffer(content, dtype.state[1] + dtype.arguments[0]).reshape(shape, order="F" if fortran else "C")
    return array.item() if scalar else array.copy()
