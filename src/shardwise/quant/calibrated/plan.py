"""What one batch shows of a model: the order of its blocks, which can be replayed, and the stages within each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

from torch import Tensor, nn

from shardwise.errors import DataError
from shardwise.quant.calibrated.batches import InputBatch
from shardwise.quant.calibrated.dataflow import Stage, Tracer
from shardwise.quant.calibrated.predictions import is_causal
from shardwise.quant.calibrated.stream import Route, StandIns, Stream
from shardwise.quant.calibrated.streaming import Pager
from shardwise.quant.targets import Target

_SHORT = 48  # tokens

Steps = Callable[..., Callable[[], None]]  # takes a stage, its steps and any that are done; gives what counts one


def by_block(blocks: Sequence[nn.Module], targets: Sequence[Target]) -> dict[nn.Module, list[Target]]:
    """A matrix that several blocks share belongs to the first."""
    homes = {module: index for index, block in reversed(list(enumerate(blocks))) for module in block.modules()}
    owned: dict[nn.Module, list[Target]] = {block: [] for block in blocks}
    for target in targets:
        owned[blocks[min(homes[layer] for layer in target.layers)]].append(target)
    return owned


def is_multiplied(target: Target) -> bool:
    """An embedding has no inputs to correlate."""
    return not any(isinstance(layer, nn.Embedding) for layer in target.layers)


class BlockOrder:
    """Takes two forward passes of the first batch. The pager must be running."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Mapping[str, nn.Module],
        targets: Sequence[Target],
        batches: Sequence[InputBatch],
        pager: Pager | None = None,
        steps: Steps = lambda *_: lambda: None,
    ) -> None:
        self.model, self.pager = model, pager or Pager()
        # Every rank traces, so a few tokens save much time. They will do if each matrix reads them all, and once.
        if (short := batches[0].shortened(_SHORT)) is not None and is_causal(model):
            with suppress(DataError):
                self._trace_all(short, blocks, targets, batches, steps)
                found = (readers for stages in self.stages.values() for stage in stages for readers in stage)
                if all(readers.is_aligned and readers.calls == 1 for readers in found):
                    return
        self._trace_all(batches[0], blocks, targets, batches, steps)

    def _trace_all(
        self,
        batch: InputBatch,
        blocks: Mapping[str, nn.Module],
        targets: Sequence[Target],
        batches: Sequence[InputBatch],
        steps: Steps,
    ) -> None:
        advance = steps("Tracing the model", 2 * len(blocks))
        with self.pager.pinning():
            self.route = route = Route(self.model, blocks, batch, advance)
        self.targets = by_block(route.blocks, targets)
        # Text reaches no block of an image tower. Any other block that the first batch missed, another may reach.
        are_alike = len({(len(each.args), *sorted(each.kwargs)) for each in batches}) == 1
        self.blocks = [block for block in route.blocks if not are_alike or route.reaches_list_of(block)]
        self.stages: dict[nn.Module, list[Stage]] = {block: [] for block in route.blocks}
        stream = self.stream([batch])
        for block in route.blocks:
            if block in self.blocks:
                self.stages[block] = self._trace(stream, block, list(filter(is_multiplied, self.targets[block])))
            for _ in range(1 if route.calls[block] else 2):
                advance()
        self.scores_by_blocks = bool(self.pager.homes) and stream.remembers and self._ends_alike(stream)

    def stream(self, batches: Sequence[InputBatch], weights: StandIns | None = None) -> Stream:
        return Stream(self.model, self.route, batches, self.pager, weights)

    def walk(self, *streams: Stream, blocks: Sequence[nn.Module] | None = None) -> Iterator[nn.Module]:
        """Each block, with its weights in memory. The caller passes the streams through it."""
        for block in self.blocks if blocks is None else blocks:
            self.pager.load(block)
            for stream in streams if block in self.blocks and block not in self.route.replayed else ():
                stream.forget()
            yield block

    def _trace(self, stream: Stream, block: nn.Module, targets: Sequence[Target]) -> list[Stage]:
        """The stream forgets if the block needs more than the outputs that are kept."""
        tracer, output = Tracer(block, targets), None
        if not self.route.calls[block]:
            return tracer.stages()
        self.pager.load(block)
        if stream.remembers:
            with tracer.watching(), suppress(DataError):
                output = stream.play(0, block)
            if self.route.is_output_of(block, output) or (output is not None and block is self.route.blocks[0]):
                self.route.replayed.add(block)
                stream.keep(0, block, output)
                return tracer.stages()
            stream.forget()
        with (tracer := Tracer(block, targets)).watching():
            if targets:
                stream.play(0, block)
        return tracer.stages()

    def _ends_alike(self, stream: Stream) -> bool:
        logits: Tensor | None = None
        with suppress(DataError):
            logits = stream.logits(0)
        return logits is not None and self.route.is_output_of(self.model, logits)
