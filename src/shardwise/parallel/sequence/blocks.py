"""Gives each block this rank's tokens. Outside the blocks a model sees whole rows, and every rank does the same."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.comm.functional import join_tokens, share_with_tokens, split_tokens
from shardwise.errors import ModelError
from shardwise.layout import even_share
from shardwise.nn.hooks import has_backward_hooks, has_forward_hooks
from shardwise.parallel.agreement import CallCheck, entry_points, generators_for
from shardwise.parallel.caches import drop_unasked_caches, is_cache
from shardwise.parallel.notices import Notices
from shardwise.parallel.overrides import Override
from shardwise.parallel.sequence import attention
from shardwise.parallel.sequence.arguments import BlockCall
from shardwise.parallel.sequence.mixing import known_mixer, why_whole
from shardwise.parallel.sequence.tokens import SplitTokens, make_whole, own_tokens
from shardwise.torch_internals import in_func_transform, outside_transforms


class SequenceParallel:
    """Constructing it checks the model and changes nothing. On one rank there is nothing to change."""

    def __init__(self, model: nn.Module, blocks: Mapping[str, nn.Module], group: Group, speaks: bool = True) -> None:
        self._model, self._blocks, self.group, self._notices = model, blocks, group, Notices(speaks)
        self._verdicts: dict[tuple[nn.Module, tuple[str, ...]], str | None] = {}
        self._shows_hidden_states = False
        self.is_on = True
        self.joins_outputs = True
        inside = (module for block in blocks.values() for module in block.modules()) if group.size > 1 else ()
        self._attentions = list(dict.fromkeys(filter(attention.is_attention, inside)))
        if group.size > 1 and not self._attentions:
            kinds = ", ".join(dict.fromkeys(type(block).__name__ for block in blocks.values())) or type(model).__name__
            raise ModelError(
                f"Sequence parallelism needs blocks whose attention goes through transformers' AttentionInterface, and "
                f"{kinds} has none. Train without it, and save memory with recompute and fused_loss."
            )

    @property
    def backbones(self) -> list[nn.Module]:
        """The innermost transformers models that hold the blocks."""
        holders = [each for each in entry_points(self._model, self._attentions) if each is not self._model]
        holders += [self._model] * hasattr(type(self._model), "base_model_prefix")
        return [each for each in holders if len(set(each.modules()).intersection(holders)) == 1]

    def install(self, checks_calls: bool) -> Iterator[Any]:
        """Yields what it puts on the model, each with a `remove`. Nothing else may take over a block after this."""
        if self.group.size == 1:
            return
        yield from self.install_attention()
        for block in self._blocks.values():
            yield Override(block, "forward", functools.partial(self._run, block, BlockCall.names_of(block)))
        for module in self.backbones:
            yield Override(module, "forward", functools.partial(self._run_backbone, module))
            for child in module.children():
                if type(child).__name__.endswith(("RMSNorm", "LayerNorm")):
                    yield Override(child, "forward", self._run_norm)
        yield from drop_unasked_caches(self._model, with_labels=True)
        for module in entry_points(self._model, self._attentions) if checks_calls else ():
            check = _CallCheck(self.group, (), outermost=module is self._model)
            yield module.register_forward_pre_hook(check, with_kwargs=True, prepend=True)

    def install_attention(self) -> Iterator[Any]:
        return (SimpleNamespace(remove=attention.install(module, self.group)) for module in self._attentions)

    def may_split(self, block: nn.Module) -> bool:
        """As far as can be told without running it."""
        return not set(self._attentions).isdisjoint(block.modules()) and known_mixer(block) is None

    @torch.compiler.disable
    def _run(
        self, block: nn.Module, names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        call, group = BlockCall(names, args, kwargs), self.group
        if not self._splits(block, forward, call):
            make_whole((args, kwargs))
            return forward(*args, **kwargs)
        length, hidden = call.hidden.shape[1], own_tokens(call.hidden, group)
        args, kwargs = call.mapped(
            hidden, lambda each, dim: split_tokens(each, dim, group), lambda each: share_with_tokens(each, group)
        )
        kwargs[attention.KEYWORD] = attention.SplitRow(length, call.given.get("position_ids"))
        with _own_stream(hidden.device, group.rank):
            output = forward(*args, **kwargs)
        own = output if isinstance(output, Tensor) else output[0]
        # A pass in training mode with no graph may be the first one of reentrant checkpointing, which needs values.
        is_seen = self._shows_hidden_states or (block.training and not torch.is_grad_enabled())
        if is_seen or has_forward_hooks([block]) or has_backward_hooks([block], of_weights=False):
            hidden = join_tokens(own, length, 1, group)
        else:
            hidden = SplitTokens.of(own, length, group)
        return hidden if isinstance(output, Tensor) else type(output)([hidden, *output[1:]])

    def _splits(self, block: nn.Module, forward: Callable[..., Any], call: BlockCall) -> bool:
        hidden = call.hidden
        if not isinstance(hidden, Tensor) or hidden.dim() != 3 or not hidden.is_floating_point():
            return self._runs_whole(block, "its first argument is not of the shape (rows, tokens, features)")
        if not self.is_on or hidden.shape[1] < self.group.size or not len(hidden) or in_func_transform():
            return False
        if any(map(is_cache, call.given.values())):  # as in generation
            return torch.is_grad_enabled() and self._runs_whole(block, "it is given a cache; pass use_cache=False")
        if name := call.stranger():
            return self._runs_whole(block, f"it is not known how to cut its argument {name}")
        if (key := (block, call.kind)) not in self._verdicts:
            with outside_transforms():
                self._verdicts[key] = why_whole(block, forward, call)
        return (reason := self._verdicts[key]) is None or self._runs_whole(block, reason)

    def _runs_whole(self, block: nn.Module, reason: str) -> bool:
        self._notices.say(f"Each sequence rank runs a {type(block).__name__} on the whole row, as {reason}.")
        return False

    def _run_norm(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(hidden := args[0], SplitTokens):
            return SplitTokens.of(forward(hidden.own), hidden.shape[1], self.group)
        return forward(*args, **kwargs)

    def _run_backbone(self, module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What it returns is whole, so that one rank may read it alone."""
        asked = kwargs.get("output_hidden_states")
        self._shows_hidden_states = bool(module.config.output_hidden_states if asked is None else asked)
        output = forward(*args, **kwargs)
        if not self.joins_outputs:
            return output
        make_whole(output)
        if not isinstance(output, tuple | Mapping):
            return output
        hidden = output[0]  # type: ignore[index]
        if isinstance(output, tuple):
            return tuple(self._joined(each, hidden) for each in output)
        for name, value in list(output.items()):
            output[name] = self._joined(value, hidden)  # type: ignore[index]
        return output

    def _joined(self, recorded: Any, hidden: Tensor) -> Any:
        """transformers records some values from inside the blocks, such as each router's logits."""
        if not isinstance(recorded, tuple) or not isinstance(hidden, Tensor) or hidden.dim() != 3:
            return recorded
        rows, length, _ = hidden.shape
        start, stop = even_share(length, self.group.size, self.group.rank)

        def joined(each: Any) -> Any:
            if isinstance(each, Tensor) and each.dim() == 2 and len(each) == rows * (stop - start) < rows * length:
                return joined(each.unflatten(0, (rows, -1))).flatten(0, 1)
            is_own = isinstance(each, Tensor) and each.dim() == 3 and each.shape[:2] == (rows, stop - start)
            return join_tokens(each, length, 1, self.group) if is_own else each

        return tuple(map(joined, recorded)) if length >= self.group.size and self.is_on else recorded


class _CallCheck(CallCheck):
    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy of the model it does nothing."""
        return functools.partial, (_no_check,)


def _no_check(*_: Any) -> None:
    return None


@contextmanager
def _own_stream(device: torch.device, rank: int) -> Iterator[None]:
    """Each rank draws its tokens' dropout from a stream of its own. The shared one moves on only if they drew."""
    generators = generators_for(device)
    shared = [generator.get_state() for generator in generators]
    seeds = [xxhash.xxh3_64_intdigest(state.numpy().data) >> 2 for state in shared]
    own = [
        generator.manual_seed(seed + 1 + rank).get_state() for generator, seed in zip(generators, seeds, strict=True)
    ]
    try:
        yield
    finally:
        for generator, before, state, seed in zip(generators, own, shared, seeds, strict=True):
            if torch.equal(before, generator.get_state()):
                generator.set_state(state)
            else:
                generator.manual_seed(seed)
