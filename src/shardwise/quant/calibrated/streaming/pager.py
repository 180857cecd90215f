"""Keeps the matrices of one block in memory, and reads a block's from the model's files when it is to run."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardwise.kernels.heap import trim_heap
from shardwise.materialize import Source, materialize_buffers, replace_data
from shardwise.quant.calibrated.patching import intercepted
from shardwise.torch_internals import tensors_in


class Pager:
    """A new one pages nothing, which suits a model that has all its values."""

    def __init__(self) -> None:
        self._paged: dict[nn.Module, dict[str, Tensor]] = {}
        self._loaded: nn.Module | None = None

    def attach(
        self,
        model: nn.Module,
        blocks: Collection[nn.Module],
        source: Source,
        device: torch.device,
        check: Callable[[Tensor], None],
    ) -> None:
        """Fills a model on meta, but for the matrices that only one block holds. `check` sees each parameter once."""
        self._source, self._device, self._check, self._checked = source, device, check, set[str]()
        inside = {module for block in blocks for module in block.modules()}
        outside = (param for module in model.modules() if module not in inside for param in module.parameters(False))
        holders = Counter(map(id, (*outside, *(param for block in blocks for param in block.parameters()))))
        homes = {id(param): block for block in blocks for param in block.parameters()}
        materialize_buffers(model, source, device)
        for name, param in model.named_parameters():
            param.requires_grad_(False)
            if id(param) in homes and holders[id(param)] == 1 and param.dim() > 1 and param.is_floating_point():
                self._paged.setdefault(homes[id(param)], {})[name] = param
                self._drop(param)
            else:
                self._read(name, param)

    @property
    def homes(self) -> dict[int, nn.Module]:
        """The block of each parameter that is paged, by its id."""
        return {id(param): block for block, params in self._paged.items() for param in params.values()}

    def running(self) -> AbstractContextManager[None]:
        """In this context the model can be called."""
        return intercepted(list(self._paged), self._run)

    def load(self, block: nn.Module | None) -> None:
        """Lets go of the last block first."""
        if block is self._loaded or not self._paged:
            return
        for param in self._of(self._loaded).values():
            self._drop(param)
        self._loaded = block
        trim_heap()
        for name, param in self._of(block).items():
            self._read(name, param)

    def pinning(self) -> AbstractContextManager[Any]:
        """A matrix that is used in this context while its block is not loaded stays in memory from then on."""
        return _Pinning(self.homes, self._pin) if self._paged else nullcontext()

    def pin_all(self, reason: str) -> None:
        if self._paged:
            logging.getLogger("shardwise").warning("The whole model is kept in memory, as %s.", reason)
        self.load(None)
        while self._paged:
            for name, param in self._paged.popitem()[1].items():
                self._read(name, param)

    def _run(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.load(block)
        return forward(*args, **kwargs)

    def _of(self, block: nn.Module | None) -> dict[str, Tensor]:
        return {} if block is None else self._paged.get(block, {})

    def _pin(self, block: nn.Module, param: Tensor) -> bool:
        """False if it has its values already."""
        names = [name for name, each in self._of(block).items() if each is param and block is not self._loaded]
        for name in names:
            self._read(name, self._paged[block].pop(name))
        return bool(names)

    def _read(self, name: str, param: Tensor) -> None:
        replace_data(param, self._source.read(name, param.shape, param.dtype, self._device))
        if name not in self._checked:
            self._checked.add(name)
            self._check(param)

    def _drop(self, param: Tensor) -> None:
        """Its shape, dtype and device can still be read, and whatever is computed from it shows."""
        replace_data(param, torch.full((), torch.nan, dtype=param.dtype, device=self._device).expand(param.shape))


class _Pinning(TorchFunctionMode):
    def __init__(self, homes: dict[int, nn.Module], pin: Callable[[nn.Module, Tensor], bool]) -> None:
        super().__init__()
        self._homes, self._pin = homes, pin

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        used = [each for each in tensors_in((args, kwargs)) if id(each) in self._homes]
        if used and tensors_in(result) and sum(self._pin(self._homes[id(each)], each) for each in used):
            return func(*args, **(kwargs or {}))
        return result
