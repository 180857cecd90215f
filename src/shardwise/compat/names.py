"""Where each of DeepSpeed's modules and names is found here, and the import hook that serves them. Imports no torch."""

import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn, cast

from shardwise.errors import ConfigError

DEEPSPEED_VERSION = "0.20.3"  # the release whose behaviour is followed

_ZERO = {"shardwise.zero": "*"}
_ACCELERATOR = {"shardwise.compat.api.accelerator": "get_accelerator"}
_ENGINE = {"shardwise.compat.engine": "DeepSpeedEngine DeepSpeedHybridEngine=DeepSpeedEngine"}
_CHECKPOINTING = {
    "shardwise.compat.api.activations": "checkpoint non_reentrant_checkpoint configure is_configured reset"
}
_HELPERS = "shardwise.compat.api.helpers"
_MOE = "shardwise.compat.api.moe"
_OPTIMIZERS = "shardwise.train.optim.optimizers"

# For each module of DeepSpeed's, the names that it takes from ours. `theirs=ours` renames, and `*` is all public names.
_MODULES: dict[str, dict[str, str]] = {
    "": {
        **_ACCELERATOR,
        **_ENGINE,
        "shardwise": "OnDevice InferenceEngine init_distributed init_inference",
        "shardwise.compat.setup": "initialize tp_model_init",
        "shardwise.compat.api.arguments": "add_config_arguments",
        _HELPERS: "logger log_dist",
    },
    "accelerator": _ACCELERATOR,
    "checkpoint": {},
    "checkpoint.utils": {_HELPERS: "clone_tensors_for_torch_save"},
    "checkpointing": _CHECKPOINTING,
    "comm": {"shardwise.compat.api.collectives": "*"},
    "inference": {},
    "inference.engine": {"shardwise": "InferenceEngine"},
    "launcher": {},
    "launcher.runner": {"shardwise.compat.api.arguments": "DEEPSPEED_ENVIRONMENT_NAME"},
    "moe": {},
    "moe.experts": {_MOE: "Experts"},
    "moe.layer": {_MOE: "MoE"},
    "moe.sharded_moe": {_MOE: "MOELayer TopKGate"},
    "moe.utils": {
        _MOE: "has_moe_layers is_moe_param is_moe_param_group configure_moe_param_groups "
        "split_params_into_shared_and_expert_params split_params_into_different_moe_groups_for_optimizer"
    },
    "ops": {},
    "ops.adagrad": {"torch.optim": "DeepSpeedCPUAdagrad=Adagrad"},
    "ops.adam": {_OPTIMIZERS: "FusedAdam DeepSpeedCPUAdam"},
    "ops.adam.cpu_adam": {_OPTIMIZERS: "DeepSpeedCPUAdam"},
    "ops.adam.fused_adam": {_OPTIMIZERS: "FusedAdam"},
    "ops.lamb": {"shardwise.train.optim.lamb": "FusedLamb=Lamb"},
    "ops.lion": {_OPTIMIZERS: "FusedLion=Lion DeepSpeedCPULion=Lion"},
    "runtime": {},
    "runtime.activation_checkpointing": {},
    "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
    "runtime.base_optimizer": {"torch.optim": "DeepSpeedOptimizer=Optimizer"},
    "runtime.dataloader": {_HELPERS: "RepeatingLoader"},
    "runtime.engine": _ENGINE,
    "runtime.hybrid_engine": _ENGINE,
    "runtime.lr_schedules": {
        "shardwise.train.optim.schedules": "WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest",
        _HELPERS: "VALID_LR_SCHEDULES",
    },
    "runtime.sequence_parallel": {},
    "runtime.sequence_parallel.ulysses_sp": {
        "shardwise.compat.api.ulysses": "UlyssesSPAttentionHF UlyssesSPDataLoaderAdapter"
    },
    "runtime.utils": {_HELPERS: "see_memory_usage move_to_device"},
    "runtime.zero": _ZERO,
    "runtime.zero.offload_config": {_HELPERS: "OffloadDeviceEnum OffloadStateTypeEnum"},
    "runtime.zero.partition_parameters": {**_ZERO, **_ACCELERATOR, _HELPERS: "zero_wrapper_for_fp_tensor_constructor"},
    "utils": {
        "shardwise": "OnDevice",
        "shardwise.utils": "*",
        _HELPERS: "logger log_dist set_z3_leaf_modules RepeatingLoader",
    },
    "utils.groups": {"shardwise.compat.api.groups": "*"},
    "utils.logging": {_HELPERS: "logger log_dist"},
    "utils.zero_to_fp32": {"shardwise.compat.api.zero_to_fp32": "*"},
    "zero": _ZERO,
}

_ADAPTED_FOR_LIBRARIES = {"initialize": "initialize", "Init": "LibraryInit"}

_PIPELINE = "pipeline parallelism", "ZeRO stage 3 spreads a model's memory over the ranks."
_ZERO_CLASSES = "DeepSpeed's own ZeRO classes and memory estimators", "`shardwise plan` predicts memory."
_PROFILING = "profiling", "Use torch.profiler."
_ESTIMATORS = "estimate_zero{0}_model_states_mem_needs_all_live estimate_zero{0}_model_states_mem_needs_all_cold"
# Libraries import these with no guard, for an option or an `isinstance`. So they import, and fail when they are called.
_UNUSABLE: dict[str, tuple[tuple[str, str], str]] = {
    "": (_PIPELINE, "PipelineModule PipelineEngine"),
    "pipe": (_PIPELINE, "PipelineModule LayerSpec TiedLayerSpec"),
    "runtime.pipe": (_PIPELINE, "PipelineModule LayerSpec TiedLayerSpec"),
    "runtime.pipe.engine": (_PIPELINE, "PipelineEngine"),
    "runtime.pipe.module": (_PIPELINE, "PipelineModule LayerSpec TiedLayerSpec"),
    "runtime.zero.stage3": (_ZERO_CLASSES, "DeepSpeedZeroOptimizer_Stage3 " + _ESTIMATORS.format(3)),
    "runtime.zero.stage_1_and_2": (_ZERO_CLASSES, "DeepSpeedZeroOptimizer " + _ESTIMATORS.format(2)),
    "profiling": (_PROFILING, ""),
    "profiling.flops_profiler": (_PROFILING, "FlopsProfiler get_model_profile"),
    "profiling.flops_profiler.profiler": (_PROFILING, "FlopsProfiler get_model_profile"),
    "compression": (("compression through Python calls", "Put the MoQ block in the config, and drop the call."), ""),
}
_UNUSABLE["compression.compress"] = _UNUSABLE["compression"][0], "init_compression redundancy_clean"
_MODULES = dict.fromkeys(_UNUSABLE, {}) | _MODULES  # noqa: RUF024

# Who imports these has a fallback for when that fails.
_REFUSED = {
    ("an attention layer of its own", "Set sequence_parallel_size, and use transformers' attention."): "sequence",
    ("DeepSpeed's own kernels", "Use the model's own layers."): (
        "ops.transformer ops.sparse_attention ops.op_builder DeepSpeedTransformerLayer DeepSpeedTransformerConfig"
    ),
    ("a constructor of its own for MiCS", "Use zero.Init, with mics_shard_size in the config."): "zero.MiCS_Init",
    ("autotuning", "`shardwise plan` proposes a config."): "autotuning",
}
_REFUSALS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}


class MissingName(ConfigError, AttributeError):
    """`hasattr` still answers no."""


class MissingModule(ConfigError, ModuleNotFoundError):
    """An optional import still falls back."""

    def __init__(self, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.name = name


def look_up(root: str, module: str, name: str) -> Any:
    """`name` in DeepSpeed's `module`, where the top-level package is called `root`."""
    path = f"{module}.{name}".lstrip(".")
    if not name.startswith("_") or name.startswith("_get_"):
        for home, names in _MODULES[module].items():
            if (ours := _spellings(home, names).get(name)) is not None:
                if root == "deepspeed" and name in _ADAPTED_FOR_LIBRARIES:
                    home, ours = "shardwise.compat.huggingface.setup", _ADAPTED_FOR_LIBRARIES[name]
                return getattr(import_module(home), ours)
        if path in _MODULES:
            return import_module(f"{root}.{path}")
        if module in _UNUSABLE and name in _UNUSABLE[module][1].split():
            return _unusable(name, _refusal(root, name, _UNUSABLE[module][0]))
    raise MissingName(_refusal(root, path, _REFUSALS.get(path)))


@cache
def _unusable(name: str, message: str) -> type:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise ConfigError(message)

    return type(name, (), {"__new__": refuse, "__doc__": message})


def _spellings(home: str, names: str) -> dict[str, str]:
    listed = import_module(home).__all__ if names == "*" else names.split()
    return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in listed}


def _refusal(root: str, path: str, reason: tuple[str, str] | None) -> str:
    if reason is not None:
        feature, remedy = reason
        return f"{root}.{path} needs {feature}, which shardwise does not support. {remedy}"
    return f"shardwise has no {root}.{path}. Its migration page lists the names of DeepSpeed's that it has."


def _is_probe() -> bool:
    """Whether `importlib.util.find_spec` asks, whose answer for a missing module is None and no error."""
    import importlib.util
    import inspect

    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name in ("_is_probe", "find_spec", "_find_spec"):
        if frame.f_code is importlib.util.find_spec.__code__:
            return True
        frame = frame.f_back
    return False


class Finder:
    """Makes the modules above under `root`. It does without `importlib.abc`, which is slow to import."""

    def __init__(self, root: str) -> None:
        self.root = root

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        root, _, module = fullname.partition(".")
        if root != self.root:
            return None
        if module in _REFUSALS or (module not in _MODULES and root == "deepspeed"):
            if _is_probe():
                return None
            # Given the full name, `from x import y` would put its own message in place of ours.
            raise MissingModule(_refusal(root, module, _REFUSALS.get(module)), name=root)
        return ModuleSpec(fullname, cast(Any, self), is_package=True) if module in _MODULES else None

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary one will do."""

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        vars(module)["__getattr__"] = partial(look_up, self.root, path)
        if not path:
            major, minor, patch = map(int, DEEPSPEED_VERSION.split("."))
            vars(module).update(
                __version__=DEEPSPEED_VERSION, __version_major__=major, __version_minor__=minor, __version_patch__=patch
            )


def serve_under_shardwise() -> None:
    """Last among the finders, so that it gets only the names that are no real modules."""
    sys.meta_path.append(Finder("shardwise"))
