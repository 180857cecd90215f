"""A number that changes when a tensor's bytes do."""

import torch
from xxhash import xxh3_64_intdigest

_BLOCK = 1 << 22  # bounds the twin's temporaries


def digest(values: torch.Tensor) -> int:
    data = values.detach().contiguous().view(-1)
    data = data.as_strided((len(data),), (1,)).view(torch.uint8)  # a single element may carry any stride
    return xxh3_64_intdigest(data.numpy().data) if data.is_cpu else digest_on_device(data)


def digest_on_device(data: torch.Tensor) -> int:
    """Of bytes, with no copy to the host: their sum, each weighed by an odd number that depends on its place."""
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    words = data.view(torch.int16) if len(data) % 2 == 0 == data.storage_offset() % 2 else data
    for number, block in enumerate(words.split(_BLOCK)):
        places = torch.arange(number * _BLOCK, number * _BLOCK + len(block), device=data.device)
        weights = places.add_(1).mul_(0x1E3779B97F4A7C15)
        total += weights.bitwise_xor_(weights >> 29).bitwise_or_(1).mul_(block).sum()
    return int(total)
