"""What every kind of folder says about the optimizer in the same words: groups, steps and the loss scale."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardwise.checkpoint.contents import OptimizerGroup
from shardwise.checkpoint.deepspeed.plain import Plain
from shardwise.storage.inert import Foreign, TensorView
from shardwise.storage.torchfile import TorchFile


def group_of(file: TorchFile, saved: Mapping[str, Any], members: Iterable[str]) -> OptimizerGroup:
    # DeepSpeed's own Adam leaves a `step` here that it never advances.
    options = Plain(file)({key: value for key, value in saved.items() if key not in ("params", "step")})
    if options.get("bias_correction") is True:  # torch's classes have no such switch, and always correct
        del options["bias_correction"]
    if isinstance(options.get("betas"), list):
        options["betas"] = tuple(options["betas"])
    return OptimizerGroup(list(members), options)


def is_flat_state(key: str, value: Any) -> bool:
    """Whether an entry in the state of a flat buffer has a value for each element."""
    return key != "step" and isinstance(value, TensorView) and value.shape != ()


def scalar(file: TorchFile, key: str, value: Any) -> Any:
    """A step is an int from DeepSpeed's Adam and a float tensor from torch's."""
    value = Plain(file)(value)
    return int(value) if key == "step" else value


def scalars_of_flat_state(file: TorchFile, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: scalar(file, key, value) for key, value in state.items() if not is_flat_state(key, value)}


def common_state_of(file: TorchFile, states: Mapping[Any, Any]) -> dict[str, Any] | None:
    """What an optimizer keeps beside the states of its weights, which are numbered."""
    return Plain(file)({key: value for key, value in states.items() if not isinstance(key, int)}) or None


def stage_of(entries: Mapping[str, Any], default: int | None) -> int | None:
    stage = entries.get("zero_stage", default)
    return int(stage.arguments[0]) if isinstance(stage, Foreign) else stage


def loss_scale_of(entries: Mapping[str, Any]) -> dict[str, Any] | None:
    """ZeRO pickles its scaler; without ZeRO the same fields lie among the entries. A fixed scale is no state."""
    scaler = entries.get("loss_scaler")
    fields = scaler.attributes if isinstance(scaler, Foreign) else entries
    if "last_overflow_iter" not in fields:
        return None
    return {
        "scale": float(fields["cur_scale"]),
        "patience": int(fields.get("cur_hysteresis", 1)),
        "clean_steps": int(fields["cur_iter"] - fields["last_overflow_iter"] - 1),
    }
