"""`shardwise.quantize`, for a model that is in memory."""

import os
from functools import partial
from typing import Any

from torch import nn

from shardwise.export.output import QuantizedOutput, check_format, restrictions_for
from shardwise.export.sources.packed import from_packed
from shardwise.models import companions_of
from shardwise.quant.calibrated import QuantizeSettings, check, run
from shardwise.quant.calibrated.settings import check_values
from shardwise.quant.report import QuantizationReport


def quantize(
    model: nn.Module,
    bits: float = 4.5,
    calibration: Any = None,
    *,
    method: str = "curvature",
    format: str = "shardwise",
    embedding_bits: int | None = None,
    evaluation: Any = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> QuantizationReport:
    """Packs the model's matrices in place, with no training, and returns a report to print.

    `bits` is the most bits a weight, as a mean over the blocks' matrices with their scales. The embedding and the
    output layer get codes of `embedding_bits`: by default 8, and for GGUF what is as good a bargain as the blocks'.
    `calibration` is an iterable of batches that the model can be called with: tensors, dictionaries or tuples. About
    ten thousand tokens are good. `method="rtn"` needs none: it rounds to nearest, at one width.
    Perplexity and KL are measured on `evaluation`, or else on some batches that are held out of the calibration.
    `format` ("gguf", "compressed-tensors") keeps to the widths that it can hold, and `out` is where to write it.
    That may hold an earlier result from the same weights; anything else there is replaced only with `overwrite`.
    """
    settings = QuantizeSettings(bits, method, partial(restrictions_for, format), embedding_bits)
    check_format(format)
    if out is None:
        return run(model, settings, calibration, evaluation=evaluation)
    output = QuantizedOutput(out, format, overwrite)
    check_values(model, check(model, settings))
    output, companions = output.of(model), companions_of(model)
    output.check_model(model, companions)
    report = run(model, settings, calibration, evaluation=evaluation)
    output.write(from_packed(model), companions)
    return report
