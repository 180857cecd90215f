"""Keeps the ranks that run one batch alike where the model's values are, and apart where they are not."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from shardwise.comm import Group
from shardwise.errors import UsageError
from shardwise.nn.parallel_layers import OutputParallel, RegionInput
from shardwise.policy.tree import base_layer
from shardwise.torch_internals import in_backward, tree_leaves

GPU_CALLS_COMPARED = 4  # reading a GPU's values makes the host wait, so later only the shapes are compared
_CACHE = re.compile(r"(^|_)past(_|$)|caches?$")  # such an argument holds this rank's own heads


def generators_for(device: torch.device) -> list[torch.Generator]:
    on_device = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def entry_points(model: nn.Module, split: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The model, and the transformers models in it that hold a `split` module: wrappers and `generate` call those."""
    split = set(split)
    for module in model.modules():
        is_entry = module is model or hasattr(type(module), "base_model_prefix")
        if is_entry and not split.isdisjoint(module.modules()):
            yield module


class CallCheck:
    """A hook before a split model's call: its ranks must have one batch, and they get the first one's random state."""

    def __init__(self, group: Group, heads: Sequence[OutputParallel], outermost: bool) -> None:
        self._group, self._heads, self._outermost = group, heads, outermost
        self._calls = 0

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if not in_backward() and self._outermost:
            self._group.partners.cover = None  # left by an interrupt, for which torch calls no hook
        if not self._group.same(self._digest(module, args, kwargs)):
            raise UsageError(
                "The ranks of a tensor- or sequence-parallel group called the model with different inputs, or in "
                "different modes. They run one batch between them: give them the same batch, split the data by "
                "engine.data_rank and engine.data_size, and seed any random choice of data alike."
            )
        config = vars(module).get("config")
        if kwargs.get("output_attentions") or getattr(config, "output_attentions", False):
            raise UsageError("Each rank has only its own heads' attentions. Leave output_attentions off.")
        self._align_generators(next(module.parameters()).device)
        if kwargs.get("labels") is not None:
            for head in self._heads:
                head.expects_loss = True

    def _digest(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        digest = xxhash.xxh3_64(bytes([module.training, torch.is_grad_enabled()]))
        for value in (*args, *(kwargs[name] for name in sorted(kwargs) if not _CACHE.search(name))):
            for tensor in [value] if isinstance(value, Tensor) else tree_leaves(value):
                if type(tensor) is Tensor and tensor.layout == torch.strided:
                    digest.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
                    if self._compares_values(tensor):
                        digest.update(tensor.detach().cpu().reshape(-1).clone().view(torch.uint8).numpy().data)
        return digest.intdigest()

    def _compares_values(self, tensor: Tensor) -> bool:
        """Activations are left out: unlike processors may round them differently."""
        is_input = not tensor.is_floating_point() or (self._outermost and not tensor.requires_grad)
        return is_input and (tensor.is_cpu or self._calls <= GPU_CALLS_COMPARED)

    def _align_generators(self, device: torch.device) -> None:
        for generator in generators_for(device):
            state = generator.get_state()
            if not self._group.same(xxhash.xxh3_64_intdigest(state.numpy().data)):
                self._group.broadcast_on_host(state)
                generator.set_state(state)


class OwnDropout:
    """Gives each rank a random stream of its own from a region's column layers to its row layer.

    The stream is seeded from the shared one and then dropped, so recomputing a block or resuming a run needs no state
    beyond torch's own.
    """

    def __init__(self, rank: int, entry: RegionInput) -> None:
        self._rank, self._entry = rank, entry
        self._shared: tuple[torch.Generator, Tensor] | None = None

    def attach(
        self, owner: nn.Module, columns: Sequence[nn.Module], row: nn.Module, whole: Sequence[nn.Module]
    ) -> None:
        """The `whole` layers run between the columns, and compute the same on all ranks."""
        self._row: Any = base_layer(row)
        for layer in whole:
            layer.register_forward_pre_hook(self._leave)
        for column in columns:  # an adapter's dropout on the input of a column layer is the same on all ranks
            column.register_forward_pre_hook(self._leave)
            column.register_forward_hook(self._enter)
        row.register_forward_hook(self._finish)
        owner.register_forward_pre_hook(self._start)
        owner.register_forward_hook(self._finish, always_call=True)

    def _start(self, *_: Any) -> None:
        if not self._is_compiled_whole():
            self._shared = None  # left by an interrupt, and long out of date

    def _enter(self, module: nn.Module, _: Any, output: Tensor) -> None:
        if module.training and not self._is_compiled_whole():
            self._branch(output.device)

    def _leave(self, *_: Any) -> None:
        if not self._is_compiled_whole():
            self._return()

    def _finish(self, *_: Any) -> None:
        self._leave()
        self._entry.forget()

    def _is_compiled_whole(self) -> bool:
        """By the engine, which does that only to a block that draws no random numbers."""
        return torch.compiler.is_compiling() and getattr(self._row, "holds_cuts", False)

    @torch.compiler.disable
    def _branch(self, device: torch.device) -> None:
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        generator = generators_for(device)[-1]
        self._shared = generator, generator.get_state()
        generator.manual_seed(seed + self._rank)

    @torch.compiler.disable
    def _return(self) -> None:
        if self._shared is not None:
            self._shared[0].set_state(self._shared[1])
            self._shared = None
