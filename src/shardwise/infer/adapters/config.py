"""PEFT's adapter_config.json: which modules an adapter changes, and by what scale. Every key works or is refused."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from shardwise.errors import ModelError
from shardwise.models.source import AdapterFiles

MERGE_FIRST = "Merge it with PEFT (merge_and_unload) and run the merged model."

# These matter only in training, only under a key that is refused, or not at all.
_WITHOUT_EFFECT = frozenset(
    (
        *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout", "runtime_config"),
        *("megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config", "lora_ga_config"),
        "fan_in_fan_out",  # the layer itself tells how it stores its weight
        "bias",  # trained biases are in the file
    )
)
# The other initializations (PiSSA, OLoRA, LoftQ...) move a part of the base weights into the adapter.
_KEEPS_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")


def _pattern(text: str) -> str:
    try:
        re.compile(f"({text})")
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression ({error})") from None
    return text


_Pattern = Annotated[str, AfterValidator(_pattern)]
_Rank = Annotated[int, Field(gt=0)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class AdapterConfig(BaseModel):
    """The keys that take effect, with PEFT's defaults."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    base_model_name_or_path: str | None = None
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[_Pattern, _Rank] = {}
    alpha_pattern: dict[_Pattern, _Alpha] = {}
    target_modules: list[str] | _Pattern | None = None
    exclude_modules: list[str] | _Pattern = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[_Pattern] | _Pattern = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether the adapter has its own copy of this module, or of one around it."""
        return any(f".{saved}." in f".{module}." for saved in self.modules_to_save)

    def targets(self, module: str) -> bool | None:
        """Whether the module gets a low-rank update. None if the config leaves that to the file."""
        if self.target_modules in (None, "all-linear"):
            return None
        if _names(self.exclude_modules, module) or self.saves(module) or not _names(self.target_modules, module):
            return False
        by_ending = isinstance(self.target_modules, list) and module not in self.target_modules
        layers = _as_list(self.layers_to_transform)
        return not (by_ending and layers) or self._layer_number(module) in layers

    def _layer_number(self, module: str) -> int | None:
        for holder in _as_list(self.layers_pattern or r"(?<=\.)[^.]*"):
            if found := re.search(rf"(?:^|\.)(?:{holder})\.(?P<layer>\d+)\.", module):
                return int(found["layer"])
        return None


def is_servable(adapter: AdapterFiles) -> bool:
    """Whether the engine runs it by itself. Others, such as DoRA, PEFT must merge."""
    try:
        parse_adapter_config(adapter.options, adapter.config_file)
    except ModelError:
        return False
    return True


def parse_adapter_config(options: dict[str, Any], path: Path) -> AdapterConfig:
    values = {key: value for key, value in options.items() if value is not None}
    if str(kind := values.pop("peft_type", None)).upper() != "LORA":
        raise ModelError(f"{path} has the peft_type {kind!r}, and only LORA is supported. {MERGE_FIRST}")
    if (start := values.pop("init_lora_weights", True)) not in _KEEPS_THE_BASE:
        raise ModelError(
            f"{path} has init_lora_weights={start!r}, so the adapter belongs to changed base weights. Save it as a "
            "plain LoRA adapter (PEFT's path_initial_model_for_weight_conversion), or merge it with PEFT."
        )
    known = _WITHOUT_EFFECT | AdapterConfig.model_fields.keys()
    if asked := [key for key, value in values.items() if value and key not in known and not key.startswith("_")]:
        raise ModelError(f"{path} asks for {', '.join(asked)}, which shardwise does not support. {MERGE_FIRST}")
    try:
        return AdapterConfig.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[-1]
        raise ModelError(f"{path}: {fault['loc'][0]} is {fault['input']!r}. {fault['msg']}. Fix the file.") from None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _names(selection: list[str] | str | None, module: str) -> bool:
    if isinstance(selection, str):
        return re.fullmatch(selection, module) is not None
    return any(f".{module}".endswith(f".{ending}") for ending in selection or ())


def _by_pattern(values: dict[str, Any], module: str, default: Any) -> Any:
    return next((value for ending, value in values.items() if re.search(rf"(^|\.)({ending})$", module)), default)
