"""Finds out whether a block may run on a part of a row: whether its tokens meet only in attention.

The block is tried on a few tokens, of which one is NaN. That spreads wherever tokens mix, even through zero weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.errors import ShardwiseError
from shardwise.parallel.sequence.arguments import BlockCall
from shardwise.parallel.sequence.attention import KEYWORD
from shardwise.parallel.trials import try_out
from shardwise.torch_internals import tensors_in

_MIXERS = (nn.Conv1d, nn.Conv2d, nn.RNNBase, nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.MultiheadAttention)
_LENGTHS = (13, 17, 19, 23, 29)  # primes, which few other sizes in a model are multiples of
_COUNTING = {torch.arange, torch.linspace, Tensor.__getitem__, Tensor.narrow, torch.narrow}
_RUNNING_SUMS, _RANKINGS = {torch.cumsum, Tensor.cumsum}, {torch.topk, Tensor.topk}


class _Mixes(Exception):
    pass


def known_mixer(block: nn.Module) -> str | None:
    return next((name for name, module in block.named_modules() if isinstance(module, _MIXERS)), None)


def why_whole(block: nn.Module, forward: Callable[..., Any], call: BlockCall) -> str | None:
    modules, like = list(block.modules()), call.hidden
    if name := known_mixer(block):
        return f"its {name} is a {type(block.get_submodule(name)).__name__}"
    rows, length, width = like.shape
    count = next(each for each in _LENGTHS if length % each and width % each)
    hidden = torch.linspace(-1, 1, width, device=like.device).sin().to(like.dtype).repeat(rows, count, 1)
    hidden[0, count // 2] = torch.nan
    places = torch.arange(count, device=like.device) % length
    args, kwargs = call.mapped(hidden, lambda each, dim: each.index_select(dim, places), lambda each: each)

    def run() -> Any:
        with torch.no_grad(), _Places(rows, count):
            return forward(*args, **kwargs, **{KEYWORD: lambda *operands: _token_by_token(count, *operands)})

    try:
        output = try_out(modules, like.device, run, alone=True)
        first, *rest = output if isinstance(output, tuple | list) else (output,)
        if not isinstance(first, Tensor) or first.shape[:2] != (rows, count) or tensors_in(rest):
            return "it returns more than its hidden states"
        _check_apart(first.flatten(2), count)
    except (ShardwiseError, torch.OutOfMemoryError):
        raise
    except _Mixes as reason:
        return str(reason)
    except Exception as error:  # a model's own code raises many kinds
        return f"it does not run on a part of a row ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    return None


def _check_apart(values: Tensor, count: int) -> None:
    spoilt = values.isnan().any(-1)
    spoilt[0, count // 2] = False
    if spoilt.any():
        raise _Mixes("it mixes tokens other than through transformers' attention functions")


def _token_by_token(count: int, query: Tensor, key: Tensor, value: Tensor, others: Any) -> Tensor:
    """In place of attention."""
    operands: Sequence[Tensor] = query, key, value
    if any(each.dim() != 4 or each.shape[2] != count for each in operands) or query.shape[1] % key.shape[1]:
        raise _Mixes("it attends to other tokens than the row's")
    args, kwargs = others
    if any(count in each.shape[1:] for each in tensors_in((args, {**kwargs, "position_ids": None}))):
        raise _Mixes("it makes a mask or a bias of its own")
    for each in operands:
        _check_apart(each.transpose(1, 2).flatten(2), count)
    return value.repeat_interleave(query.shape[1] // key.shape[1], 1).transpose(1, 2).contiguous()


class _Places(TorchFunctionMode):
    """Notices what depends on a token's place among those that the block is given."""

    def __init__(self, rows: int, count: int) -> None:
        super().__init__()
        self._count, self._all = count, rows * count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _COUNTING and isinstance(result, Tensor) and self._count in result.shape:
            if not any(size % self._count == 0 for each in tensors_in(args) for size in each.shape):
                raise _Mixes("it counts the tokens' positions itself")
        elif func in _RUNNING_SUMS and result.shape[(*args, kwargs.get("dim"))[1]] % self._all == 0:
            raise _Mixes("it counts along the row")
        elif func in _RANKINGS and args[0].shape[(*args[2:], kwargs.get("dim", -1))[0]] % self._all == 0:
            raise _Mixes("its tokens compete with each other")
        return result
