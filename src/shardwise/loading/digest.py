"""What tells one model's files from another's."""

import json

import torch
import xxhash

from shardwise.layout import Box
from shardwise.loading.stored import open_adapter_files, open_stored
from shardwise.models import ModelSource

_SAMPLE = 1024  # elements at each end of a tensor
_INCIDENTAL = ("transformers_version", "_name_or_path", "peft_version", "base_model_name_or_path", "revision")


def digest_of(source: ModelSource, weights: bool = True) -> str:
    """Of the config and both ends of every tensor: it tells fine-tunes apart without reading the whole model."""
    if (adapter := source.adapter) is None:
        settings = {key: value for key, value in (source.config_content() or {}).items() if key not in _INCIDENTAL[:2]}
    else:
        settings = {key: value for key, value in adapter.options.items() if key not in _INCIDENTAL}
        settings |= {"base": digest_of(adapter.base), "base_bits": adapter.base_rounding and adapter.base_rounding.bits}
    digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
    if not weights:
        return digest.hexdigest()
    with open_stored(source) if adapter is None else open_adapter_files(adapter) as files:
        for name, (shape, dtype) in sorted(files.specs.items()):
            digest.update(ascii((name, shape)).encode())
            if 0 in shape:
                continue
            first = Box.whole([*(1 for _ in shape[:-1]), *(min(size, _SAMPLE) for size in shape[-1:])])
            for box in first, Box(tuple(map(int.__sub__, shape, first.stop)), shape):
                files.read_into(name, box, sample := torch.empty(box.shape, dtype=dtype))
                digest.update(sample.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
