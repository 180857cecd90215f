"""Compares a model that a policy has split with the original, layer by layer, in one process."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.comm.threads import run_as_threads
from shardwise.errors import ConfigError, UsageError
from shardwise.parallel.tensor_parallel import TensorParallel, check_not_split
from shardwise.policy import Policy, find_blocks, make_plan
from shardwise.policy.plan import Plan
from shardwise.torch_internals import tensors_in, tree_map_only

_TOLERANCE = 1e-3  # relative, in norm: far above rounding, and far below the effect of one misplaced head


def check_policy(
    model: nn.Module,
    inputs: Any,
    policy: Policy | None = None,
    tensor_size: int = 2,
    *,
    injection_policy: Mapping[Any, Any] | None = None,
) -> None:
    """Raises a `ConfigError` that names the first layer whose output or gradient changes when `model` is split.

    `inputs` is a dict of keyword arguments, a tuple of arguments, or one argument. The check runs on copies, in eval
    mode, with the ranks as threads: it needs no launcher and leaves `model` as it is.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"check_policy takes a torch.nn.Module, not {type(model).__name__}.")
    check_not_split(model)
    if tensor_size == 1:
        raise ConfigError("One rank splits nothing, so there is nothing to check. Give a tensor_size of 2 or more.")
    if any(param.is_meta for param in model.parameters()):
        raise UsageError("check_policy needs real weights, not meta ones. A small, randomly initialized model will do.")
    plan = make_plan(model, tensor_size, policy, injection_policy)
    watched = {*find_blocks(model, policy), *_ends_of(plan)}
    with torch.compiler.set_stance("force_eager"):
        whole, dtype, expected = _reference(model, inputs, watched)
        _refuse_unreached(plan, expected)
        runs = run_as_threads(tensor_size, functools.partial(_run_split, whole, dtype, plan, inputs, watched))
    for rank, run in enumerate(runs):
        if (difference := next(_differences(expected, run, plan), None)) is not None:
            raise ConfigError(f"Split over {tensor_size} ranks, the model differs on rank {rank}. {difference}")


@dataclass
class _Run:
    outputs: list[tuple[str, Tensor]] = field(default_factory=list)  # in the order in which the layers finish
    gradients: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))  # by layer, by name
    started: list[str] = field(default_factory=list)
    running: list[str] = field(default_factory=list)


def _ends_of(plan: Plan) -> Iterator[str]:
    """The split layers whose output should be whole."""
    yield from (region.row.name for region in plan.regions)
    yield from (projection.name for projection in (*plan.gathering, *plan.scattering))
    yield from (name for vocabulary in plan.vocabularies for name in (*vocabulary.embeddings, *vocabulary.heads))


def _refuse_unreached(plan: Plan, run: _Run) -> None:
    started = set(run.started)
    if plan.regions and started.isdisjoint(region.row.name for region in plan.regions):
        raise ConfigError(
            f"These inputs never call '{plan.regions[0].row.name}', or any other attention or MLP that is split, so "
            "there is nothing to compare. Give inputs that do."
        )


def _copy(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    """New parameters, all trainable, that share their memory with the model's where the dtype allows."""
    with torch.inference_mode(False):
        memo: dict[int, Any] = {
            id(param): nn.Parameter(param.detach().to(dtype, copy=param.is_inference()))
            for param in model.parameters()
            if param.is_floating_point()
        }
        return copy.deepcopy(model, memo).to(dtype).eval()


def _reference(model: nn.Module, inputs: Any, watched: set[str]) -> tuple[nn.Module, torch.dtype, _Run]:
    """In float64, so that rounding is no excuse, unless the model's code insists on float32."""
    failure: Exception | None = None
    for dtype in (torch.float64, torch.float32):
        whole = _copy(model, dtype)
        try:
            (run,) = run_as_threads(1, functools.partial(_run_split, whole, dtype, Plan(1), inputs, watched))
        except ConfigError as error:
            failure = error
            continue
        gradients = [gradient for layer in run.gradients.values() for gradient in layer.values()]
        if not any(tensor.isnan().any() for tensor in (*(output for _, output in run.outputs), *gradients)):
            return whole, dtype, run
        failure = None
    problem = "it gives NaN" if failure is None else repr(failure.__cause__)
    raise ConfigError(f"The model fails on these inputs even when it is not split: {problem}") from failure


def _run_split(whole: nn.Module, dtype: torch.dtype, plan: Plan, inputs: Any, watched: set[str], group: Group) -> _Run:
    model, run = _copy(whole, dtype), _Run()
    split = TensorParallel(model, plan, group)
    for param in model.parameters():
        if (cut := split.cut_of(param)) is not None:
            param.data = group.local_part(param.data, cut, cut.dim)
    split.install()
    for name, module in model.named_modules():
        module.register_forward_pre_hook(functools.partial(_start, run, name))
        module.register_forward_hook(functools.partial(_finish, run, name, name in watched))
    try:
        _backward(run, _call(model, inputs, dtype))
    except Exception as error:
        place = f"'{run.running[-1]}'" if run.running and run.running[-1] else "the model's own code or its backward"
        raise ConfigError(
            f"Split over {group.size} ranks, the model fails in {place}: {error!r}. If that code knows its sizes by "
            "attributes such as num_heads, list them in the policy's attributes."
        ) from error
    for name, param in model.named_parameters():
        if param.requires_grad:
            gradient, cut = torch.zeros_like(param) if param.grad is None else param.grad, split.cut_of(param)
            layer, _, attribute = name.rpartition(".")
            run.gradients[layer][attribute] = gradient if cut is None else group.all_gather(gradient, cut, cut.dim)
    return run


def _start(run: _Run, name: str, *_: Any) -> None:
    run.started.append(name)
    run.running.append(name)


def _finish(run: _Run, name: str, is_watched: bool, module: nn.Module, args: Any, output: Any) -> None:
    run.running.pop()
    if is_watched:  # what follows a block's first result, such as attention weights, may well be by head
        run.outputs += [(name, tensor.detach().clone()) for tensor in _floats(output)[:1]]


def _floats(value: Any) -> list[Tensor]:
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    return [each for each in tensors_in(value) if each.is_floating_point()]


def _call(model: nn.Module, inputs: Any, dtype: torch.dtype) -> Any:
    def fresh(tensor: Tensor) -> Tensor:
        return tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    if isinstance(inputs, Mapping):
        return model(**copy.deepcopy(tree_map_only(Tensor, fresh, dict(inputs))))
    return model(*copy.deepcopy(tree_map_only(Tensor, fresh, inputs if isinstance(inputs, tuple) else (inputs,))))


def _backward(run: _Run, output: Any) -> None:
    """Of a random mix of all results, so that no loss is needed."""
    results = [tensor for tensor in _floats(output) if tensor.requires_grad]
    if not results:
        raise TypeError("it returns no tensor that depends on its weights")
    run.outputs += [("", tensor.detach().clone()) for tensor in results]
    generator = torch.Generator().manual_seed(0)
    torch.autograd.backward(results, [torch.randn(each.shape, generator=generator).to(each) for each in results])


def _mismatch(expected: Tensor, found: Tensor, scale: float | None = None) -> str | None:
    if expected.shape != found.shape:
        return f"has the shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    finite = expected.isfinite()
    error, size = float((found - expected)[finite].norm()), float(expected[finite].norm())
    limit = _TOLERANCE * (size if scale is None else scale)
    return None if error <= limit else f"is off by {error:.3g}, where its norm is {size:.3g}"


def _differences(expected: _Run, found: _Run, plan: Plan) -> Iterator[str]:
    columns = {region.row.name: [column.name for column in region.columns] for region in plan.regions}
    end = ("nothing more", torch.empty(0))
    for (name, wanted), (found_name, output) in zip_longest(expected.outputs, found.outputs, fillvalue=end):
        if name != found_name:
            yield f"It runs {found_name!r} where the original runs {name!r}."
        elif mismatch := _mismatch(wanted, output):
            subject = f"The first layer that differs is '{name}': its output" if name else "The model's own result"
            advice = f" Check the layout and sizes that the policy gives {columns[name]}." if name in columns else ""
            yield f"{subject} {mismatch}.{advice}"
    # Some gradients are zero but for rounding, as a key's bias, so each is measured against its whole layer's.
    norms = {layer: max(float(each.norm()) for each in found.values()) for layer, found in expected.gradients.items()}
    floor = _TOLERANCE**2 * max(norms.values())
    order = {name: index for index, name in enumerate(expected.started)}
    for layer in sorted(norms, key=lambda name: -order.get(name, -1)):
        for attribute, wanted in expected.gradients[layer].items():
            if mismatch := _mismatch(wanted, found.gradients[layer][attribute], max(norms[layer], floor)):
                yield (
                    f"The outputs agree, but in backward the first layer that differs is '{layer}': the gradient of "
                    f"its {attribute} {mismatch}. A weight that sees only a rank's own heads belongs in the policy's "
                    "head_norms or head_parameters."
                )
