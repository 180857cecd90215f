"""Whole copies of sharded tensors, kept equal to their sources for as long as a script can see them."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor

from shardwise.comm import Mesh
from shardwise.errors import UsageError
from shardwise.kernels.digest import digest
from shardwise.torch_internals import in_backward, outside_transforms, storage_address, storage_users
from shardwise.train.zero.access.sources import GradientSource, TensorSource, WeightSource
from shardwise.train.zero.all_gather import AllGatherBuffers, UnshardedUnit
from shardwise.train.zero.params import ShardedParam, Unit

_RECENT = 4  # mirrors that are looked at when another opens: a loop over the parameters leaves only its last behind


@contextmanager
def _on_plain_memory() -> Iterator[None]:
    """Gathering is no part of the model, so selective checkpointing and `torch.func` must not see it."""
    with outside_transforms(), torch.inference_mode(False), torch.no_grad():
        yield


class UnitGatherer(Protocol):
    """Stage 3, whose buffers serve as the mirrors of weights that tensor parallelism has not cut."""

    cache: AllGatherBuffers

    @property
    def in_pass(self) -> bool: ...

    def gather(self, unit: Unit) -> UnshardedUnit: ...

    def cut_of(self, sharded: ShardedParam) -> Tensor: ...

    def keep_in_step(self) -> None: ...

    def saving(self) -> AbstractContextManager[None]: ...


@dataclass(eq=False)
class Mirror:
    source: TensorSource
    tensor: Tensor
    stale: bool = False  # the source has changed since
    pins: int = 0  # open blocks of `GatheredParameters`, in which ranks may act alone
    operations: int = 0  # under way on it
    exposed: bool = False  # it may have been changed unseen, as through numpy

    @property
    def address(self) -> int:
        return storage_address(self.tensor)


class Mirrors:
    """Constructing it is collective."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._number = mesh, mesh.lockstep.register(self._answer_all)
        self.stage3: UnitGatherer | None = None
        self.sources: weakref.WeakValueDictionary[str, TensorSource] = weakref.WeakValueDictionary()  # by key
        self._open: dict[TensorSource, Mirror] = {}
        self._at_address: Counter[int] = Counter()
        self._request: tuple[str, str] | None = None  # the key of a source, and the method that all ranks call on it
        self._answer: Tensor | None = None

    @property
    def in_pass(self) -> bool:
        return in_backward() or (self.stage3 is not None and self.stage3.in_pass)

    def of(self, source: TensorSource) -> Mirror | None:
        return self._open.get(source)

    def is_pinned(self, source: TensorSource) -> bool:
        return source in self._open and self._open[source].pins > 0

    def saving(self) -> AbstractContextManager[None]:
        return nullcontext() if self.stage3 is None else self.stage3.saving()

    def open(self, source: TensorSource) -> Mirror:
        """Its mirror, up to date. The other ranks help from any shardwise call."""
        mirror, stage3 = self._open.get(source), self.stage3
        by_unit = isinstance(source, WeightSource) and source.sharded.layout.cut is None
        if mirror is not None:
            self.refresh(mirror)
            if stage3 is not None and by_unit and not mirror.pins:
                stage3.keep_in_step()
            return mirror
        self._close_unused(list(islice(reversed(self._open.values()), _RECENT)))
        if stage3 is not None and by_unit:
            return self.add(source, stage3.gather(source.sharded.unit).wholes[source.sharded])
        return self.add(source, self.ask(source, "gather"))

    def add(self, source: TensorSource, whole: Tensor, exposed: bool = False) -> Mirror:
        """Makes `whole`, which has the source's values, its mirror."""
        with _on_plain_memory():
            mirror = self._open[source] = Mirror(source, whole.data, exposed=exposed)
        self._at_address[mirror.address] += 1
        return mirror

    def refresh(self, mirror: Mirror) -> None:
        if mirror.stale:
            self.fill(mirror, self.ask(mirror.source, "gather"))

    def fill(self, mirror: Mirror, values: Tensor) -> None:
        with _on_plain_memory():
            mirror.tensor.copy_(values)
        mirror.stale = False

    def let_go(self, mirror: Mirror) -> None:
        """After an operation. The mirror stays if that left a tensor on its memory."""
        self._close_unused([mirror])
        mirror.exposed = True

    def edited(self, mirror: Mirror) -> None:
        """An operation has changed it. Until all ranks have done so, one that lags still reads the old values."""
        if mirror.pins:
            return
        source, together = mirror.source, not self.in_pass
        with _on_plain_memory():
            if together:
                self._agree_on_edit(mirror)
            source.adopt(mirror.tensor)
            if together and isinstance(source, WeightSource):  # each rank may have drawn other random values
                mirror.tensor.data.copy_(source.gather())

    def discard_edits(self, mirror: Mirror) -> None:
        mirror.stale = True
        if self.stage3 is not None:
            self.stage3.cache.give_up(mirror.source.sharded)

    def assign(self, source: WeightSource, values: Tensor) -> None:
        """`p.data = values`. They become the weight's memory, and what was read before keeps the old values."""
        old = self._open.get(source)
        with _on_plain_memory():
            if not values.is_contiguous() or values.is_inference() or self._is_anothers(source, values):
                values = values.clone(memory_format=torch.contiguous_format)
        self.forget(source)
        if self.stage3 is not None:
            self.stage3.cache.give_up(source.sharded)
        mirror = self.add(source, values, exposed=True)  # the script may still hold them
        mirror.pins = 0 if old is None else old.pins
        mirror.operations += 1
        try:
            self.edited(mirror)
        finally:
            mirror.operations -= 1

    def keep_edits(self, sources: Iterable[TensorSource] | None = None, pinned: bool = False) -> None:
        """Adopts what may have changed unseen in these mirrors, or in all, and closes those that nobody can see."""
        if not self._open:
            return
        mirrors = list(self._open.values()) if sources is None else list(filter(None, map(self._open.get, sources)))
        self._close_unused(mirrors)
        for mirror in mirrors:
            if self._open.get(mirror.source) is mirror and not mirror.operations and (pinned or not mirror.pins):
                self._adopt_unseen(mirror)

    def outdate(self, sources: Iterable[TensorSource]) -> list[Mirror]:
        """Their shards have changed. Returns their mirrors, which are brought up to date when they are next used."""
        mirrors = list(filter(None, map(self._open.get, sources))) if self._open else []
        for mirror in mirrors:
            mirror.stale = True
        return mirrors

    def forget(self, source: TensorSource) -> None:
        """Tensors on its mirror's memory are on their own from now on."""
        if (mirror := self._open.pop(source, None)) is not None:
            self._at_address[mirror.address] -= 1
            if not self._at_address[mirror.address]:
                del self._at_address[mirror.address]

    def ask(self, source: TensorSource, method: str) -> Tensor:
        """Has all ranks call a collective method of the source. Only a sum that is still open needs them all to ask."""
        with _on_plain_memory():
            if source.is_local:
                return getattr(source, method)()
            answer = self._ask(source, method)
            if answer is None:
                source.make_ready(f"reading {source.name}")
                answer = self._ask(source, method)
        if answer is None:
            raise UsageError(f"Cannot read {source.name}: other ranks no longer have their parts. Keep it on all.")
        return answer

    def _answer_all(self, _: int) -> None:
        share = self._mesh.lockstep.share
        requests = list(dict.fromkeys(tuple(request) for request in share(self._request) if request))
        sources = [self.sources.get(key) for key, _ in requests]
        ready = zip(*share([source is not None and source.is_ready() for source in sources]), strict=True)
        with _on_plain_memory():
            for request, source, is_ready in zip(requests, sources, map(all, ready), strict=True):
                answer = getattr(source, request[1])() if is_ready else None
                if request == self._request:
                    self._answer = answer

    def _ask(self, source: TensorSource, method: str) -> Tensor | None:
        self._request = source.key, method
        try:
            self._mesh.lockstep.gather(self._number)
            return self._answer
        finally:
            self._request = self._answer = None

    def _agree_on_edit(self, mirror: Mirror) -> None:
        source = mirror.source
        values = f" to values with the checksum {digest(mirror.tensor) % 2**32:08x}" if source.needs_equal_edits else ""
        try:
            source.make_ready(f"an edit of {source.name}{values}")
        except BaseException:
            self.discard_edits(mirror)
            raise

    def _adopt_unseen(self, mirror: Mirror) -> None:
        source = mirror.source
        if mirror.exposed and not mirror.stale and (not isinstance(source, GradientSource) or source.is_ready()):
            with _on_plain_memory():
                source.adopt(mirror.tensor)

    def _close_unused(self, mirrors: list[Mirror]) -> None:
        idle = (each for each in mirrors if self._open.get(each.source) is each and not (each.pins or each.operations))
        # All are judged first: one that is closed, and still listed, would pass for a script's view of its buffer.
        for mirror in [each for each in idle if not self._is_seen(each)]:
            self._adopt_unseen(mirror)
            self.forget(mirror.source)

    def _is_seen(self, mirror: Mirror) -> bool:
        """Whether any tensor but the engine's own lies on its memory."""
        gathered = self._buffer_at(mirror.address)
        if gathered is not None:
            tensors = gathered.users - len(gathered.wholes)
        else:
            storage = mirror.tensor.untyped_storage()  # which is one more user itself
            tensors = storage_users(storage) - 1
        return tensors > self._at_address[mirror.address]

    def _buffer_at(self, address: int) -> UnshardedUnit | None:
        return None if self.stage3 is None else self.stage3.cache.holding(address)

    def _is_anothers(self, source: WeightSource, values: Tensor) -> bool:
        """Whether this memory is, or was gathered as, another tensor of the engine."""
        gathered = self._buffer_at(storage_address(values))
        if gathered is not None:
            return (
                source.sharded not in gathered.wholes or gathered.wholes[source.sharded].data_ptr() != values.data_ptr()
            )
        return any(mirror.tensor.data_ptr() == values.data_ptr() for mirror in self._open.values())
