"""The keys that take effect, with their types and DeepSpeed's defaults."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

HalfType = Literal["fp16", "bf16"]
Recompute = Literal["none", "selective", "full"]

_DTYPE_NAMES = {
    "float32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "bfp16": "bf16",
}


def short_dtype_name(value: object) -> str:
    name = str(value).lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name, name)


def _lower(value: object) -> str:
    return str(value).lower()


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _from_text(value: Any) -> Any:
    """Numbers and switches that arrive as text, as YAML's `1e-3` and Hjson's `True` do."""
    if isinstance(value, list):
        return [_from_text(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.lower())
    except ValueError:
        return value
    return parsed if isinstance(parsed, int | float) else value


Int = Annotated[int, BeforeValidator(_not_bool)]
Count = Annotated[Int, Field(gt=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_bool)]
_Dtype = Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(short_dtype_name)]


class Block(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class Fp16Settings(Block):
    """The `fp16` block. A `loss_scale` of 0 is dynamic."""

    enabled: bool = False
    loss_scale: Amount = 0.0
    initial_scale_power: Annotated[Int, Field(ge=0, le=127)] = 16
    loss_scale_window: Count = 1000
    hysteresis: Annotated[Int, Field(ge=0)] = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Amount = 1.0
    auto_cast: bool = False


class Component(Block):
    """The `optimizer` or the `scheduler` block. Whoever builds it checks the `params`."""

    type: str
    params: dict[str, Annotated[Any, BeforeValidator(_from_text)]] = {}


class _Bf16(Block):
    enabled: bool = False


class _Autocast(Block):
    enabled: bool = False
    dtype: Annotated[HalfType, BeforeValidator(short_dtype_name)] = "bf16"


class _DataTypes(Block):
    grad_accum_dtype: _Dtype | None = None
    param_dtype: _Dtype | None = None


class Offload(Block):
    """The `offload_optimizer` or the `offload_param` block."""

    device: Annotated[Literal["none", "cpu", "nvme"], BeforeValidator(_lower)] = "none"
    nvme_path: str | None = None
    pin_memory: bool = True


class _Zero(Block):
    stage: Annotated[Int, Field(ge=0, le=3)] = 0
    offload_optimizer: Offload = Offload()
    offload_param: Offload = Offload()
    cpu_offload: bool = False
    cpu_offload_param: bool = False
    mics_shard_size: Annotated[Int, Field(ge=-1)] = -1
    gather_16bit_weights_on_model_save: bool = False


class _Tp(Block):
    tp_size: Count = 1


class _TensorParallel(Block):
    autotp_size: Annotated[Int, Field(ge=0)] = 0
    tp: _Tp = _Tp()


class ExpertSettings(Block):
    """The `expert_parallel` block. What it says of the routing must be what the model does."""

    enabled: bool = False
    autoep_size: Count = 1
    expert_pattern: str = "experts"
    top_k: Count | None = None
    route_norm: bool | None = None
    routed_scaling_factor: Amount | None = None
    num_expert_groups: Count | None = None
    num_limited_groups: Count | None = None
    score_func: str | None = None


class StepSettings(Block):
    """The `shardwise` block."""

    compile: bool = False
    fused_loss: bool = False
    recompute: Annotated[Recompute, BeforeValidator(_lower)] = "none"
    offload_activations: bool = False
    optimizer_state: Annotated[Literal["fp32", "int8"], BeforeValidator(short_dtype_name)] = "fp32"
    global_balance_loss: bool = False


class FileMonitor(Block):
    """The `tensorboard` or the `csv_monitor` block."""

    enabled: bool = False
    output_path: str = ""
    job_name: str = "DeepSpeedJobName"


class _Wandb(Block):
    enabled: bool = False
    project: str = "deepspeed"
    group: str | None = None
    team: str | None = None


class _HybridEngine(Block):
    enabled: bool | None = None  # None: at stage 3, where the weights fit


class Reporting(Block):
    steps_per_print: Annotated[float, Field(ge=0), BeforeValidator(_not_bool)] = 0  # Trainer gives infinity
    wall_clock_breakdown: bool = False
    tensorboard: FileMonitor = FileMonitor()
    csv_monitor: FileMonitor = FileMonitor()
    wandb: _Wandb = _Wandb()


class TrainingKeys(Reporting):
    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count | None = None
    managed_gradient_accumulation: bool = True
    dataloader_drop_last: bool = False
    gradient_clipping: Amount = 1.0
    gradient_allreduce_op: Literal["mean", "sum"] = "mean"
    communication_data_type: _Dtype | None = None
    zero_allow_untested_optimizer: bool = False
    zero_optimization: _Zero = _Zero()
    tensor_parallel: _TensorParallel = _TensorParallel()
    sequence_parallel_size: Annotated[Int, Field(ge=-1)] = 1
    data_parallel_size: Count | None = None
    expert_parallel: ExpertSettings = ExpertSettings()
    fp16: Fp16Settings = Fp16Settings()
    bf16: _Bf16 = _Bf16()
    torch_autocast: _Autocast = _Autocast()
    data_types: _DataTypes = _DataTypes()
    hybrid_engine: _HybridEngine = _HybridEngine()
    shardwise: StepSettings = StepSettings()
    optimizer: Component | None = None
    scheduler: Component | None = None


def effective_keys(block: type[BaseModel] = TrainingKeys, prefix: str = "") -> Iterator[str]:
    """The dotted name of every key above."""
    for name, info in block.model_fields.items():
        if isinstance(info.default, BaseModel):
            yield from effective_keys(type(info.default), f"{prefix}{name}.")
        elif Component in get_args(info.annotation):
            yield from effective_keys(Component, f"{prefix}{name}.")
        else:
            yield prefix + name
