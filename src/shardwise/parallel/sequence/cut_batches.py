"""For scripts whose loader cuts each batch, as DeepSpeed's does: a model takes, and returns, this rank's tokens."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise.comm.functional import join_tokens
from shardwise.errors import UsageError
from shardwise.layout import even_share
from shardwise.parallel.caches import is_cache
from shardwise.parallel.overrides import Override
from shardwise.parallel.sequence.blocks import SequenceParallel
from shardwise.parallel.sequence.tokens import own_tokens

_TOKEN_DIMS = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "attention_mask": 1, "token_type_ids": 1}


def take_cut_batches(sequence: SequenceParallel, in_eval: bool) -> Iterator[Override]:
    """Unless `in_eval`, each rank evaluates whole rows of its own."""
    sequence.joins_outputs = False
    for module in sequence.backbones:
        yield Override(module, "forward", functools.partial(_run, sequence, module, in_eval))


def _run(
    sequence: SequenceParallel,
    module: nn.Module,
    in_eval: bool,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **given: Any,
) -> Any:
    given |= dict(zip(inspect.signature(forward).parameters, args, strict=False))
    group, sequence.is_on = sequence.group, (module.training or in_eval) and not any(map(is_cache, given.values()))
    if not sequence.is_on:
        return forward(**given)
    first, positions = (
        given["input_ids" if given.get("input_ids") is not None else "inputs_embeds"],
        given.get("position_ids"),
    )
    continues = first.new_zeros(1, dtype=torch.long) if positions is None else positions[..., 0].any().long().view(1)
    table = group.stack(torch.cat([continues.new_tensor(first.shape[:2]), continues]), 0).tolist()
    if not module.training and not any(row[2] for row in table):  # whole rows, as Trainer evaluates them
        sequence.is_on = False
        return forward(**given)
    posted = [row[:2] for row in table]
    length = sum(tokens for _, tokens in posted)
    shares = [even_share(length, group.size, rank) for rank in range(group.size)]
    if posted != [[len(first), stop - start] for start, stop in shares]:
        raise UsageError(
            f"The ranks of a sequence group got batches of the shapes {posted}, which are no even cut of one batch. "
            "Take them from UlyssesSPDataLoaderAdapter."
        )
    for name, dim in _TOKEN_DIMS.items():
        if isinstance(value := given.get(name), torch.Tensor) and value.shape[dim] == first.shape[1]:
            given[name] = join_tokens(value, length, dim, group)
    output = forward(**given | {"use_cache": False})
    if isinstance(output, tuple):
        return own_tokens(output[0], group), *output[1:]
    output["last_hidden_state"] = own_tokens(output[0], group)
    if output.get("hidden_states") is not None:
        output["hidden_states"] = tuple(own_tokens(each, group) for each in output["hidden_states"])
    return output
