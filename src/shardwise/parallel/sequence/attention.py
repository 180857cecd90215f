"""The function that transformers' attention layers call. It trades tokens for heads around the model's own."""

import dis
import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.comm.functional import all_to_all
from shardwise.layout import even_share
from shardwise.parallel.sizes import Overlay

KEYWORD = "whole_row"  # under which a block that gets only this rank's tokens tells its attention of the rest
_NAME, _SETTING = "sequence_parallel", "_attn_implementation"
_REGISTRY, _EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
_BY_HEAD = {"s_aux": 0, "position_bias": 1, "head_mask": 1}  # arguments, and their dimension of heads


class SplitRow(NamedTuple):
    length: int
    position_ids: Tensor | None  # by which flash attention finds the documents


class _Heads(NamedTuple):
    """Those that one rank computes. With more ranks than heads, the last compute the first head in vain."""

    queries: slice
    keys: slice
    owned: int  # how many of the queries are its own

    @classmethod
    def of(cls, queries: int, keys: int, ranks: int, rank: int) -> "_Heads":
        start, stop = even_share(queries, ranks, rank)
        first, end, each = *((start, stop) if stop > start else (0, 1)), queries // keys
        return cls(slice(first, end), slice(first // each, (end - 1) // each + 1), stop - start)


class _Config(Overlay):
    """What one attention layer sees of the model's config."""

    def __init__(self, original: Any, group: Group, eager: Callable[..., Any] | None) -> None:
        super().__init__(original)
        self._attn_implementation, self.sequence_group, self.eager = _NAME, group, eager

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is a plain one."""
        return operator.getitem, ((self._original,), 0)


def is_attention(module: nn.Module) -> bool:
    """Whether it gets its function from transformers' registry, and has no other use for that function's name."""
    if "config" not in vars(module) or (uses := _uses_of_setting(type(module))) == 0:  # type: ignore[arg-type]
        return False
    return uses == 1 or vars(module).get("reorder_and_upcast_attn") is False  # GPT-2 asks only for that


def install(module: Any, group: Group) -> Callable[[], None]:
    """Returns what takes it off again."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attend)
    forward, original = _own_forward(type(module)), module.config
    eager = next((forward.__globals__.get(name) for name in forward.__code__.co_names if name.endswith(_EAGER)), None)
    module.config = _Config(original, group, eager)
    return functools.partial(setattr, module, "config", original)


def _own_forward(kind: type) -> Any:
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base))
    return next((each for each in forwards if inspect.isfunction(each) and _REGISTRY in each.__code__.co_names), None)


@functools.cache
def _uses_of_setting(kind: type) -> int:
    forward = _own_forward(kind)
    return 0 if forward is None else sum(each.argval == _SETTING for each in dis.get_instructions(forward))


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    row, config, layer = kwargs.pop(KEYWORD, None), module.config, Overlay(module)
    if callable(row):  # a trial
        return row(query, key, value, (args, kwargs)), None
    layer.config = config._original
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(layer.config._attn_implementation, config.eager)
    if row is None:
        return attend(layer, query, key, value, *args, **kwargs)

    group, count, each = config.sequence_group, query.shape[1], query.shape[1] // key.shape[1]
    heads = [_Heads.of(count, key.shape[1], group.size, rank) for rank in range(group.size)]
    shares = [even_share(row.length, group.size, rank) for rank in range(group.size)]
    own, lengths = heads[group.rank], [stop - start for start, stop in shares]
    query, key, value = _to_heads(query, key, value, heads, lengths, group)
    if key.shape[1] > 1 and (own.queries.start % each or own.queries.stop % each):  # the groups are unequal
        places = [head // each - own.keys.start for head in range(own.queries.start, own.queries.stop)]
        key, value = (torch.stack([part[:, place] for place in places], 1) for part in (key, value))
    layer.num_key_value_groups = query.shape[1] // key.shape[1]

    def cut(tensor: Any, dim: int) -> Any:
        by_head = isinstance(tensor, Tensor) and tensor.dim() == (4 if dim else 1) and tensor.shape[dim] == count
        return tensor.narrow(dim, own.queries.start, query.shape[1]) if by_head else tensor

    if hasattr(module, "sinks"):
        layer.sinks = cut(module.sinks, 0)
    if "position_ids" in kwargs:
        kwargs["position_ids"] = row.position_ids
    kwargs |= {
        name: cut(kwargs[name], dim) for name, dim in (_BY_HEAD | {"attention_mask": 1}).items() if name in kwargs
    }
    output = attend(layer, query, key, value, *(cut(mask, 1) for mask in args), **kwargs)[0]
    return _to_tokens(output[:, :, : own.owned], heads, lengths, group), None


def _to_heads(
    query: Tensor, key: Tensor, value: Tensor, heads: list[_Heads], lengths: list[int], group: Group
) -> list[Tensor]:
    """From [rows, all heads, own tokens, size] to [rows, own heads, all tokens, size], in one exchange."""
    parts = [[query[:, each.queries], key[:, each.keys], value[:, each.keys]] for each in heads]
    messages = [torch.cat([part.permute(2, 0, 1, 3).flatten(1) for part in theirs], 1) for theirs in parts]
    own, width = parts[group.rank], messages[group.rank].shape[1]
    sent, received = [each.numel() for each in messages], [length * width for length in lengths]
    tokens = all_to_all(torch.cat([each.flatten() for each in messages]), sent, received, group).view(-1, width)
    shapes = [(len(part), part.shape[1], part.shape[3]) for part in own]
    return [
        flat.unflatten(1, shape).permute(1, 2, 0, 3).to(part.dtype)
        for flat, shape, part in zip(tokens.split([math.prod(shape) for shape in shapes], 1), shapes, own, strict=True)
    ]


def _to_tokens(output: Tensor, heads: list[_Heads], lengths: list[int], group: Group) -> Tensor:
    """From [rows, all tokens, own heads, size] to [rows, own tokens, all heads, size]."""
    (rows, _, count, size), own = output.shape, lengths[group.rank]
    sent, received = [length * rows * count * size for length in lengths], [own * rows * h.owned * size for h in heads]
    parts = all_to_all(output.transpose(0, 1).flatten(), sent, received, group).split(received)
    return torch.cat(
        [part.view(own, rows, h.owned, size).transpose(0, 1) for part, h in zip(parts, heads, strict=True)], 2
    )
