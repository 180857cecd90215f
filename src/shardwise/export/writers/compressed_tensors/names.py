"""vLLM reads the names that the published models have, which are not always those of transformers' modules."""

from typing import Any, NamedTuple

import torch

from shardwise.errors import ModelError
from shardwise.materialize.conversion import Conversion, saving_conversions
from shardwise.policy.stacks import is_routed, stacks_of

_OF_LLAMA4 = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}  # transformers lists them itself


class FileTensor(NamedTuple):
    """A tensor of the files. Each matrix of stacked experts is one, as if of a linear layer."""

    key: str
    rows: range | None = None  # among those of all the experts


def cannot_write(cause: str) -> ModelError:
    return ModelError(f"This model cannot be written as compressed-tensors: {cause}. Write a quantized folder instead.")


def names_in_files(model: Any, names: list[str]) -> dict[str, list[FileTensor]]:
    found = {}
    for conversion in saving_conversions(model, names, None):
        first, *others = conversion.inputs
        owner, _, attribute = first.rpartition(".")
        if attribute in stacks_of(module := model.get_submodule(owner)) and not others:
            found[first] = _by_expert(conversion, module, attribute)
        elif conversion.converter is None:
            found[first] = [FileTensor(conversion.target)]
        else:
            raise cannot_write(f"transformers rearranges {first} when it loads it")
    return found


def _by_expert(conversion: Conversion, module: Any, attribute: str) -> list[FileTensor]:
    """The conversion is run on the numbers of the rows, which shows where each goes."""
    name, (count, outputs, inputs) = next(iter(conversion.inputs)), getattr(module, attribute).shape
    if not is_routed(module) and conversion.converter is None:
        prefix, parts = conversion.target.removesuffix(attribute), _OF_LLAMA4[attribute]
        keys, each = [f"{prefix}{at}.{part}.weight" for at in range(count) for part in parts], inputs // len(parts)
        return [FileTensor(key, range(index * each, (index + 1) * each)) for index, key in enumerate(keys)]
    if conversion.converter is not None and not stacks_of(module)[attribute]:
        numbers = torch.arange(count * outputs, device="cpu").view(count, outputs, 1)
        made = conversion.run(lambda _: numbers)
        stored = [FileTensor(key, range(top := int(part.min()), top + len(part))) for key, part in made.items()]
        if all(key.endswith(".weight") and made[key].tolist() == [[row] for row in rows or ()] for key, rows in stored):
            return stored
    raise cannot_write(f"its files keep {name} stacked, and the format's readers take only a matrix for each expert")
