"""Keeps a decoder in step with a model that may change, as by an adapter, a cast or a hook."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.infer.decoding import Decoder
from shardwise.infer.group import ServingGroup
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.policy import Policy
from shardwise.policy.tree import base_layer
from shardwise.torch_internals import buffers_of, children_of, forward_hooks, parameters_of, version_of

_ROUTING = ("top_k", "norm_topk_prob", "num_group", "topk_group")
_SWITCHES = ("training", "forward", "updates", "_disable_adapters", *_ROUTING)


class CurrentDecoder:
    """Constructing it does nothing. Call `get` once for each generation: it looks at every module."""

    def __init__(
        self, kind: type[Decoder], model: nn.Module, policy: Policy | None = None, group: ServingGroup | None = None
    ) -> None:
        self._kind, self._model, self._policy, self._group = kind, model, policy, group
        self._built_from: list[Any] | None = None
        self._decoder: Decoder | str = ""
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must not point into the original's weights."""
        return type(self), (self._kind, self._model, self._policy, self._group)

    def get(self) -> Decoder | str:
        """The decoder of the model as it is now, or why there is none. It is the same object until the model changes.

        Collective over the group, inside its `together`.
        """
        with self._lock:
            group, is_stale = self._group, self._built_from is None or self._built_from != list(self._state())
            if group is not None and group.size > 1:
                is_stale = not group.same(is_stale) or is_stale
            if is_stale:
                self._built_from, self._decoder = None, ""  # frees its graphs, and weights that the model has let go of
                self._decoder = self._kind.build(self._model, self._policy, group)
                self._built_from = list(self._state())
            if not isinstance(self._decoder, str) and self._decoder.fault is not None:
                self._decoder = self._decoder.fault
            return self._decoder

    def _state(self) -> Iterator[Any]:
        yield forward_hooks(None)
        settings = getattr(getattr(self._model, "config", None), "__dict__", {})
        yield {name: value for name, value in settings.items() if isinstance(value, int | float | str)}
        yield from map(_state_of, self._model.modules())


def _state_of(module: nn.Module) -> list[Any]:
    """Compares unequal once anything has changed that the decoder read from this module."""
    own = vars(module)
    state: list[Any] = [type(module), *forward_hooks(module), *map(own.get, _SWITCHES)]
    state += [value for value in own.values() if type(value) is float]  # such as an attention's scaling
    for name, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
        if isinstance(tensor, QuantizedWeight):
            state.append(tensor.matrix)
        elif tensor is not None and type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
            state += tensor.data_ptr(), tensor.dtype, version_of(tensor)
            if _is_copied(name, tensor):
                state.append(_digest(tensor))
    if "base_layer" in children_of(module):
        state.append(repr([own.get(name) for name in ("_active_adapter", "merged_adapters", "scaling")]))
        state += map(_digest, _copied_factors(module))
    return state


def _digest(tensor: Tensor) -> int:
    """Of a tensor that the decoder copies, since an edit through `.data` changes no version."""
    return hash(tensor.detach().float().numpy(force=True).tobytes())


def _copied_factors(wrapper: nn.Module) -> list[Tensor]:
    """The decoder transposes an embedding's adapter, joins several, and pads one whose cut lies inside a group."""
    layer, active = base_layer(wrapper), vars(wrapper).get("_active_adapter")
    weight = parameters_of(layer).get("weight")
    is_padded = isinstance(weight, QuantizedWeight) and weight.matrix.own is not None
    if not (isinstance(layer, nn.Embedding) or is_padded or (isinstance(active, list) and len(active) > 1)):
        return []
    return [param for name, param in wrapper.named_parameters() if name.startswith("lora_") and param.is_cpu]


def _is_copied(name: str, tensor: Tensor) -> bool:
    """The decoder reads biases, norms and frequencies as contiguous fp32."""
    is_vector = (tensor.dim() == 1 or name.endswith("_bias")) and tensor.is_cpu and tensor.is_floating_point()
    return is_vector and (tensor.dtype != torch.float32 or not tensor.is_contiguous())
