"""A policy or a subclass may not tell all that a model does, so a new decoder is compared with the model itself."""

from __future__ import annotations

import threading
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.formats import Format
from shardwise.infer.cpu_decoder.layers import Declined
from shardwise.infer.cpu_decoder.reading import Reading
from shardwise.infer.group import ServingGroup

_PLACES = (0.011, 0.23, 0.007, 0.41, 0.09, 0.019)  # of the tokens, as shares of the vocabulary
# How far the logits may differ, as a share of their spread. Both sides round, and many layers amplify that.
_IN_FP32, _WITH_FP16_CACHE, _WITH_COARSE_ACTIVATIONS = 2e-3, 0.02, 0.15
_COARSE_BITS = 4  # up to here, products round their activations to 8 bits


def reference_logits(model: nn.Module, reading: Reading, group: ServingGroup | None) -> tuple[list[int], Tensor]:
    """A few tokens and the model's logits for them, which must be exactly what its output layer gave."""
    tokens = [(int(place * reading.vocabulary) + index) % reading.vocabulary for index, place in enumerate(_PLACES)]
    tokens, thread = tokens[: reading.context], threading.get_ident()
    products: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Tensor) -> None:
        if threading.get_ident() == thread:
            products.append(output.clone())

    together = nullcontext() if group is None else group.together("trying the model")
    try:
        with together, reading.head.register_forward_hook(keep), torch.no_grad(), torch.autocast("cpu", enabled=False):
            output = model(torch.tensor([tokens], device="cpu"))
    except Exception as error:
        if group is not None:
            raise
        raise Declined(f"a call with token ids alone raises {type(error).__name__}: {error}") from None
    logits = output[0] if isinstance(output, tuple) and not hasattr(output, "logits") else output
    logits = getattr(logits, "logits", logits)
    if not isinstance(logits, Tensor) or len(products) != 1 or logits.shape[:-1] != (1, len(tokens)):
        raise Declined("it does not return logits for each token")
    if not logits.isfinite().all():
        raise Declined("its logits are not finite")
    if not torch.equal(logits, products[0].to(logits.dtype)):
        raise Declined("it changes its logits after the output layer")
    return tokens, logits[0]


def compare(ours: Tensor, expected: Tensor, reading: Reading) -> None:
    limit = _IN_FP32 if reading.formats == {torch.float32} else _WITH_FP16_CACHE
    if expected.dtype != torch.float32 or any(map(_is_coarse, reading.formats)):
        limit = _WITH_COARSE_ACTIVATIONS
    error = float(torch.stack([_error(*rows) for rows in zip(ours, expected, strict=True)]).quantile(0.5))
    if not error <= limit:
        raise Declined(f"it computes something that its policy does not describe (logits differ by {error:.1%})")


def _is_coarse(format: Format | torch.dtype) -> bool:
    return format.bits <= _COARSE_BITS if isinstance(format, Format) else format != torch.float32


def _error(ours: Tensor, expected: Tensor) -> Tensor:
    """Leaves out what rounding the logits themselves explains: some models add a thousand to all of them."""
    rounding = torch.finfo(expected.dtype).eps / 2 * expected.float().abs().mean()
    expected = expected.float()
    return ((ours - expected).std(correction=0) - rounding).clamp(min=0) / expected.std(correction=0).clamp(min=1e-30)
