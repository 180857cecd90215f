"""Tiny models of the families whose policies say how to split a block, and not all that it computes."""

from functools import partial

from tests.support.models import VOCABULARY
from tests.support.tiny.architectures import grouped, transformer

_HEADS = {**grouped(6, 2), "head_dim": 8}
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
_LOCAL = {"num_experts_per_tok": 2, "num_local_experts": 5, "intermediate_size": 20}
_SHARED = {**_ROUTED, "n_routed_experts": 5, "n_shared_experts": 2, "n_group": 1, "topk_group": 1}
_QWEN = {**_ROUTED, "num_experts": 5}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_DELTA = {
    **_HEADS,
    "layer_types": ["linear_attention", "full_attention"],
    "rms_norm_eps": 0.1,  # or the norm of a delta net's tiny outputs magnifies float32's rounding
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 5,
}
_LATENT = {**grouped(5, 5), **_SHARED, "kv_lora_rank": 7, "qk_rope_head_dim": 4, "qk_nope_head_dim": 3, "v_head_dim": 6}
_BORROWING = {
    **_HEADS,
    "num_hidden_layers": 4,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 5}
_GEMMA4 = {**_BORROWING, "head_dim": 4, "global_head_dim": 8, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GRANITE = {"attention_multiplier": 0.3, "residual_multiplier": 0.7, "embedding_multiplier": 2.0, "logits_scaling": 3.0}
_MAMBA = {"mamba_n_heads": 6, "mamba_d_state": 4, "mamba_chunk_size": 4}

TEXT = {
    "qwen3_moe": {**_HEADS, **_QWEN, "mlp_only_layers": [0]},
    "qwen3_next": {**_DELTA, **_QWEN, "shared_expert_intermediate_size": 13, "mlp_only_layers": [1]},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": {**_DELTA, **_QWEN, "shared_expert_intermediate_size": 13},
    "gemma2": {**_HEADS, **_WINDOWS, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_HEADS, **_WINDOWS},
    "gemma3n_text": {**_BORROWING, **_PER_LAYER, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0], "laurel_rank": 3},
    "gemma4_text": {
        **_GEMMA4,
        **_PER_LAYER,
        "use_double_wide_mlp": True,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 12,
    },
    "gemma4_unified_text": _GEMMA4,
    "llama4_text": {
        **_HEADS,
        **_LOCAL,
        "intermediate_size_mlp": 29,
        "moe_layers": [1],
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 4,
        "floor_scale": 2,
    },
    "gpt_oss": {**_HEADS, **_WINDOWS, **_LOCAL},
    "mixtral": {**_HEADS, **_LOCAL, "sliding_window": 3},
    "deepseek_v3": {**_LATENT, "q_lora_rank": 9, "first_k_dense_replace": 1, "attention_bias": True},
    "glm4_moe_lite": {**_LATENT, "q_lora_rank": None},
    "glm4_moe": {**_HEADS, **_SHARED, "first_k_dense_replace": 1, "use_qk_norm": True},
    "olmo2": grouped(6, 2),
    "olmo3": {**grouped(5, 5), **_WINDOWS},
    "granite": {**grouped(6, 2), **_GRANITE},
    "granitemoe": {**grouped(6, 2), **_GRANITE, **_LOCAL},
    "granitemoehybrid": {
        **grouped(6, 2),
        **_GRANITE,
        **_LOCAL,
        **_MAMBA,
        "shared_intermediate_size": 13,
        "layer_types": ["linear_attention", "full_attention"],
    },
}

_EYES = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_SIGLIP = {**_EYES, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
_PATCHES = {**_EYES, "depth": 1, "num_heads": 2, "out_hidden_size": 24}
_DEEPSTACK = {**_PATCHES, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
# The model's type, that of its text tower, and the settings of both towers.
TOWERS = {
    "gemma3": ("gemma3_text", TEXT["gemma3_text"], _SIGLIP),
    "gemma4": ("gemma4_text", TEXT["gemma4_text"], {**_SIGLIP, "num_key_value_heads": 2, "head_dim": 4}),
    "llama4": ("llama4_text", TEXT["llama4_text"], {**_SIGLIP, "projector_input_dim": 8, "projector_output_dim": 8}),
    "mistral3": ("mistral", _HEADS, {**_SIGLIP, "model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5_text", _DELTA, {**_PATCHES, "num_position_embeddings": 4}),
    "qwen3_vl": ("qwen3_vl_text", {**_HEADS, **_AXES}, _DEEPSTACK),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {**_HEADS, **_AXES, **_QWEN, "mlp_only_layers": [0]}, _DEEPSTACK),
    "glm4v_moe": ("glm4v_moe_text", {**_HEADS, **_SHARED, **_AXES, "head_dim": 16}, {**_PATCHES, "image_size": 4}),
}


def _multimodal(model_type, **changes):
    text_type, text, vision = TOWERS[model_type]
    text = {**text, **changes, "model_type": text_type, "vocab_size": VOCABULARY, "pad_token_id": 0}
    return transformer(model_type, "AutoModelForImageTextToText", text_config=text, vision_config=dict(vision))


FAMILIES = {name: partial(transformer, name, **settings) for name, settings in TEXT.items()}
FAMILIES |= {name: partial(_multimodal, name) for name in TOWERS}
MODEL_TYPES = {*TEXT, "qwen3_vl_text", "qwen3_vl_moe_text", "glm4v_moe_text"}
