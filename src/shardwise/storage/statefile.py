"""A file that holds a model's state, alone or among other things, as training scripts write it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise.errors import ModelError
from shardwise.storage.inert import Foreign, TensorView
from shardwise.storage.safetensors import SafetensorsReader
from shardwise.storage.torchfile import StoredTensor, TorchFile

_STATE_KEYS = ("module", "model")
_DEEPEST = 32


class StateFile:
    """`tensors` has the state, its nested dictionaries flattened into dotted names. `entries` has the rest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: Mapping[Any, Any] = {}
        self.extra_states: dict[str, Any] = {}  # those that are no tensors, as they were unpickled
        if path.suffix == ".safetensors":
            with SafetensorsReader(path) as reader:
                self.tensors = {name: StoredTensor(path, s, reader.extent(name)) for name, s in reader.specs.items()}
            return
        self._file = file = TorchFile(path)
        state = _as_mapping(file.content)
        if state is None:
            raise ModelError(f"{path} is not a state_dict. Name only files that hold the model's weights.")
        keys = [key for key in _STATE_KEYS if _as_mapping(state.get(key))]
        if len(keys) > 1:
            raise ModelError(f'{path} has both "module" and "model". Save the weights under only one of them.')
        if keys:
            self.entries, state = state, _as_mapping(state[keys[0]]) or {}
        else:
            self.entries = {key: value for key, value in state.items() if not isinstance(value, TensorView)}
        self.tensors = {name: file.locate(view) for name, view in self._flattened(state, "", 0)}
        if not self.tensors:
            raise ModelError(f"{path} holds no dense tensors. Name only files that hold the model's weights.")

    def read_extra_state(self, key: str) -> Any:
        def made(value: Any, depth: int) -> Any:
            if isinstance(value, Foreign) or depth > _DEEPEST:
                raise ModelError(
                    f"{key} in {self.path} holds objects that loading could run code for. Load it yourself, or have "
                    "get_extra_state return only tensors, numbers, strings, lists and dictionaries."
                )
            if isinstance(value, TensorView):
                return self._file.locate(value).read()
            if isinstance(value, dict):
                return type(value)({name: made(each, depth + 1) for name, each in value.items()})
            return type(value)(made(each, depth + 1) for each in value) if type(value) in (list, tuple) else value

        return made(self.extra_states[key], 0)

    def _flattened(self, state: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, TensorView]]:
        if depth > _DEEPEST:
            raise ModelError(f"{self.path} has a dictionary that contains itself. Save the state_dict() alone.")
        for key, value in state.items():
            if isinstance(value, TensorView):
                yield f"{prefix}{key}", value
            elif str(key).rpartition(".")[2] == "_extra_state":
                self.extra_states[f"{prefix}{key}"] = value
            elif (inner := _as_mapping(value)) is not None:
                yield from self._flattened(inner, f"{prefix}{key}.", depth + 1)


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    value = value.items if isinstance(value, Foreign) else value
    return value if isinstance(value, Mapping) else None
