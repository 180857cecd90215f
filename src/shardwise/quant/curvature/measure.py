"""`shardwise.curvature`: checks the request, computes the loss once, and runs the estimators on it."""

import difflib
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
import xxhash
from torch import Tensor, nn

from shardwise.errors import ConfigError, UsageError
from shardwise.policy import find_blocks
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.curvature.fisher import draw_labels, fisher_sample
from shardwise.quant.curvature.hessian import Hessian
from shardwise.quant.curvature.hutchinson import Mean, mean_eigenvalues, samples
from shardwise.quant.curvature.lanczos import Top, top_eigenvalue
from shardwise.quant.curvature.modes import left_as_found, twice_differentiable
from shardwise.quant.curvature.weights import Holder, LogicalParam, refuse_sharded

MEASURES = ("hessian", "fisher")
_FISHER_DRAWS = 4


@runtime_checkable
class WeightOwner(Protocol):
    def _weight_holder(self) -> Holder: ...


@dataclass(frozen=True)
class BlockCurvature:
    """Of the Hessian or the Fisher matrix over one block's trainable weights. What was not asked for is None."""

    top_eigenvalue: float | None  # of largest magnitude, with its sign
    mean_eigenvalue: float | None  # the trace over `size`
    converged: bool | None  # whether `top_eigenvalue` met the tolerance
    standard_error: float | None  # of `mean_eigenvalue`
    products: int  # spent on `top_eigenvalue`
    probes: int  # behind `mean_eigenvalue`; each is one product for all blocks together
    size: int  # trainable elements; 0 for a frozen block


def curvature(
    model: nn.Module,
    loss_fn: Callable[[Any], Any],
    blocks: Iterable[str] | None = None,
    tol: float = 1e-2,
    max_iter: int = 100,
    *,
    measure: str = "hessian",
    top: bool | None = None,
    mean: bool = True,
    probes: int | None = None,
    seed: int = 0,
) -> dict[str, BlockCurvature]:
    """The top and the mean eigenvalue of the Hessian of `loss_fn(model)`, for each block.

    `model` may be an engine. Then the call is collective, and the loss is the mean over the data ranks. `blocks` are
    module names. Each estimate stops at the relative tolerance `tol`, or after `max_iter` products; `probes` fixes
    their number for the mean. `top=False` gives the cheap ranking alone.

    With `measure="fisher"`, `loss_fn` returns the logits of the real tokens, and the result is the mean eigenvalue of
    the Fisher matrix, from 4 `probes` by default. That predicts far better what rounding a block will cost.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"curvature needs a torch.nn.Module or an engine, not {type(model).__name__}.")
    module: Any = model
    if isinstance(model, WeightOwner):
        holder, module = model._weight_holder(), module.module
    else:
        refuse_sharded(model, "Pass the engine itself, on every rank.")
        holder = Holder(model)
    with holder.together("curvature"), torch.inference_mode(False), torch.enable_grad():
        top = _wants_top(measure, top)
        _check_request(loss_fn, tol, max_iter, top, mean, probes, seed)
        members = {name: holder.weights_of(block) for name, block in _choose(module, blocks).items()}
        if not any(members.values()):
            raise UsageError("Every weight of these blocks is frozen. Call requires_grad_() on those to measure.")
        names = {name: [weight.name for weight in weights] for name, weights in members.items()}
        settings = f"{measure}, tol={tol}, max_iter={max_iter}, top={top}, mean={mean}, probes={probes}, seed={seed}"
        holder.agree(f"curvature({settings}) of the weights {xxhash.xxh32_hexdigest(repr(names).encode())}")
        with left_as_found(module):
            with twice_differentiable(module):
                result = loss_fn(model)
            means, tops = dict[str, Mean](), dict[str, Top]()
            if measure == "fisher":
                estimates = _fisher_samples(holder, module, _checked_logits(result), members, seed)
                means = mean_eigenvalues(estimates, members, None, probes or min(max_iter, _FISHER_DRAWS))
            else:
                with Hessian(holder, [(_checked(result), 1.0)], members.values(), seed) as hessian:
                    if mean:
                        estimates = samples(hessian, members)
                        means = mean_eigenvalues(estimates, members, None if probes else tol, probes or max_iter)
                    for name, weights in members.items() if top else ():
                        tops[name] = top_eigenvalue(hessian.block(weights), tol, max_iter)
    sizes = {name: sum(math.prod(each.logical_shape) for each in weights) for name, weights in members.items()}
    return {name: _result(tops.get(name), means.get(name), size) for name, size in sizes.items()}


def _fisher_samples(
    holder: Holder, model: nn.Module, logits: Tensor, blocks: Mapping[str, Sequence[LogicalParam]], seed: int
) -> Iterator[dict[str, float]]:
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {holder.data_rank}".encode()))
    while True:
        draw = draw_labels(model, InputBatch("loss_fn", (), {}), {"logits": logits}, generator)
        yield fisher_sample(holder, [draw], {name: weights for name, weights in blocks.items() if weights})


def _wants_top(measure: Any, top: bool | None) -> bool:
    if measure not in MEASURES:
        raise ConfigError(f"measure is {measure!r}. Give {' or '.join(map(repr, MEASURES))}.")
    if top and measure == "fisher":
        raise ConfigError("The Fisher measure gives only the mean eigenvalue. Leave top out.")
    return measure == "hessian" if top is None else top


def _result(top: Top | None, mean: Mean | None, size: int) -> BlockCurvature:
    value, converged, products = top or (None, None, 0)
    average, error, probes = mean or (None, None, 0)
    return BlockCurvature(value, average, converged, error, products, probes, size)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} is {value!r}. Give a whole number of at least {least}.")


def check_amount(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ConfigError(f"{name} is {value!r}. Give a finite number that is not negative.")


def _check_request(loss_fn: Any, tol: Any, max_iter: Any, top: bool, mean: bool, probes: Any, seed: Any) -> None:
    if not callable(loss_fn):
        raise ConfigError(
            f"loss_fn is a {type(loss_fn).__name__}. Give a function, such as `lambda model: model(**batch).loss`."
        )
    check_amount("tol", tol)
    check_count("max_iter", max_iter)
    check_count("seed", seed, least=0)
    if not top and not mean:
        raise ConfigError("With top=False and mean=False there is nothing to measure. Leave one of them on.")
    if probes is not None:
        check_count("probes", probes)
        if not mean:
            raise ConfigError("probes is for the mean eigenvalue, but mean=False. Leave one of them out.")


def default_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The model's blocks. Without any, its children that have weights, or else the model as one block."""
    children = {name: child for name, child in model.named_children() if any(True for _ in child.parameters())}
    return find_blocks(model) or children or {"": model}


def _choose(model: nn.Module, names: Any) -> dict[str, nn.Module]:
    if names is None:
        return default_blocks(model)
    names = list(names) if isinstance(names, Iterable) and not isinstance(names, str | nn.Module) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"blocks must be a list of module names, such as {list(default_blocks(model))[:2]}.")
    return {name: module_named(model, name) for name in names}


def module_named(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        close = difflib.get_close_matches(name, [known for known, _ in model.named_modules()], 1)
        advice = f"Did you mean {close[0]!r}?" if close else "See model.named_modules()."
        raise ConfigError(f"{type(model).__name__} has no module {name!r}. {advice}") from None


def _checked_logits(logits: Any) -> Tensor:
    if not isinstance(logits, Tensor) or logits.dim() < 2 or not logits.is_floating_point():
        raise UsageError(
            "For the Fisher measure loss_fn must return the logits, [..., classes], and not a loss. Give one such as "
            "`lambda model: model(**batch).logits[mask]`."
        )
    if not logits.requires_grad:
        raise UsageError("loss_fn returned logits with no graph. Compute them without no_grad or detach.")
    return logits


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        given = f"{loss.dtype} of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise UsageError(
            f"loss_fn must return the loss as a tensor of one number, not {given}. Pass labels, or take the mean."
        )
    if not loss.requires_grad:
        raise UsageError("loss_fn returned a loss with no graph. Compute it from the model, without no_grad or detach.")
    return loss
