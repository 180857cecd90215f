"""Changes to the user's model that last only as long as a `with` block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.quant.targets import Target
from shardwise.torch_internals import buffers_of, parameters_of, uncompiled

_ABSENT = object()


@contextmanager
def _replaced(changes: Iterable[tuple[dict[str, Any], str, Any]]) -> Iterator[None]:
    """Each is a dictionary, a key and its value for the time being."""
    before = []
    try:
        for holder, key, value in changes:
            before.append((holder, key, holder.get(key, _ABSENT)))
            holder[key] = value
        yield
    finally:
        for holder, key, value in reversed(before):
            if value is _ABSENT:
                del holder[key]
            else:
                holder[key] = value


def intercepted(modules: Iterable[nn.Module], call: Callable[..., Any]) -> AbstractContextManager[None]:
    """Their forward passes become `call(module, own_forward, *args, **kwargs)`."""
    return _replaced((vars(module), "forward", partial(call, module, module.forward)) for module in modules)


def with_weights(weights: Mapping[Target, Tensor]) -> AbstractContextManager[None]:
    return _replaced(
        (parameters_of(layer), target.attribute, weight)
        for target, weight in weights.items()
        for layer in target.layers
    )


def with_values(model: nn.Module, values: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """In place of the parameters of these names."""
    params = {name: model.get_parameter(name) for name in values}
    new = {id(param): values[name].to(param) for name, param in params.items()}
    holders = map(parameters_of, model.modules() if values else ())
    return _replaced([(held, key, new[id(each)]) for held in holders for key, each in held.items() if id(each) in new])


def with_constants(model: nn.Module) -> AbstractContextManager[None]:
    """No parameter takes a gradient, and all may be saved for a backward pass."""
    constants = {
        id(each): each.detach().clone() if each.is_inference() else each.detach()
        for each in (*model.parameters(), *model.buffers())
        if each.requires_grad or each.is_inference()
    }
    holders = [holder for module in model.modules() for holder in (parameters_of(module), buffers_of(module))]
    return _replaced(
        [(held, key, constants[id(each)]) for held in holders for key, each in held.items() if id(each) in constants]
    )


@contextmanager
def undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model runs in evaluation mode and through its layers' own Python code. The random state is put back."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_replaced((vars(module), "training", False) for module in model.modules()))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)  # it reads the weights and calls no layer
        stack.enter_context(uncompiled())
        yield
