"""Cross-entropy over logits that are cut by vocabulary. The ranks exchange three numbers a token, and no logits."""

import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from shardwise.comm import Group
from shardwise.comm.functional import all_reduce
from shardwise.errors import UsageError
from shardwise.kernels import wide_dtype
from shardwise.layout import Cut
from shardwise.torch_internals import assert_async


@torch.compiler.disable
def check_tokens(tokens: Tensor, vocabulary: int) -> None:
    """A token that is no rank's would count as zeros, where the whole layer raises."""
    known = ((tokens >= 0) & (tokens < vocabulary)).all()
    if not tokens.is_cpu:
        assert_async(known)
    elif not known:
        token = int(tokens.min() if tokens.min() < 0 else tokens.max())
        raise IndexError(f"Token {token} is outside the vocabulary of {vocabulary}. Use the model's own tokenizer.")


def check_targets(target: Tensor, counts: Tensor, vocabulary: int, group: Group | None) -> None:
    """`counts` is false for those that are ignored."""
    if group is not None and target.is_cpu and not group.same(xxhash.xxh3_64_intdigest(target.numpy().tobytes())):
        raise UsageError(
            "The ranks of a tensor-parallel group gave cross_entropy different targets, or only some called it. Give "
            "them the same batch, and split the data by engine.data_rank and engine.data_size."
        )
    check_tokens(target * counts, vocabulary)


def split_cross_entropy(
    local: Tensor,
    target: Tensor,
    cut: Cut,
    group: Group,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """torch's `cross_entropy`, in fp32 or wider. `local` is [tokens, this rank's vocabulary], without padding."""
    check_targets(target, target != ignore_index, cut.size, group)
    start, stop, _ = cut.spans(group.size, group.rank)[0]
    ignored, target = target == ignore_index, target.masked_fill(target == ignore_index, 0)
    local = local.to(wide_dtype(local.dtype))
    sums = [local.sum(-1)] if label_smoothing else []
    if start == stop:  # this rank has only padding
        local = functional.pad(local, (0, 1), value=-torch.inf)
    peak = local.detach().amax(-1)
    group.all_reduce(peak, "max")
    foreign = (target < start) | (target >= stop)
    picked = local.gather(-1, (target - start).masked_fill_(foreign, 0).unsqueeze(-1)).squeeze(-1)
    terms = [(local - peak.unsqueeze(-1)).exp_().sum(-1), picked.masked_fill(foreign, 0), *sums]
    exponentials, expected, *sums = all_reduce(torch.stack(terms), group)
    if label_smoothing:
        expected = (1 - label_smoothing) * expected + label_smoothing * sums[0] / cut.size
    losses = (exponentials.log() + (peak - expected)).masked_fill(ignored, 0)
    if reduction == "mean":
        # With no token left, the value is NaN and the gradient zero, as in torch.
        return losses.sum() / (~ignored).sum()
    return losses.sum() if reduction == "sum" else losses
