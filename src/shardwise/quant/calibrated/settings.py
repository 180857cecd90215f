"""What is asked for, and all that can be refused before the work begins."""

import logging
import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn

from shardwise.config import did_you_mean
from shardwise.errors import ConfigError, DataError, ModelError, UsageError
from shardwise.formats import LARGEST_SCALE
from shardwise.nn.frozen import is_in_training_engine, is_injected
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.parallel.tensor_parallel import check_not_split
from shardwise.quant.calibrated.budget import Budget
from shardwise.quant.restrictions import Restrict, Restrictions
from shardwise.quant.targets import Target

METHODS = ("curvature", "rtn")
LEAST_TOKENS = 64


@dataclass(frozen=True)
class QuantizeSettings:
    bits: float = 4.5
    method: str = "curvature"
    restrict: Restrict = lambda model, targets: Restrictions()
    embedding_bits: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.bits, bool) or not isinstance(self.bits, Real) or not 0 < self.bits < math.inf:
            raise ConfigError(f"bits is {self.bits!r}. Give the mean bits a weight with its scales, such as 4.5.")
        if self.method not in METHODS:
            advice = did_you_mean(str(self.method), METHODS)
            raise ConfigError(f"The method is {self.method!r}, and not {' or '.join(map(repr, METHODS))}. {advice}")
        if (width := self.embedding_bits) is not None and (type(width) is not int or not 2 <= width <= 8):
            raise ConfigError(f"embedding_bits is {self.embedding_bits!r}. Use a whole number from 2 to 8.")


def check(model: nn.Module, settings: QuantizeSettings, tokens: int | None = None) -> Budget:
    """Needs no weights, so the model may be on meta. `tokens` is the amount of calibration, if that is known."""
    _check_untouched(model)
    budget = Budget(model, float(settings.bits), settings.restrict, settings.embedding_bits, settings.method == "rtn")
    if tokens is not None:
        check_amount(settings, tokens)
    return budget


def check_amount(settings: QuantizeSettings, tokens: int) -> None:
    if settings.method != "rtn" and tokens < LEAST_TOKENS:
        raise DataError(
            f"The calibration has {tokens} tokens, which is too little: it takes at least {LEAST_TOKENS}, and about "
            'ten thousand are good. Give more text, or use the method "rtn", which needs none.'
        )


def warn_of_little(budget: Budget, tokens: int) -> None:
    if tokens < (widest := max(target.shape[1] for target in budget.options)):
        message = "The calibration has %d tokens, fewer than a matrix's %d inputs. More would give a better model."
        logging.getLogger("shardwise").warning(message, tokens, widest)


def check_values(model: nn.Module, budget: Budget) -> None:
    if empty := [name for name, each in (*model.named_parameters(), *model.named_buffers()) if each.is_meta]:
        raise ModelError(f"{empty[0]} is on the meta device and has no values. Load the model's weights first.")
    for target in (*budget.options, *budget.outer):
        check_weight(target)


def check_weight(target: Target) -> None:
    weight = target.param
    if type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__ or weight.layout != torch.strided:
        raise ModelError(f"{target.name} is a {type(weight).__name__}. Give the model's plain weights in floats.")
    if not sum(abs(float(each)) for each in weight.detach().aminmax()) < LARGEST_SCALE:
        raise ModelError(f"{target.name} holds NaN, infinity or values beyond float16's. Use a sound checkpoint.")


def _check_untouched(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"quantize takes a torch.nn.Module, not a {type(model).__name__}. Load the model first, or for a hub id "
            "or a folder run `shardwise quantize`."
        )
    if any(isinstance(param, QuantizedWeight) for param in model.parameters()):
        raise UsageError("This model is quantized already, and its errors would add up. Start from the one in floats.")
    if is_injected(model):
        raise UsageError("This model has been through init_inference. Quantize it first, and then call that.")
    if is_in_training_engine(model):
        raise UsageError(
            "This model belongs to a training engine. Call engine.export(folder), and quantize what that writes."
        )
    if lazy := [name for name, param in model.named_parameters() if nn.parameter.is_lazy(param)]:
        raise ModelError(f"The shape of {lazy[0]} is not known yet. Run the model once.")
    check_not_split(model)
