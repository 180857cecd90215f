"""What stays in fp32 when a model is cast to 16 bits. Training, exports and inference all ask here."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from shardwise.materialize.twin import named_tensors, plain_name, twin_tensors
from shardwise.policy.tree import dotted
from shardwise.torch_internals import buffers_of

_LISTS = {
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
    torch.float16: ("_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"),
}
_ROTARY_TABLE = re.compile(r"(\b|_)(rope|rotary)(\b|_)|(\b|_)freqs?(_\w*)?$", re.IGNORECASE)


def cast_dtypes(model: nn.Module, dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """The dtype of each parameter and buffer, under each of its names, once the model is cast to `dtype`.

    Looks at no values, and is not collective.
    """
    kept = kept_in_float32(model, dtype)
    dtypes = {}
    for name, tensor in named_tensors(model):
        if name in kept:
            dtypes[name] = torch.promote_types(tensor.dtype, torch.float32)
        else:
            dtypes[name] = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
    return dtypes


def kept_in_float32(model: nn.Module, dtype: torch.dtype | None) -> set[str]:
    """The names of the parameters and buffers that a cast to `dtype` must not narrow. A tie has all its names."""
    if dtype is None or dtype not in _LISTS:
        return set()
    floating = {name: tensor for name, tensor in named_tensors(model) if tensor.is_floating_point()}
    wide = {name for name, tensor in floating.items() if tensor.dtype.itemsize > 2}
    kept = {name for name, _ in model.named_buffers() if name in wide and _ROTARY_TABLE.search(name)}
    kept |= set(_listed(model, dtype)) | set(own_wide_buffers(model))
    # transformers makes some in fp32 whatever the dtype, and in a model that was built in fp32 nothing marks them.
    kept |= {name for name, twin in twin_tensors(model, wide - kept, dtype).items() if twin.dtype == torch.float32}
    first_names: dict[int, str] = {}
    return {name for name, tensor in floating.items() if first_names.setdefault(id(tensor), name) in kept}


def own_wide_buffers(model: nn.Module) -> Iterator[str]:
    """The fp32 buffers of the user's own layers that stay so: counters, statistics, a router's bias.

    A matrix is cast along with the weights, as one that multiplies activations must be, unless those have 16 bits
    already and it is wide on purpose. Layers of torch and transformers want their buffers as their weights are.
    """
    for prefix, module in model.named_modules():
        if not buffers_of(module) or any(_is_library_layer(kind) for kind in type(module).__mro__):
            continue
        for name, buffer in module.named_buffers(prefix, recurse=False):
            is_vector = sum(size > 1 for size in buffer.shape) < 2
            is_wide = buffer.is_floating_point() and buffer.dtype.itemsize > 2
            if is_wide and not _ROTARY_TABLE.search(name) and (is_vector or _is_narrow(model)):
                yield name


def _is_library_layer(kind: type) -> bool:
    is_container = kind in (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
    return not is_container and kind.__module__.startswith(("torch.", "transformers.models."))


def _is_narrow(model: nn.Module) -> bool:
    return sum(p.numel() * (1 if p.dtype.itemsize <= 2 else -1) for p in model.parameters()) > 0


def _listed(model: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    """Patterns hold for names within the module that lists them: T5's "wo" is not the "wo" in "network"."""
    for prefix, module in model.named_modules():
        # Not `getattr`, which a wrapper passes on to the model inside it.
        lists = [vars(module).get(key, getattr(type(module), key, None)) for key in _LISTS[dtype]]
        if patterns := [pattern.replace("*", ".*") for each in lists for pattern in each or ()]:
            for name, _ in named_tensors(module):
                if re.search("|".join(patterns), plain_name(name)):
                    yield dotted(prefix, name)
