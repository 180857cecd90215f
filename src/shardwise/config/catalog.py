"""DeepSpeed's other keys: old spellings, tuning hints that we do not need, and features that we refuse.

To support a refused feature, move its keys from here into `schema.py`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

_ZERO, _EXPERTS = "zero_optimization.", "expert_parallel."


def keys_under(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


_STAGE3_HINTS = """
    prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
    max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential
"""
_OFFLOAD_HINTS = """
    buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init ratio
    cpuadam_cores_perc
"""

MOQ_BLOCKS = frozenset(("quantize_training", "compression_training", "eigenvalue"))  # `moq.py` reads these

OLD_SPELLINGS = {
    "bfloat16": "bf16",
    _ZERO + "stage3_gather_16bit_weights_on_model_save": _ZERO + "gather_16bit_weights_on_model_save",
    _ZERO + "stage3_gather_fp16_weights_on_model_save": _ZERO + "gather_16bit_weights_on_model_save",
    _ZERO + "cpu_offload_params": _ZERO + "cpu_offload_param",
    "tensor_parallel.tensor_parallel": "tensor_parallel.tp",
}

# A hint that names a block covers all that is in it. Some ask to round what we keep or send exactly.
HINTS = frozenset(
    keys_under(
        "",
        """
        autotuning compile graph_harvesting memory_breakdown dump_state prescale_gradients gradient_predivide_factor
        zero_force_ds_cpu_optimizer disable_allgather disable_python_gc vocabulary_size log_level timers aio
        activation_checkpointing comet flops_profiler comms_logger
        seq_parallel_communication_data_type use_data_before_expert_parallelism optimizer.legacy_fusion
        torch_autocast.lower_precision_safe_modules fp16.fp16_master_weights_and_grads
        """,
    )
    + keys_under(
        _ZERO,
        """
        contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size allgather_partitions allgather_bucket_size
        use_multi_rank_bucket_allreduce round_robin_gradients sub_group_size parameter_alignment legacy_stage1
        memory_efficient_linear ignore_unused_parameters zero_hpz_partition_size leaf_module load_from_fp32_weights
        elastic_checkpoint compute_grad_norm retain_gpu_grad_partition_until_step cpu_offload_use_pin_memory
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks
        save_muon_momentum_buffer_in_memory
        mics_hierarchical_params_gather super_offload offload_optimizer.super_offload
        zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param
        """,
    )
    + keys_under(_ZERO, _STAGE3_HINTS)
    + keys_under(_ZERO + "stage3_", _STAGE3_HINTS)
    + keys_under(_ZERO + "offload_optimizer.", _OFFLOAD_HINTS)
    + keys_under(_ZERO + "offload_param.", _OFFLOAD_HINTS)
    + keys_under(
        _EXPERTS,
        """
        preset_model moe_layer_pattern router_pattern expert_w1 expert_w2 expert_w3 num_experts_attr top_k_attr
        has_shared_experts shared_experts_pattern shared_experts_gate_pattern use_grouped_mm disable_triton_grouped_mm
        combine_impl row_weighting_impl gate_up_impl overlap_weight_grad skip_recompute_combine async_split_plan
        validate_folding_routing expert_tensor_parallel_size
        """,
    )
    + keys_under(
        "bf16.", "immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states"
    )
    + keys_under(
        "hybrid_engine.",
        """
        max_out_tokens inference_tp_size release_inference_cache pin_parameters tp_gather_partition_size
        """,
    )
    + keys_under("checkpoint.", "load_universal tag_validation parallel_write")
    + keys_under(
        "tensor_parallel.",
        """
        dtype tp_overlap_comm vocab_parallel_lm_head vocab_parallel_embedding vocab_parallel_ce_backend
        partition_config preset_model keep_module_on_host injection_policy_tuple kernel_inject
        replace_with_kernel_inject tp.tp_grain_size tp.mpu tp.tp_group
        """,
    )
)
HINT_STARTS = (_EXPERTS + "comm_", _EXPERTS + "deferred_dw_")


def _enabled_flags(block: Mapping[str, Any]) -> Iterator[Any]:
    if "enabled" in block:
        yield block["enabled"]
        return
    for value in block.values():
        if isinstance(value, Mapping):
            yield from _enabled_flags(value)


def is_on(value: Any) -> bool:
    """A block goes by its outermost `enabled` flags. With none, anything that is set in it counts as on."""
    if isinstance(value, Mapping):
        return any(map(is_on, list(_enabled_flags(value)) or value.values()))
    return value.lower() not in ("", "0", "false", "none", "auto") if isinstance(value, str) else bool(value)


def is_above_one(value: Any) -> bool:
    return is_on(value) and value not in (1, -1, "1")


def _has_stages(block: Any) -> bool:
    return is_above_one(block["stages"]) if isinstance(block, Mapping) and "stages" in block else is_on(block)


def _is_given(value: Any) -> bool:
    return value == {} or is_on(value)


class Refusal(NamedTuple):
    """A feature that we lack. Its key is an error while `is_on(value)`, and a hint otherwise."""

    feature: str
    remedy: str = "Remove it."
    is_on: Callable[[Any], bool] = is_on

    def message(self, key: str) -> str:
        return f"'{key}' asks for {self.feature}, which shardwise does not support. {self.remedy}"


_SHARD_INSTEAD = "Remove it; zero_optimization.stage 3 spreads a model's memory over the ranks."
_OWN_ROUTING = "Remove it, and change the model's config instead."
_PLAIN_OFFLOAD = "Remove it; offload_optimizer.device alone moves the state to the host or a disk."

_REFUSED = {
    Refusal("delayed or partial updates", _PLAIN_OFFLOAD, _is_given): keys_under(_ZERO, "zenflow reflow"),
    Refusal("pipeline parallelism", _SHARD_INSTEAD, _has_stages): ["pipeline"],
    Refusal("routing other than the model's own", _OWN_ROUTING): keys_under(
        _EXPERTS, "expert_activation load_balance_coeff"
    ),
    Refusal("weights before the experts", _OWN_ROUTING, lambda value: is_on(value) and value != "post"): [
        _EXPERTS + "score_apply"
    ],
    Refusal("a scale other than the model's own", _OWN_ROUTING, lambda value: value not in (None, "auto", 1)): [
        _EXPERTS + "route_scale"
    ],
    Refusal("weights that are packed as they load", "To train quantized, move it into compression_training."): [
        "weight_quantization"
    ],
    Refusal("fp8 training", "Remove it; bf16 and fp16 are supported."): ["quantization"],
    Refusal("Apex mixed precision", "Use the bf16, fp16 or torch_autocast block instead."): ["amp"],
    Refusal("a dtype for part of the model", "Remove it, and cast that part in Python."): keys_under(
        "data_types.", "buffer_dtype keep_in_fp32_modules"
    ),
    Refusal("checkpoints on each host's own disk", "Remove it, and save to shared storage."): [
        "checkpoint.use_node_local_storage"
    ],
    Refusal("a checkpoint service"): ["nebula", "checkpoint.writer"],
    Refusal("elastic batch sizes", "Remove it, and set train_batch_size."): ["elasticity"],
    Refusal("a training curriculum"): ["data_efficiency", "curriculum_learning", "progressive_layer_drop"],
    Refusal("sparse attention"): ["sparse_attention"],
    Refusal("sparse gradients", "Remove it, and build embeddings with sparse=False."): ["sparse_gradients"],
}

REFUSALS = {key: refusal for refusal, keys in _REFUSED.items() for key in keys}
