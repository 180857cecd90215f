"""How `init_inference` is asked to quantize: an integer `dtype`, and the `quant` block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.config.catalog import Refusal, keys_under
from shardwise.errors import ConfigError

WIDTHS = {f"int{bits}": bits for bits in range(2, 9)}  # by dtype
_BY_NAME = 'Use quant={"bits": {name: width}}, where the width None keeps a matrix in floats.'


@dataclass(frozen=True)
class Quantization:
    bits: int
    group_size: int = 32
    symmetric: bool = True
    by_name: tuple[tuple[str, int | None], ...] = ()  # the first pattern that matches gives a matrix its width


def _width(value: Any) -> int:
    if type(value) is not int or value not in WIDTHS.values():
        raise ValueError("a width is a whole number of bits from 2 to 8.")
    return value


def _widths_by_name(value: Any) -> tuple[tuple[str, int | None], ...]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        raise ValueError('it must be a dict from names to widths, such as {"lm_head": 8}. dtype gives the others\'.')
    return tuple((name, None if bits is None else _width(bits)) for name, bits in value.items())


def _group_size(value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**31 or value % 32:
        raise ValueError("it must be a positive multiple of 32.")
    return value


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("it must be true or false.")
    return value


def _is_symmetric(value: Any) -> bool:
    if value not in ("symmetric", "asymmetric"):
        raise ValueError('it must be "symmetric" or "asymmetric".')
    return value == "symmetric"


BLOCKS = ("quant", "quant.weight", "quant.activation", "quant.qkv")
READERS: dict[str, Callable[[Any], Any]] = {
    "quant.bits": _widths_by_name,
    "quant.group_size": _group_size,
    "quant.symmetric": switch,
    "quant.enabled": switch,
    "quant.weight.enabled": switch,
    "quant.weight.num_bits": _width,
    "quant.weight.q_type": _is_symmetric,
}
HINTS = keys_under(
    "quant.", "weight.q_groups activation.enabled activation.num_bits activation.q_type activation.q_groups"
)
REFUSALS = {
    "quant.qkv.enabled": Refusal("floats in Q, K and V alone", _BY_NAME, lambda value: not value),
    "quant.weight.post_init_quant": Refusal("ZeRO-Inference's quantization", _BY_NAME, bool),
    "quant.weight.quantized_initialization": Refusal(
        "ZeRO-Inference's quantization", "Remove it: dtype='int8' quantizes the weights as they are read.", bool
    ),
}


def quantization_of(values: Mapping[str, Any]) -> Quantization | None:
    """`values` has what the readers made of the keys that were given."""
    dtype, given = values.get("dtype"), [key for key in values if key in READERS]
    off = [key for key in given if key.endswith(".enabled") and not values[key]]
    if dtype not in WIDTHS:
        if given and not off:
            raise ConfigError(f"{given[0]} asks for quantized weights, but dtype does not. Add dtype='int8' or 'int4'.")
        return None
    if off:
        raise ConfigError(f"dtype={dtype!r} asks for quantized weights, but {off[0]} is false. Remove one of them.")
    bits = values.get("quant.weight.num_bits", WIDTHS[dtype])
    if dtype != "int8" and bits != WIDTHS[dtype]:  # in DeepSpeed, int8 stands for every width
        raise ConfigError(f"quant.weight.num_bits={bits} contradicts dtype={dtype!r}. Keep one.")
    symmetric = values.get("quant.symmetric", values.get("quant.weight.q_type", True))
    if symmetric != values.get("quant.weight.q_type", symmetric):
        raise ConfigError("quant.symmetric contradicts quant.weight.q_type. Keep one.")
    return Quantization(bits, values.get("quant.group_size", 32), symmetric, values.get("quant.bits", ()))
