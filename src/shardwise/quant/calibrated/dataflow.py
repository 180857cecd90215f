"""Finds the order in which a block's matrices are rounded, by watching one batch go through it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.quant.calibrated.patching import intercepted
from shardwise.quant.targets import Target
from shardwise.torch_internals import tensors_in, version_of

SUMS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)


@dataclass(frozen=True, eq=False)
class Readers:
    """Matrices that have the same inputs, and so the same Hessian. Or the stacks of one layer of experts."""

    targets: list[Target]
    calls: int = 0  # of each, for the first batch
    is_aligned: bool = False  # it reads all tokens. An expert's may be others once the router is rounded
    is_added: bool = False  # the one matrix's output goes into a sum and nowhere else: the residual stream, mostly

    @property
    def layers(self) -> tuple[nn.Module, ...]:
        """Those whose calls show the inputs."""
        return self.targets[0].layers

    @property
    def are_experts(self) -> bool:
        return bool(self.targets[0].experts)


Stage = list[Readers]  # none of which depends on another


def input_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else next(iter(kwargs.values()))


class Tracer(TorchFunctionMode):
    """A tensor's level is the number of matrices on the longest way to it. Tensors are kept, so ids are unique."""

    def __init__(self, block: nn.Module, targets: Sequence[Target]) -> None:
        super().__init__()
        self._block, self._followers = block, defaultdict[tuple[nn.Module, ...], list[Target]](list)
        for target in targets:
            self._followers[target.layers].append(target)  # a layer of experts has several
        self.targets = {layer: held[0] for layers, held in self._followers.items() for layer in layers}
        self.inputs: dict[Target, list[tuple[Tensor, int]]] = defaultdict(list)
        self.levels: dict[Target, int] = {}
        self.uses: dict[Target, list[bool]] = defaultdict(list)  # of its output: whether each is a sum
        self.lengths: set[int] = set()  # how many vectors the block's arguments have
        self._levels: dict[int, tuple[Tensor, int]] = {}
        self._makers: dict[int, Target] = {}
        self._is_inside = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with intercepted(self.targets, self.layer), intercepted([self._block], self.block):
            yield

    def stages(self) -> list[Stage]:
        """Matrices that the batch did not reach come last."""
        sharing, stages = defaultdict[Any, list[Target]](list), defaultdict(list)
        for target, calls in self.inputs.items():
            key = target if target.experts else tuple((id(each), version) for each, version in calls)
            sharing[key] += self._followers[target.layers]
        for group in sharing.values():
            first, inputs = group[0], [each for each, _ in self.inputs[group[0]]]
            is_aligned = bool(first.experts) or all(each.shape[:-1].numel() in self.lengths for each in inputs)
            is_added = len(group) == len(inputs) == 1 and self.uses[first] == [True] and not first.experts
            stages[self.levels[first]].append(Readers(group, len(inputs), is_aligned, is_added and is_aligned))
        unseen = [Readers(held) for held in self._followers.values() if held[0] not in self.inputs]
        return [stages[level] for level in sorted(stages)] + ([unseen] if unseen else [])

    def block(self, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.lengths |= {each.shape[:-1].numel() for each in tensors_in((args, kwargs)) if each.is_floating_point()}
        self._is_inside = True
        with self:
            output = forward(*args, **kwargs)
        self._is_inside = False
        self._note_uses(tensors_in(output), False)
        return output

    def layer(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_inside:  # another block shares the weight
            return forward(*args, **kwargs)
        target, input = self.targets[layer], input_of(args, kwargs)
        self.inputs[target].append((input, version_of(input)))
        self.levels[target] = level = max(self._level([input]), self.levels.get(target, 0))
        if isinstance(output := forward(*args, **kwargs), Tensor):
            self._levels[id(output)] = output, level + 1
            if output.shape == (*input.shape[:-1], target.shape[0]):
                self._makers[id(output)] = target
        return output

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(args[0] if func is Tensor.__setitem__ else result)
        level = self._level(inputs)
        self._levels |= {id(each): (each, level) for each in outputs}
        if func in SUMS and not kwargs and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
            self._note_uses(inputs, True)
            self._makers.pop(id(result), None)  # a sum in place: the tensor is that output no more
        elif outputs:  # dropout and casts often hand their input on, untouched
            self._note_uses([each for each in inputs if each is not result or version_of(each)], False)
        return result

    def _level(self, tensors: Sequence[Tensor]) -> int:
        return max((self._levels[id(each)][1] for each in tensors if id(each) in self._levels), default=0)

    def _note_uses(self, tensors: Sequence[Tensor], is_sum: bool) -> None:
        for each in tensors:
            if id(each) in self._makers:
                self.uses[self._makers[id(each)]].append(is_sum)
