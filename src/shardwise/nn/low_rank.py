"""A LoRA update on this rank's cut of a weight: applied beside the weight, or merged into it and taken out exactly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.errors import ModelError
from shardwise.policy.tree import base_layer

_BLOCK = 1 << 18  # elements that are merged at a time, which bounds the scratch memory


class Rounded(NamedTuple):
    """The elements of a block that subtracting the update does not bring back, and what they were."""

    places: np.ndarray  # a bit for each element
    values: Tensor


@dataclass(frozen=True, eq=False)
class LowRank:
    """`scale * up @ down`. Of the two factors, the one along the layer's cut has only this rank's stretches."""

    down: Tensor  # [rank, inputs], where an embedding's inputs are its tokens
    up: Tensor  # [outputs, rank]
    scale: float

    def added(self, layer: nn.Module, input: Tensor, output: Tensor) -> Tensor:
        """The layer's output with the update. On a row layer it is a term of the sum, like the output itself."""
        scale: Any = self.scale
        if isinstance(layer, nn.Embedding):
            narrow, scale = functional.embedding(input, self.down.T), scale * getattr(layer, "embed_scale", 1)
        else:
            narrow = functional.linear(input.to(self.down.dtype), self.down)
        return (output + functional.linear(narrow * scale, self.up)).to(output.dtype)

    def hook(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        return self.added(layer, (*args, *kwargs.values())[0], output)

    def merge_into(self, weight: Tensor, transposed: bool) -> list[Rounded]:
        """Returns what `take_out_of` needs. A failure leaves the weight as it was."""
        rounded: list[Rounded] = []
        try:
            for block, update in self._blocks(weight, transposed):
                merged = (block + update).to(block.dtype)
                lost = (merged - update).to(block.dtype) != block
                rounded.append(Rounded(np.packbits(lost.cpu().numpy()), block[lost].cpu()))
                block.copy_(merged)
        except BaseException:
            self.take_out_of(weight, transposed, rounded)
            raise
        return rounded

    def take_out_of(self, weight: Tensor, transposed: bool, rounded: list[Rounded]) -> None:
        for (block, update), (places, values) in zip(self._blocks(weight, transposed), rounded, strict=False):
            lost = torch.from_numpy(np.unpackbits(places, count=block.numel())).view(block.shape).bool()
            block.copy_((block - update).to(block.dtype).masked_scatter(lost.to(block.device), values.to(block.device)))

    def _blocks(self, weight: Tensor, transposed: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """In float64, so that neither TF32, autocast nor the number of threads changes how the update is rounded."""
        left, right = (self.down.T, self.up.T) if transposed else (self.up, self.down)
        right, rows = right.double() * self.scale, max(1, _BLOCK // max(1, weight.shape[1]))
        for block, factor in zip(weight.detach().split(rows), left.split(rows), strict=True):
            yield block, factor.double() @ right


class AdaptableEmbedding(nn.Module):
    """Goes under `VocabularyParallel`, so that an update is added before the ranks add up their rows."""

    updates: tuple[LowRank, ...] = ()

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        for update in self.updates:
            output = update.added(self, input, output)
        return output


class SharedAllReduce(nn.Module):
    """Goes over PEFT's wrapper of a row layer, whose adapters then share that layer's all-reduce."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        peft: Any = self
        names = [name for name in peft.active_adapters if name in peft.lora_A]
        if args or kwargs or peft.disable_adapters or peft.merged or any(peft.lora_bias[name] for name in names):
            return super().forward(input, *args, **kwargs)
        layer, own = peft.base_layer, peft.base_layer.updates
        theirs = (LowRank(peft.lora_A[name].weight, peft.lora_B[name].weight, peft.scaling[name]) for name in names)
        layer.updates = (*own, *theirs)
        try:
            return layer(input)
        finally:
            layer.updates = own


def adapter_halves(name: str, module: Any, by_output: bool) -> list[nn.Module]:
    """Of each LoRA adapter on a layer, the matrix that makes its outputs, or the one that takes its inputs."""
    if base_layer(module) is module:
        return []
    kind = type(module)
    plain = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    variants = [type(variant).__name__ for variant in getattr(module, "lora_variant", {}).values()]
    if not plain or variants or base_layer(base_layer(module)) is not base_layer(module):
        found = variants[0] if variants else f"{kind.__module__}.{kind.__name__}"
        raise ModelError(
            f"{name} has an adapter that cannot be split ({found}). Tensor parallelism takes plain LoRA: use that, "
            "or ZeRO alone."
        )
    return list((module.lora_B if by_output else module.lora_A).values())
