"""Which of an engine's shards live away from the device, and where."""

import functools
import logging
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from shardwise.comm import Mesh
from shardwise.comm.buffers import Spec, sizes_of, zeros_back_to_back
from shardwise.config import Config, Offload
from shardwise.storage.scratch import ScratchFile, whole_blocks
from shardwise.train.offload import swapper as swapping
from shardwise.train.offload.stores import Store
from shardwise.train.offload.swap import Access, Swap
from shardwise.train.offload.swapper import AsyncSwapper
from shardwise.train.offload.tensor import Offloaded, zeros_in
from shardwise.train.zero.params import ShardedParam, Unit
from shardwise.train.zero.specs import gradient_specs, master_specs, moment_specs, working_specs

logger = logging.getLogger("shardwise")


class Offloader:
    """A store that is None stands for the device. So on CPU ranks, offload to the host is no offload at all."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self._mesh, self._whole_weights = mesh, config.stage < 3
        self._pin = config.offload_optimizer.pin_memory and config.offload_param.pin_memory
        self.weights = self._store(config.offload_param)
        self.state = self._store(config.offload_optimizer)  # the optimizer's, and the master weights
        self.gradients = self._store(config.offload_optimizer)  # apart, since no save reads them
        self.on_demand: Store | None = None  # between `offload_states` and `reload_states`
        self.configured = self.weights is not None or self.state is not None

    @functools.cached_property
    def swapper(self) -> AsyncSwapper:
        return AsyncSwapper(self._mesh.device, self._pin)

    @property
    def is_apart(self) -> bool:
        return swapping.is_apart(self._mesh.device)

    @property
    def active(self) -> bool:
        return self.configured or self.on_demand is not None

    @contextmanager
    def reserving(
        self, params: Collection[ShardedParam], trained: Collection[ShardedParam], optimizer: object
    ) -> Iterator[None]:
        """Takes the room on disk, and frees it if the block fails, as it does when another rank finds no room.

        Other optimizers than Adam show only in their first step how much they need.
        """
        state = master_specs(trained) + (moment_specs(trained) if isinstance(optimizer, torch.optim.Adam) else [])
        needs = (self.weights, working_specs(params)), (self.state, state), (self.gradients, gradient_specs(trained))
        files = {
            store.file: sum(map(whole_blocks, sizes_of(specs)))
            for store, specs in needs
            if store is not None and store.file is not None
        }
        try:
            for file, needed in files.items():
                file.reserve(needed)
            yield
        except BaseException:
            for file in files:  # the exception would keep them, and so the disk full
                file.close()
            raise
        if self._mesh.rank == 0 and (folder := next((file.folder for file in files if file.in_memory), None)):
            logger.warning("nvme_path is %s, which is itself in memory (tmpfs), so offload saves none.", folder)

    def zeros(self, store: Store | None, specs: Sequence[Spec]) -> list[torch.Tensor]:
        return zeros_back_to_back(specs, self._mesh.device) if store is None else zeros_in(store, specs)

    def moved(self, store: Store | None, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copies in `store`, or with None the tensors themselves."""
        if store is None:
            return list(tensors)
        copies = zeros_in(store, [(tensor.shape, tensor.dtype) for tensor in tensors])
        swap = Swap(self.swapper, [Access(copy, reads=False, writes=True) for copy in copies])
        for room, tensor in zip(swap.wait(), tensors, strict=True):
            room.copy_(tensor)
        swap.swap_out()
        return copies

    def move_weights(self, unit: Unit, weights: Store | None, masters: Store | None) -> None:
        """Those that are on the device. A weight that is its own master goes with the weights."""
        for name, store in ("master", masters), ("working", weights), ("unrounded", weights):
            params = [sharded for sharded in unit.params if is_on_device(getattr(sharded, name))]
            params = [sharded for sharded in params if name != "master" or sharded.needs_separate_master]
            copies = self.moved(store, [getattr(sharded, name) for sharded in params])
            for sharded, copy in zip(params, copies, strict=True):
                rebind(sharded, name, copy)

    def adopts_in_update(self, sharded: ShardedParam) -> bool:
        """Whether the update looks for edits of this weight, while it has the master at hand anyway."""
        offloaded = isinstance(sharded.master, Offloaded) and sharded.needs_separate_master
        return offloaded and self._whole_weights and sharded.rounding is None

    @contextmanager
    def updating(self) -> Iterator[None]:
        """An update takes seconds here. One that stops halfway must not be trained on, or saved."""
        try:
            yield
        except BaseException as error:
            if self.configured:
                self.swapper.failure = self.swapper.failure or (
                    f"An update stopped halfway ({type(error).__name__}), so the offloaded state is a mix of two "
                    "steps. Initialize a new engine, and load the last checkpoint."
                )
            raise

    def limit_heap(self) -> None:
        """For a loop that passes shards through memory without swapping them in."""
        if self.configured:
            self.swapper.heap.limit()

    def hold_until(self, saved: threading.Event) -> None:
        """What a save reads stays as it is until then."""
        for store in self.weights, self.state, self.on_demand:
            if store is not None:
                store.saved = saved

    def drain(self) -> None:
        """Waits for the writes under way, and raises if any transfer has ever failed."""
        if self.active:
            self.swapper.drain()

    def check(self) -> None:
        """Collective. The same, and a failure is raised on all ranks."""
        with self._mesh.together("offload") if self.configured else ExitStack():
            self.drain()

    def _store(self, block: Offload) -> Store | None:
        if block.device == "nvme":
            return Store(self.swapper, ScratchFile(block.nvme_path or ""))
        return Store(self.swapper, None, self._pin) if block.device == "cpu" and self.is_apart else None


def is_on_device(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not isinstance(tensor, Offloaded)


def rebind(sharded: ShardedParam, name: str, tensor: torch.Tensor) -> None:
    if name == "working" and sharded.master is sharded.working:
        sharded.master = tensor
    setattr(sharded, name, tensor)
