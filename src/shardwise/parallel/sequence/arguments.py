"""A block's arguments: which of them have something for each token, and along which dimension."""

import inspect
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor, nn

from shardwise.torch_internals import tensors_in, tree_map_only

_TOKEN_DIMS = {
    "position_embeddings": -2,
    "position_ids": -1,
    "cache_position": -1,
    "per_layer_input": 1,
    "input_ids": 1,
}
# These stay whole, for attention or for the loss.
_OF_THE_ROW = ("mask", "labels", "cu_seq", "seq_idx", "position_bias")


class BlockCall:
    def __init__(self, names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._positional = [*names, *map(str, range(len(args)))][: len(args)]
        self.given = dict(zip(self._positional, args, strict=True)) | kwargs
        self._first = next(iter([*self._positional, *names, ""]))
        self.hidden: Any = self.given.get(self._first)

    @staticmethod
    def names_of(block: nn.Module) -> list[str]:
        parameters = list(inspect.signature(type(block).forward).parameters.values())[1:]
        return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]

    @property
    def kind(self) -> tuple[str, ...]:
        return tuple(name for name, value in self.given.items() if value is not None)

    def stranger(self) -> str | None:
        """An argument that may have something for each token, in a way that we do not know."""
        length = self.hidden.shape[1]
        for name, value in self.given.items():
            dim = _token_dim(name)
            for tensor in () if name == self._first or any(part in name for part in _OF_THE_ROW) else tensors_in(value):
                if length in tensor.shape if dim is None else not _has_tokens(tensor, dim, length):
                    return name
        return None

    def mapped(
        self, hidden: Tensor, by_token: Callable[[Tensor, int], Tensor], whole: Callable[[Tensor], Tensor]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments for a call on other tokens. A table in which blocks leave things for others is left out."""

        def changed(name: str, value: Any) -> Any:
            if name == self._first:
                return hidden
            dim = _token_dim(name)
            if dim is None and isinstance(value, MutableMapping):
                return _Sealed() if "mask" not in name else value
            return tree_map_only(Tensor, lambda each: whole(each) if dim is None else by_token(each, dim), value)

        given = {name: changed(name, value) for name, value in self.given.items()}
        return tuple(given.pop(name) for name in self._positional), given


class _Sealed(dict[Any, Any]):
    """Empty, and stays so. A block that shares its keys and values with another fails its trial, and runs whole."""

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("it leaves its keys and values for a later block")


def _token_dim(name: str) -> int | None:
    return next((dim for start, dim in _TOKEN_DIMS.items() if name.startswith(start)), None)


def _has_tokens(tensor: Tensor, dim: int, length: int) -> bool:
    return -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == length
