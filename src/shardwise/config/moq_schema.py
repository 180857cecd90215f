"""The keys of DeepSpeed's two spellings of quantized training (MoQ), with their types and defaults."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from shardwise.config.schema import Amount, Block, Count, Int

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
