"""The optimizer's update on offloaded shards: a batch at a time, while the next are read and the last are written."""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import optim
from torch.overrides import TorchFunctionMode

from shardwise.kernels import AdamRule, AdamShard, adam_step, adopt_edits
from shardwise.kernels.moments import PackedShard, in_parts, packed_adam_step
from shardwise.storage.scratch import BLOCK
from shardwise.torch_internals import has_own_step
from shardwise.train.offload import swapper
from shardwise.train.offload.offloader import Offloader
from shardwise.train.offload.stores import Store
from shardwise.train.offload.swap import Access, Swap
from shardwise.train.offload.tensor import Offloaded, zeros_in
from shardwise.train.zero.params import ShardedParam

Job = TypeVar("Job")
_ADAM_BYTES = 16  # for each element
ADAM_STEPS: dict[type, Callable[..., None]] = {AdamShard: adam_step, PackedShard: packed_adam_step}


class AdamJob(NamedTuple):
    sharded: ShardedParam
    rule: AdamRule
    shard: AdamShard | PackedShard


def stream_adam(offloader: Offloader, jobs: Iterable[AdamJob], grad_scale: float) -> None:
    """Where the state is offloaded the update runs on the host, so that only gradients and weights cross over."""
    length = max(1, swapper.BATCH_BYTES // _ADAM_BYTES // BLOCK) * BLOCK

    def pieces() -> Iterator[tuple[tuple[AdamRule, type, bool], list[Access]]]:
        for sharded, rule, shard in jobs:
            adopts = offloader.adopts_in_update(sharded)
            uses = (True, True), (True, False), *[(True, True)] * (len(shard) - 3), (adopts, True)
            for row in in_parts(shard, length):
                yield (rule, type(shard), adopts), [Access(each, *use) for each, use in zip(row, uses, strict=False)]

    def update(batch: list[tuple[tuple[AdamRule, type, bool], list[torch.Tensor]]]) -> None:
        for (rule, kind, adopts), tensors in batch:
            if adopts:
                adopt_edits(tensors[0], tensors[-1])
            ADAM_STEPS[kind]([kind(*tensors)], rule, grad_scale)

    _stream(offloader, pieces(), update, on_host=offloader.state is not None)


def updates_each_alone(optimizer: optim.Optimizer) -> bool:
    """Whether a step over all parameters is known to be the same as one step for each."""
    home = inspect.unwrap(type(optimizer).step).__module__
    return not has_own_step(optimizer) and home.startswith(("torch.optim.", "shardwise."))


def stream_steps(
    offloader: Offloader,
    optimizer: optim.Optimizer,
    members: Iterable[tuple[dict[str, Any], ShardedParam]],
    grad_scale: float,
) -> None:
    """Calls the optimizer's own `step`, on the device, for a few whole shards at a time."""
    states, listed = optimizer.state, [group["params"] for group in optimizer.param_groups]

    def shards() -> Iterator[tuple[tuple[dict[str, Any], ShardedParam, list[str]], list[Access]]]:
        for group, sharded in members:
            state = states.get(sharded.param, {})
            stored = {key: value for key, value in state.items() if isinstance(value, Offloaded)}
            accesses = [Access(sharded.grad), *(Access(t, writes=True) for t in (sharded.precise, *stored.values()))]
            if sharded.needs_separate_master and sharded.rounding is None:
                accesses.append(Access(sharded.working, offloader.adopts_in_update(sharded), True))
            yield (group, sharded, list(stored)), accesses

    def step(batch: list[tuple[tuple[dict[str, Any], ShardedParam, list[str]], list[torch.Tensor]]]) -> None:
        optimizer.state = defaultdict(dict)
        for group in optimizer.param_groups:
            group["params"] = []
        for (group, sharded, keys), (grad, master, *rest) in batch:
            if offloader.adopts_in_update(sharded):
                adopt_edits(master, rest[-1])
            master.grad = grad.mul_(grad_scale) if grad_scale != 1 else grad
            group["params"].append(master)
            optimizer.state[master] = states.get(sharded.param, {}) | dict(zip(keys, rest, strict=False))
        optimizer.step()
        for (_, sharded, keys), (_, master, *rest) in batch:
            master.grad = None
            for working in rest[len(keys) :]:
                working.copy_(master)
            for key, plain in zip(keys, rest, strict=False):
                plain.copy_(optimizer.state[master].pop(key))
            if rest_of_state := optimizer.state.pop(master):
                states[sharded.param].update(rest_of_state)
                offload_state(offloader, offloader.state, sharded, states[sharded.param])

    try:
        _stream(offloader, shards(), step, on_host=False)
    finally:
        optimizer.state = states
        for group, params in zip(optimizer.param_groups, listed, strict=True):
            group["params"] = params


def offload_state(offloader: Offloader, store: Store | None, sharded: ShardedParam, state: dict[str, Any]) -> None:
    """Moves the tensors in an optimizer's state that are as large as the shard. Small ones stay."""
    if store is not None:
        keys = [key for key, value in state.items() if type(value) is torch.Tensor and _is_like_shard(sharded, value)]
        state.update(zip(keys, offloader.moved(store, [state[key] for key in keys]), strict=True))


def _is_like_shard(sharded: ShardedParam, value: torch.Tensor) -> bool:
    return (value.shape, value.layout, value.device) == (sharded.kept_shape, torch.strided, sharded.working.device)


class NewStateIn(TorchFunctionMode):
    """Around an optimizer's first step, in which `zeros_like` of a shard makes state that would not fit."""

    def __init__(self, store: Store, params: Sequence[ShardedParam]) -> None:
        super().__init__()
        self._store, self._shards = store, {(sharded.kept_shape, sharded.working.device) for sharded in params}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        usual = func is torch.zeros_like and len(args) == 1 and kwargs.keys() <= {"dtype", "memory_format"}
        if usual and (tuple(args[0].shape), args[0].device) in self._shards:
            return zeros_in(self._store, [(args[0].shape, kwargs.get("dtype") or args[0].dtype)])[0]
        return func(*args, **kwargs)


def _stream(
    offloader: Offloader,
    jobs: Iterable[tuple[Job, list[Access]]],
    work: Callable[[list[tuple[Job, list[torch.Tensor]]]], None],
    on_host: bool,
) -> None:
    waiting: deque[tuple[Swap, list[tuple[Job, list[Access]]]]] = deque()

    def work_on_oldest() -> None:
        swap, batch = waiting.popleft()
        plain = iter(swap.wait())
        work([(job, [next(plain) for _ in accesses]) for job, accesses in batch])
        swap.swap_out()

    for batch in _batches(jobs):
        waiting.append((Swap(offloader.swapper, [each for _, accesses in batch for each in accesses], on_host), batch))
        while sum(swap.size for swap, _ in waiting) - waiting[0][0].size >= swapper.AHEAD_BYTES:
            work_on_oldest()
    while waiting:
        work_on_oldest()
    offloader.drain()


def _batches(jobs: Iterable[tuple[Job, list[Access]]]) -> Iterator[list[tuple[Job, list[Access]]]]:
    batch: list[tuple[Job, list[Access]]] = []
    size = 0
    for job, accesses in jobs:
        more = sum(access.tensor.nbytes for access in accesses)
        if batch and size + more > swapper.BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append((job, accesses))
        size += more
    if batch:
        yield batch
