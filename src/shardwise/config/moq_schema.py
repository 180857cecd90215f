"""The keys of DeepSpeed's two spellings of quantized training (MoQ), with their types and defaults.

They are not sifted with the others, since a group has a name of the user's choosing.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import BeforeValidator, Field

from shardwise.config.reader import Document
from shardwise.config.schema import Amount, Block, Count, Int
from shardwise.config.sift import is_auto, is_comment, validate
from shardwise.config.spelling import did_you_mean

_OLD_SPELLINGS = {"quantize-algo": "quantize_algo"}
_K = TypeVar("_K", bound="Keys")
_Bits = Annotated[Int, Field(ge=1, le=16)]
_Steps = Annotated[Int, Field(ge=0)]
_Size = Annotated[Count, Field(lt=2**31)]
_lowercase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_Kind = Annotated[Literal["symmetric", "asymmetric"], _lowercase]
_Rounding = Annotated[Literal["nearest", "stochastic"], _lowercase]
_Patterns = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Keys(Block):
    hints: ClassVar[tuple[str, ...]] = ()


class EigenvalueSettings(Keys):
    enabled: bool = False
    measure: Literal["hessian", "fisher"] = "hessian"  # not in DeepSpeed
    verbose: bool = False
    max_iter: Count = 100
    tol: Annotated[Amount, Field(gt=0)] = 1e-2
    stability: Amount = 1e-6
    gas_boundary_resolution: Count = 1
    layer_name: str = ""  # empty: the blocks that ZeRO uses
    layer_num: _Steps = 0  # 0: all


class _Blending(Keys):
    enabled: bool = False
    quantize_change_ratio: Annotated[Amount, Field(gt=0, le=1)] = 0.001


class Shared(Keys):
    """What the two spellings call alike."""

    hints = ("quantizer_kernel",)
    enabled: bool = False
    quantize_verbose: bool = False
    quantize_weight_in_forward: bool = False
    quantize_groups: Count = 1
    group_size: _Size | None = None
    fp16_mixed_quantize: _Blending = _Blending()


class _Widths(Keys):
    start_bits: _Bits = 16
    target_bits: _Bits = 16


class _Schedule(Keys):
    quantize_period: _Steps = 100
    schedule_offset: _Steps = 100


class _Algorithm(Keys):
    q_type: _Kind | None = None
    rounding: _Rounding = "nearest"


class QuantizeTraining(Shared):
    quantize_bits: _Widths = _Widths()
    quantize_schedule: _Schedule = _Schedule()
    quantize_algo: _Algorithm = _Algorithm()
    quantize_type: _Kind | None = None
    eigenvalue: EigenvalueSettings = EigenvalueSettings()


class _SharedParameters(Shared):
    schedule_offset: _Steps = 0
    quantization_type: _Kind = "symmetric"
    rounding: _Rounding = "nearest"


class _Params(Keys):
    start_bits: _Bits | None = None
    target_bits: _Bits
    quantization_period: _Steps = 1
    group_size: _Size | None = None
    quantization_type: _Kind | None = None


class _Group(Keys):
    hints = ("related_modules",)
    params: _Params
    modules: _Patterns = Field(["*"])


class WeightQuantization(Keys):
    shared_parameters: _SharedParameters = _SharedParameters()
    different_groups: dict[str, _Group] = Field({})


def given(document: Document, key: str, block: Any) -> dict[str, Any]:
    """The keys of a block that have a value."""
    if block is None or block is False or is_auto(block):
        return {}
    if not isinstance(block, Mapping):
        raise document.error(key, f"'{key}' must be a block in braces, not {block!r}.")
    return {str(name): value for name, value in block.items() if value is not None and not is_auto(value)}


def read_block(document: Document, key: str, block: Any, kind: type[_K], hints: list[str]) -> _K:
    return validate(document, kind, _sifted(document, key, block, kind, hints), lambda inner: f"{key}.{inner}")


def _sifted(document: Document, prefix: str, block: Any, kind: type[Keys], hints: list[str]) -> dict[str, Any]:
    values = {}
    for written, value in given(document, prefix, block).items():
        name, key = _OLD_SPELLINGS.get(written, written), f"{prefix}.{written}"
        if name in kind.hints or is_comment(name):
            hints.append(key)
            continue
        if name not in kind.model_fields:
            raise document.error(key, f"unknown key '{key}'. {did_you_mean(name, [*kind.model_fields, *kind.hints])}")
        if name in values:
            raise document.error(key, f"'{key}' is given in two spellings. Keep one.")
        inner: Any = kind.model_fields[name].annotation
        if get_origin(inner) is dict:
            named = given(document, key, value)
            notes = [each for each in named if is_comment(each) and not isinstance(named[each], Mapping)]
            hints += (f"{key}.{each}" for each in notes)
            value = {
                each: _sifted(document, f"{key}.{each}", named[each], get_args(inner)[1], hints)
                for each in named
                if each not in notes
            }
        elif isinstance(inner, type) and issubclass(inner, Keys):
            value = _sifted(document, key, value, inner, hints)
        values[name] = value
    return values
