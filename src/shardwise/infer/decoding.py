"""What the decoders share: the models that they take, the checks of a step, and a cache's account of its slots."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from shardwise.errors import ConfigError, ModelError, UsageError
from shardwise.infer.group import ServingGroup
from shardwise.kernels.decoder.program import TokenRun
from shardwise.policy import Policy
from shardwise.policy.blocks import Backbone, find_backbones
from shardwise.policy.stacks import is_stacked
from shardwise.policy.tree import Tree
from shardwise.torch_internals import forward_hooks, parameters_of

FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # the others change their frequencies with the length
FOREIGN_CACHE = "This cache belongs to another decoder, as after a change of adapter. Make a new one."
_OBSERVING_HOOKS = ("shardwise.nn.", "shardwise.parallel.", "transformers.utils.output_capturing")


class Declined(Exception):
    """The decoder cannot compute what the model does. The text is a clause that says why."""


class KVCache(ABC):
    """The keys and values of several sequences, each in a slot of its own. For the decoder that made it alone."""

    def __init__(self, slots: int, capacity: int) -> None:
        _require_whole(slots, "A cache's number of slots", 1)
        _require_whole(capacity, "A cache's capacity", 1)
        self.capacity, self.lengths = capacity, (0,) * slots  # in tokens; read them, and leave changes to the methods
        self.lock = threading.RLock()  # a step must not lose the memory that it works on

    def truncate(self, slot: int, length: int = 0) -> None:
        """Keeps the first `length` tokens of a slot."""
        with self.lock:
            self.check_slot(slot)
            _require_whole(length, "A length", 0)
            if length > self.lengths[slot]:
                raise UsageError(f"Slot {slot} holds {self.lengths[slot]} tokens, so it cannot be cut to {length}.")
            self.lengths = (*self.lengths[:slot], length, *self.lengths[slot + 1 :])

    def grow(self, capacity: int) -> None:
        """Makes room for at least `capacity` tokens in each slot, and keeps what the slots hold."""
        _require_whole(capacity, "A cache's capacity", 1)
        with self.lock:
            self._reserve(capacity)
            self.capacity = max(capacity, self.capacity)

    def check_slot(self, slot: Any) -> None:
        if type(slot) is not int or not 0 <= slot < len(self.lengths):
            raise ConfigError(f"This cache has the slots 0 to {len(self.lengths) - 1}, and no slot {slot!r}.")

    @abstractmethod
    def _reserve(self, capacity: int) -> None: ...


class Decoder(ABC):
    """Computes with the weights and the adapter that the model had when it was built: see `CurrentDecoder`."""

    path: ClassVar[Literal["fused", "graph"]]
    vocabulary: int  # tokens are below this
    context: int | None  # the most tokens in a sequence, where positions are learned
    fault: str | None = None  # why it has left its fast path

    @classmethod
    @abstractmethod
    def build(cls, model: nn.Module, policy: Policy | None = None, group: ServingGroup | None = None) -> Decoder | str:
        """The decoder of an injected model, or the reason why it has none, as a clause. All ranks get the same kind."""

    @abstractmethod
    def new_cache(self, slots: int, capacity: int) -> KVCache:
        """Room for `slots` sequences of up to `capacity` tokens."""

    @abstractmethod
    def step(self, cache: Any, slots: Sequence[int], tokens: Sequence[Any], all_logits: bool = False) -> Tensor:
        """Appends `tokens[i]` to the sequence in `slots[i]`. If it raises, the cache holds what it held before.

        Returns new fp32 logits on the CPU, [rows, vocabulary]: a row for the last token of each of `slots`, in their
        order, or with `all_logits` one for every token, sequence after sequence.
        """

    def _checked_runs(
        self, cache: KVCache, slots: Sequence[int], tokens: Sequence[Any], all_logits: bool
    ) -> list[TokenRun]:
        if len(slots) != len(tokens) or len(set(slots)) != len(slots):
            raise ConfigError(f"A step takes one sequence for each slot, not {len(tokens)} for the slots {slots}.")
        runs = []
        for slot, given in zip(slots, tokens, strict=True):
            cache.check_slot(slot)
            own, start = self._checked_tokens(given), cache.lengths[slot]
            if self.context is not None and start + len(own) > self.context:
                raise UsageError(
                    f"A sequence of {start + len(own)} tokens is beyond the model's context of {self.context}. "
                    "Shorten it."
                )
            if start + len(own) > cache.capacity:
                raise UsageError(
                    f"A sequence of {start + len(own)} tokens is beyond the cache's capacity of {cache.capacity}. "
                    "Grow the cache first."
                )
            runs.append(TokenRun(slot, start, own, len(own) if all_logits else 1))
        return runs

    def _checked_tokens(self, given: Any) -> array[int]:
        try:
            tokens = array("q", given.tolist() if isinstance(given, Tensor) else list(given))
        except (TypeError, OverflowError) as error:
            raise ConfigError(f"A sequence's tokens are a flat list of whole numbers: {error}.") from None
        if not tokens:
            raise ConfigError("Each sequence of a step needs at least one token. Leave the others' slots out.")
        if min(tokens) < 0 or max(tokens) >= self.vocabulary:
            wrong = next(token for token in tokens if not 0 <= token < self.vocabulary)
            raise ConfigError(
                f"The token {wrong} is outside the model's vocabulary of {self.vocabulary}. Use the model's tokenizer."
            )
        return tokens


@contextmanager
def declining_misfits() -> Iterator[None]:
    try:
        yield
    except (ConfigError, ModelError) as error:
        raise Declined(f"its policy does not fit it ({error})") from None


@declining_misfits()
def read_stack(tree: Tree, policy: Policy | None) -> tuple[Backbone, list[Any]]:
    """The model's one stack of blocks, and the policy of each with its facts resolved."""
    if forward_hooks(None):
        raise Declined("there is a forward hook on all modules")
    backbones = find_backbones(tree.model, policy)
    if len(backbones) != 1:
        raise Declined("it has several stacks of blocks" if backbones else "no policy describes its blocks")
    stack = backbones[0]
    policies = [stack.policy.resolve(tree.config(block), layer) for layer, block in enumerate(stack.blocks)]
    for name, module in tree.modules.items():
        _check_plain_call(name or "the model", module)
    return stack, policies


def _check_plain_call(name: str, module: nn.Module) -> None:
    """A step calls no module, so whatever was added to a module's call would be left out."""
    if not all(map(_is_known, forward_hooks(module))):
        raise Declined(f"{name} has a forward hook")
    if "forward" in vars(module) and not (is_stacked(module) and _is_known(module.forward)):  # split over the ranks
        raise Declined(f"the forward of {name} was replaced")
    if module.training and (isinstance(module, nn.Dropout) or parameters_of(module)):
        raise Declined(f"{name} is in training mode")


def _is_known(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_OBSERVING_HOOKS)


def _require_whole(value: Any, what: str, least: int) -> None:
    if type(value) is not int or value < least:
        raise ConfigError(f"{what} is a whole number of at least {least}, not {value!r}.")
