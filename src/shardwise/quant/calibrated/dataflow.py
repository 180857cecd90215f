"""Finds the order in which a block's matrices are rounded, by watching one batch go through it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.quant.calibrated.patching import intercepted
from shardwise.quant.calibrated.stream import Stream
from shardwise.quant.targets import Target
from shardwise.torch_internals import tensors_in, version_of

SUMS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)


@dataclass(frozen=True, eq=False)
class Readers:
    """Matrices that have the same inputs, and so the same Hessian."""

    targets: list[Target]
    calls: int = 0  # of each, for the first batch
    is_aligned: bool = False  # it reads all tokens. An expert's may be others once the router is rounded
    is_added: bool = False  # the one matrix's output goes into a sum and nowhere else: the residual stream, mostly


Stage = list[Readers]  # none of which depends on another


def walk(stream: Stream, targets: Sequence[Target]) -> Iterator[tuple[nn.Module, list[Stage]]]:
    """Each block with its stages. The stream has the model's own weights, and the caller passes it through each."""
    for block in stream.route.blocks:
        inside = set(block.modules())
        own = [target for target in targets if not inside.isdisjoint(target.layers)]
        targets = [target for target in targets if target not in own]
        stream.check(block)
        yield block, _stages(stream, block, own) if own else []


def _stages(stream: Stream, block: nn.Module, targets: Sequence[Target]) -> list[Stage]:
    """Matrices that the first batch does not reach come last."""
    tracer = _Tracer(targets)
    with intercepted(tracer.targets, tracer.layer), intercepted([block], tracer.block):
        stream.play(0, block)
    sharing, stages = defaultdict(list), defaultdict(list)
    for target, calls in tracer.inputs.items():
        sharing[tuple((id(each), version) for each, version in calls)].append(target)
    for group in sharing.values():
        inputs = [each for each, _ in tracer.inputs[group[0]]]
        is_aligned = all(each.shape[:-1].numel() in tracer.lengths for each in inputs)
        is_added = len(group) == len(inputs) == 1 and tracer.uses[group[0]] == [True]
        stages[tracer.levels[group[0]]].append(Readers(group, len(inputs), is_aligned, is_added and is_aligned))
    unseen = [Readers([target]) for target in targets if target not in tracer.inputs]
    return [stages[level] for level in sorted(stages)] + ([unseen] if unseen else [])


def input_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else next(iter(kwargs.values()))


class _Tracer(TorchFunctionMode):
    """A tensor's level is the number of matrices on the longest way to it. Tensors are kept, so ids are unique."""

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__()
        self.targets = {layer: target for target in targets for layer in target.layers}
        self.inputs: dict[Target, list[tuple[Tensor, int]]] = defaultdict(list)
        self.levels: dict[Target, int] = {}
        self.uses: dict[Target, list[bool]] = defaultdict(list)  # of its output: whether each is a sum
        self.lengths: set[int] = set()  # how many vectors the block's arguments have
        self._levels: dict[int, tuple[Tensor, int]] = {}
        self._makers: dict[int, Target] = {}
        self._is_inside = False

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
