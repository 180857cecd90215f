"""Runs a model one block at a time, whatever its blocks take and whatever its own code does between them.

Each time, the model's own forward pass runs from its start. The blocks that are done return what they returned before
without computing, and an exception ends the pass. So no argument of a block has to be understood, or even kept.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import DataError
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.patching import intercepted, with_weights
from shardwise.quant.calibrated.predictions import floats_in, logits_in
from shardwise.quant.targets import Target
from shardwise.torch_internals import tree_map_only

_SAMPLE = 4096  # values by which an output is recognized


class Enough(BaseException):
    """Ends a forward pass. A model's own `except Exception` lets it through."""


class Route:
    """How the first batch goes through the blocks."""

    def __init__(self, model: nn.Module, blocks: Mapping[str, nn.Module], batch: InputBatch) -> None:
        self.calls: Counter[nn.Module] = Counter()
        self._samples: dict[nn.Module, list[Tensor]] = {}
        with intercepted(blocks.values(), self._note):
            self.has_logits = logits_in(model, batch, batch.through(model)) is not None
        self.blocks = list(dict.fromkeys([*self.calls, *blocks.values()]))
        self._lists = {block: name.rpartition(".")[0] for name, block in blocks.items()}

    def _note(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.calls[block] += 1
        self._samples[block] = _sample(output := forward(*args, **kwargs))
        return output

    def is_output_of(self, block: nn.Module, output: Any) -> bool:
        ours, expected = _sample(output), self._samples.get(block)
        if expected is None or [each.shape for each in ours] != [each.shape for each in expected]:
            return False
        return all(torch.allclose(*pair, rtol=1e-4, equal_nan=True) for pair in zip(ours, expected, strict=True))

    def supersedes(self, block: nn.Module, earlier: nn.Module) -> bool:
        """The last output of another list of blocks may still be read, as an encoder's is."""
        return self._lists[block] == self._lists[earlier]


class Stream:
    """The batches on their way through the model, which computes with `weights` in place of its own."""

    def __init__(
        self, model: nn.Module, route: Route, batches: Sequence[InputBatch], weights: Mapping[Target, Tensor]
    ) -> None:
        self.route, self.batches, self._model, self._weights = route, batches, model, weights
        self._outputs: list[dict[nn.Module, Any]] = [{} for _ in batches]
        self._latest: list[list[nn.Module]] = [[] for _ in batches]  # the blocks whose outputs still have values
        self.remembers, self.batch = True, batches[0]  # the one that is being played

    def play(
        self, index: int, block: nn.Module, within: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Any:
        """Runs a batch until the block is done, and returns its output. None if it got no further than `Enough`."""
        self.batch, known, outputs = self.batches[index], self._outputs[index], []

        def recall(done: nn.Module, _: Any, /, *args: Any, **kwargs: Any) -> Any:
            return _copied(known[done]) if done in self._latest[index] else known[done]

        def run(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with within():
                outputs.append(forward(*args, **kwargs))
            if len(outputs) == self.route.calls[block]:
                raise Enough
            return outputs[-1]

        with with_weights(self._weights), intercepted(known, recall), intercepted([block], run), suppress(Enough):
            self.batch.through(self._model)
        return outputs[-1] if outputs else None

    def check(self, block: nn.Module) -> None:
        """With the model's own weights. Forgets all outputs if the block needs more than those that are kept."""
        if self.remembers and any(self._outputs):
            with suppress(DataError):
                if self.route.is_output_of(block, self.play(0, block)):
                    return
            self.forget()

    def forget(self) -> None:
        """From now on all earlier blocks are computed again, which is slow, but right for any model."""
        self.remembers = False
        for known in self._outputs:
            known.clear()

    def pass_through(self, block: nn.Module, always: bool = False) -> None:
        """Keeps the block's outputs for the later ones. Where they have no use, it runs only if told to `always`."""
        keeps = self.remembers and self.route.calls[block] == 1 and block is not self.route.blocks[-1]
        if not keeps and not always:
            return
        for index, (known, latest) in enumerate(zip(self._outputs, self._latest, strict=True)):
            if (output := self.play(index, block)) is not None and keeps:
                for earlier in [each for each in latest if self.route.supersedes(block, each)]:
                    known[earlier] = tree_map_only(Tensor, _placeholder, known[earlier])
                    latest.remove(earlier)
                known[block] = output
                latest.append(block)


def _copied(output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)


def _placeholder(tensor: Tensor) -> Tensor:
    """It takes no memory, and whatever is computed from it shows."""
    return tensor.new_full((), torch.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


def _sample(output: Any) -> list[Tensor]:
    return [each.flatten()[:: each.numel() // _SAMPLE | 1].clone() for each in floats_in(output)]
