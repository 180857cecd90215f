"""Muon for the hidden matrices, and Adam for the rest, with DeepSpeed's rule and defaults.

The momentum stays in shards. Each matrix's update goes whole to one rank, which orthogonalizes it and sends it back.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.comm import Mesh
from shardwise.comm.transports.base import Messages, as_bytes
from shardwise.errors import ConfigError
from shardwise.layout import Layout, Piece
from shardwise.train.offload.swap import editing, fetched
from shardwise.train.zero.params import ShardedParam

MOMENTUM = "momentum_buffer"
_QUINTIC, _STEPS = (3.4445, -4.7750, 2.0315), 5
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

Member = tuple[dict[str, Any], ShardedParam]


class Muon(torch.optim.Optimizer):
    """Each group becomes two, told apart by `use_muon`. Only an engine steps it."""

    def __init__(
        self,
        subject: tuple[list[Any], nn.Module | None],
        lr: float | None = None,
        muon_lr: float | None = None,
        adam_lr: float | None = None,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-10,
        ns_method: str = "gram",
        per_head_muon: bool = False,
    ) -> None:
        """`subject` is the parameters or groups, and their model. Both values of `ns_method` are one polynomial."""
        if per_head_muon:
            raise ConfigError("'optimizer.params.per_head_muon' is not supported. Remove it.")
        rates = _first(muon_lr, lr, 0.02), _first(adam_lr, lr, 3e-4)
        if not (min(*rates, weight_decay, eps) >= 0 and all(0 <= each < 1 for each in (momentum, *betas))):
            raise ValueError("lr, weight_decay and eps must not be negative, and momentum and betas must be in [0, 1)")
        if ns_method not in ("gram", "standard"):
            raise ValueError("ns_method must be gram or standard")
        params, model = subject
        named = [] if model is None else list(model.named_parameters(remove_duplicate=False))
        tables = {id(param) for name, param in named if "embed" in name.lower() or "lm_head" in name.lower()}
        layers = [] if model is None else [each for each in model.modules() if isinstance(each, _CONVOLUTIONS)]
        self.filters = {id(param) for layer in layers for param in layer.parameters()}
        halves: dict[bool, dict[str, Any]] = {
            True: {"lr": rates[0], "momentum": momentum},
            False: {"lr": rates[1], "betas": betas, "eps": eps, "decoupled_weight_decay": True},
        }
        groups = []
        for group in params if isinstance(params[0], dict) else [{"params": params}]:
            members = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
            for use_muon, defaults in halves.items():
                if own := [each for each in members if (each.dim() > 1 and id(each) not in tables) == use_muon]:
                    groups.append(defaults | group | {"params": own, "use_muon": use_muon})
        super().__init__(groups, {"weight_decay": weight_decay})


def _first(*values: float | None) -> float:
    return next(value for value in values if value is not None)


def orthogonalize(update: Tensor, is_filter: bool = False) -> Tensor:
    """By Newton-Schulz steps. A convolution's filters are its rows, and stacked matrices go one by one."""
    x = update.flatten(1) if is_filter or update.dim() > 3 else update
    rows, columns = x.shape[-2:]
    x = x.mT if rows > columns else x
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    x = x.bfloat16() if x.is_cuda and torch.cuda.get_device_capability(x.device)[0] >= 8 else x
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = _QUINTIC[0] * x + (_QUINTIC[1] * gram + _QUINTIC[2] * gram @ gram) @ x
    x = x.mT if rows > columns else x
    return (x.to(update.dtype) * max(1, rows / max(1, columns)) ** 0.5).reshape(update.shape)


def muon_step(optimizer: Muon, members: Sequence[Member], mesh: Mesh, grad_scale: float) -> None:
    """Collective. In each round every rank gets one matrix, and those of a round are of about one size."""
    members = sorted(members, key=lambda member: (-torch.Size(member[1].layout.shape).numel(), member[1].name))
    for first in range(0, len(members), mesh.world_size):
        batch = members[first : first + mesh.world_size]
        params, updates = [sharded for _, sharded in batch], []
        for group, sharded in batch:
            grad = fetched(sharded.grad) * grad_scale
            with editing(optimizer.state[sharded.param][MOMENTUM]) as momentum:
                grad.lerp_(momentum.lerp_(grad, 1 - group["momentum"]), group["momentum"])
            updates.append(grad)
        _orthogonalize_shards(params, updates, optimizer.filters, mesh)
        for (group, sharded), update in zip(batch, updates, strict=True):
            with editing(sharded.precise) as master:
                master.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=float(group["lr"]))
                if sharded.needs_separate_master and sharded.rounding is None:
                    sharded.working.copy_(master)


def _orthogonalize_shards(
    params: Sequence[ShardedParam], shards: Sequence[Tensor], filters: set[int], mesh: Mesh
) -> None:
    """In place. Rank r works on the r-th."""
    ranks, nothing = range(mesh.world_size), [list[Tensor]()] * mesh.world_size

    def of_shards(primary: bool) -> list[list[Tensor]]:
        pieces = (_pieces(sharded.layout, mesh.rank, primary) for sharded in params)
        views = [[shard[each.local.slices] for each in own] for shard, own in zip(shards, pieces, strict=True)]
        return [*views, *nothing[len(params) :]]

    if mesh.rank >= len(params):
        _trade(of_shards(primary=True), nothing, mesh)
        _trade(nothing, of_shards(primary=False), mesh)
        return
    own = params[mesh.rank]

    def of_whole(whole: Tensor, primary: bool) -> list[list[Tensor]]:
        return [[whole[each.logical.slices] for each in _pieces(own.layout, rank, primary)] for rank in ranks]

    whole = shards[mesh.rank].new_empty(own.layout.shape)
    _trade(of_shards(primary=True), of_whole(whole, primary=True), mesh)
    _trade(of_whole(orthogonalize(whole, id(own.param) in filters), primary=False), of_shards(primary=False), mesh)


@functools.lru_cache(maxsize=1 << 16)
def _pieces(layout: Layout, rank: int, only_primary: bool) -> list[Piece]:
    return [piece for piece in layout.pieces(rank) if piece.primary or not only_primary]


def _trade(sent: Sequence[Sequence[Tensor]], received: Sequence[Sequence[Tensor]], mesh: Mesh) -> None:
    """One all-to-all, with the tensors for each rank and the places for those from each."""

    def staged(lists: Iterable[Sequence[Tensor]]) -> tuple[Messages, list[tuple[Tensor, Tensor]]]:
        lists = list(lists)
        tensors = [tensor for each in lists for tensor in each]
        flat = torch.empty(sum(map(Tensor.numel, tensors)), dtype=torch.float32, device=mesh.device)
        parts = flat.split([tensor.numel() for tensor in tensors]) if tensors else ()
        pairs = [(tensor, part.view(tensor.shape)) for tensor, part in zip(tensors, parts, strict=True)]
        return Messages(as_bytes(flat), [4 * sum(map(Tensor.numel, each)) for each in lists]), pairs

    (outgoing, sources), (incoming, targets) = staged(sent), staged(received)
    for tensor, part in sources:
        part.copy_(tensor)
    mesh.barrier("Muon's exchange")
    with mesh.lockstep.committed():
        mesh.everyone.all_to_all(outgoing, incoming).wait()
    for tensor, part in targets:
        tensor.copy_(part)
