"""Runs a model one block at a time, whatever its blocks take and whatever its own code does between them.

Each time, the model's own forward pass runs from its start. The blocks that are done return what they returned before
without computing, and an exception ends the pass. So no argument of a block has to be understood, or even kept.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.formats import Packed
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.patching import intercepted, with_values, with_weights
from shardwise.quant.calibrated.predictions import floats_in, logits_in
from shardwise.quant.calibrated.streaming import Pager
from shardwise.quant.targets import Target
from shardwise.torch_internals import tree_map_only

_SAMPLE = 4096  # values by which an output is recognized


class Enough(BaseException):
    """Ends a forward pass. A model's own `except Exception` lets it through."""


class Route:
    """How the first batch goes through the blocks."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        batch: InputBatch,
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        self.calls: Counter[nn.Module] = Counter()
        self.replayed: set[nn.Module] = set()  # the blocks that need no more than the outputs that a stream keeps
        self._samples: dict[nn.Module, list[Tensor]] = {}
        with intercepted(blocks.values(), partial(self._note, advance)):
            logits = logits_in(model, batch, batch.through(model))
        self.has_logits = logits is not None
        self._samples.setdefault(model, _sample(logits))
        self.blocks = list(dict.fromkeys([*self.calls, *blocks.values()]))
        self.last = next(reversed(self.calls), None)
        self._lists = {block: name.rpartition(".")[0] for name, block in blocks.items()}

    def _note(
        self, advance: Callable[[], None], block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self.calls[block] += 1
        self._samples[block] = _sample(output := forward(*args, **kwargs))
        if self.calls[block] == 1:
            advance()
        return output

    def reaches_list_of(self, block: nn.Module) -> bool:
        return any(self.supersedes(block, other) for other in self.calls)

    def is_output_of(self, block: nn.Module, output: Any) -> bool:
        ours, expected = _sample(output), self._samples.get(block)
        if expected is None or [each.shape for each in ours] != [each.shape for each in expected]:
            return False
        return all(torch.allclose(*pair, rtol=1e-4, equal_nan=True) for pair in zip(ours, expected, strict=True))

    def supersedes(self, block: nn.Module, earlier: nn.Module) -> bool:
        """The last output of another list of blocks may still be read, as an encoder's is."""
        return self._lists[block] == self._lists[earlier]


class StandIns:
    """The matrices that are rounded so far, in place of the model's own. Those of a paged block are paged too."""

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        rounded: Mapping[Target, Packed],
        pager: Pager,
        floats: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`floats` are new values for other parameters, by name."""
        self._model, self._rounded, self._floats, homes = model, rounded, floats or {}, pager.homes
        self._targets: dict[nn.Module | None, list[Target]] = defaultdict(list)
        for target in targets:
            self._targets[homes.get(id(target.param))].append(target)
        self._made: dict[nn.Module | None, dict[Target, Tensor]] = {None: {}}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        paged = [block for block in self._targets if block is not None]
        with with_weights(self._of(None)), with_values(self._model, self._floats), intercepted(paged, self._run):
            yield

    def _run(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with with_weights(self._of(block)):
            return forward(*args, **kwargs)

    def _of(self, block: nn.Module | None) -> dict[Target, Tensor]:
        if block not in self._made:
            self._made = {None: self._made[None], block: {}}
        made = self._made[block]
        for target in self._targets[block]:
            if target not in made and target in self._rounded:
                made[target] = target.weight_of(self._rounded[target].map(partial(_moved, target.param.device)))
        return made


class Stream:
    """The batches on their way through the model, which computes with any `weights` in place of its own."""

    def __init__(
        self, model: nn.Module, route: Route, batches: Sequence[InputBatch], pager: Pager, weights: StandIns | None
    ) -> None:
        self.route, self.batches, self._model, self._pager = route, batches, model, pager
        self._in_place = nullcontext if weights is None else weights.in_place
        self._outputs: list[dict[nn.Module, Any]] = [{} for _ in batches]
        self._latest: list[list[nn.Module]] = [[] for _ in batches]  # the blocks whose outputs still have values
        # What each block wrote into dictionaries among its keywords, such as keys and values that later ones share.
        self._notes: list[dict[nn.Module, dict[str, dict[Any, Any]]]] = [{} for _ in batches]
        self.remembers, self.index = True, 0  # of the batch that is being played

    def play(
        self, index: int, block: nn.Module, within: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Any:
        """Runs a batch until the block is done, and returns its output. None if it got no further than `Enough`."""
        outputs = []

        def run(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            before = {name: dict(each) for name, each in kwargs.items() if isinstance(each, MutableMapping)}
            with within():
                outputs.append(forward(*args, **kwargs))
            self._notes[index][block] = {
                name: {key: value for key, value in kwargs[name].items() if held.get(key) is not value}
                for name, held in before.items()
            }
            if len(outputs) == self.route.calls[block]:
                raise Enough
            return outputs[-1]

        with self._replaying(index), intercepted([block], run), suppress(Enough):
            self.batches[index].through(self._model)
        self._pager.load(block)  # a batch that skips it goes on through the later ones
        return outputs[-1] if outputs else None

    def logits(self, index: int) -> Tensor | None:
        with self._replaying(index):
            return logits_in(self._model, self.batches[index], self.batches[index].through(self._model))

    @contextmanager
    def _replaying(self, index: int) -> Iterator[None]:
        self.index, known = index, self._outputs[index]

        def recall(done: nn.Module, _: Any, /, *args: Any, **kwargs: Any) -> Any:
            for name, written in self._notes[index][done].items():
                kwargs[name].update(written)
            return _copied(known[done]) if done in self._latest[index] else known[done]

        with self._in_place(), intercepted(known, recall):
            yield

    def forget(self) -> None:
        """From now on all earlier blocks are computed again, which is slow, but right for any model."""
        self.remembers = False
        for known in (*self._outputs, *self._notes):
            known.clear()

    def pass_through(self, block: nn.Module, always: bool = False) -> None:
        """Keeps the block's outputs for the later ones. Where they have no use, it runs only if told to `always`."""
        for index in range(len(self.batches)) if always or self._keeps(block) else ():
            self.keep(index, block, self.play(index, block))

    def keep(self, index: int, block: nn.Module, output: Any) -> None:
        if output is None or not self._keeps(block):
            return
        known, latest = self._outputs[index], self._latest[index]
        for earlier in [each for each in latest if self.route.supersedes(block, each)]:
            known[earlier] = tree_map_only(Tensor, _placeholder, known[earlier])
            latest.remove(earlier)
        known[block] = output
        latest.append(block)

    def _keeps(self, block: nn.Module) -> bool:
        return self.remembers and self.route.calls[block] == 1 and block is not self.route.last


def _moved(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.to(device)


def _copied(output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)


def _placeholder(tensor: Tensor) -> Tensor:
    """It takes no memory, and whatever is computed from it shows."""
    return tensor.new_full((), torch.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


def _sample(output: Any) -> list[Tensor]:
    return [each.flatten()[:: each.numel() // _SAMPLE | 1].clone() for each in floats_in(output)]
