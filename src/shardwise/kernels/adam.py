"""One Adam or AdamW update in a single pass, with unscaling, clipping and the 16-bit copy folded in."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardwise.kernels import native
from shardwise.torch_internals import foreach_copy_, foreach_mul_, fused_adam_, fused_adamw_

_BLOCK = 1 << 22  # bounds the twin's temporaries


class AdamRule(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    step: int  # counted from 1


class AdamShard(NamedTuple):
    weight: torch.Tensor
    grad: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor
    working: torch.Tensor | None = None  # receives the new weights in a 16-bit dtype


def native_settings(rule: AdamRule, grad_scale: float) -> native.AdamSettings:
    return native.AdamSettings(
        grad_scale=grad_scale,
        l2=0.0 if rule.decoupled else rule.weight_decay,
        keep=1 - rule.lr * rule.weight_decay if rule.decoupled else 1.0,
        gain1=1 - rule.beta1,
        beta2=rule.beta2,
        gain2=1 - rule.beta2,
        step_size=rule.lr / (1 - rule.beta1**rule.step),
        root_correction=math.sqrt(1 - rule.beta2**rule.step),
        eps=rule.eps,
    )


def adam_step(shards: Sequence[AdamShard], rule: AdamRule, grad_scale: float) -> None:
    """Updates the shards in place, from their gradients times `grad_scale`. The gradients may be overwritten."""
    library = native.library()
    if library is None or not all(map(_is_plain, shards)):
        adam_step_twin(shards, rule, grad_scale)
        return
    settings = native_settings(rule, grad_scale)
    threads = torch.get_num_threads()
    for weight, grad, mean, variance, working in shards:
        library.sw_adam(
            ctypes.byref(settings),
            weight.data_ptr(),
            grad.data_ptr(),
            mean.data_ptr(),
            variance.data_ptr(),
            None if working is None else working.data_ptr(),
            native.DTYPE_CODES[weight.dtype if working is None else working.dtype],
            weight.numel(),
            threads,
        )


def adam_step_twin(shards: Sequence[AdamShard], rule: AdamRule, grad_scale: float) -> None:
    """The same through torch's fused operator, which is also the path on a GPU."""
    shards = [shard for shard in shards if shard.weight.numel()]
    if not shards:
        return
    if any(tensor is not None and tensor.shape != shard.weight.shape for shard in shards for tensor in shard):
        raise ValueError("the optimizer's state does not have the shape of this rank's shards")  # torch does not look
    weights, grads, means, variances, _ = map(list, zip(*shards, strict=True))
    if grad_scale != 1:
        foreach_mul_(grads, grad_scale)
    step = torch.full((), rule.step, dtype=torch.float32, device=weights[0].device)
    update = fused_adamw_ if rule.decoupled else fused_adam_
    update(
        weights,
        grads,
        means,
        variances,
        [],
        [step] * len(shards),
        lr=rule.lr,
        beta1=rule.beta1,
        beta2=rule.beta2,
        weight_decay=rule.weight_decay,
        eps=rule.eps,
        amsgrad=False,
        maximize=False,
    )
    if narrow := [shard for shard in shards if shard.working is not None]:
        foreach_copy_([shard.working for shard in narrow], [shard.weight for shard in narrow])  # type: ignore[misc]


def _is_plain(shard: AdamShard) -> bool:
    numel, working = shard.weight.numel(), shard.working
    if working is not None and not native.is_plain_half(working, numel):
        return False
    return all(native.is_plain(tensor, torch.float32, numel) for tensor in shard[:4] if tensor is not None)


def adopt_edits(master: torch.Tensor, edited: torch.Tensor) -> None:
    """Where `edited` is not `master` rounded, `master` becomes it. Elsewhere it keeps its precision."""
    library, numel = native.library(), master.numel()
    if library is None or not native.is_plain(master, torch.float32, numel) or not native.is_plain_half(edited, numel):
        adopt_edits_twin(master, edited)
    else:
        library.sw_adopt_edits(master.data_ptr(), edited.data_ptr(), native.DTYPE_CODES[edited.dtype], numel)


def adopt_edits_twin(master: torch.Tensor, edited: torch.Tensor) -> None:
    for wide, narrow in zip(master.view(-1).split(_BLOCK), edited.reshape(-1).split(_BLOCK), strict=True):
        torch.where(wide.to(narrow.dtype) == narrow, wide, narrow, out=wide)
