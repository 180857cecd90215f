"""A tiny model of each family that is written as GGUF, wide enough for the K-quants."""

import copy

import torch
import transformers

from tests.support.tiny.architectures import transformer

SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 330}
_LLAMA = SIZES | {"num_key_value_heads": 2, "intermediate_size": 96, "max_position_embeddings": 256}
_SMALL_HEADS = _LLAMA | {"head_dim": 32}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
_LINEAR = _SMALL_HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 8, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_GROUPED |= {"moe_intermediate_size": 32, "n_shared_experts": 2, "routed_scaling_factor": 1.5}
_LATENT = _LLAMA | _GROUPED | {"num_key_value_heads": 4, "kv_lora_rank": 64, "q_lora_rank": 32, "v_head_dim": 16}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
_GRANITE = _LLAMA | {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
_GRANITE |= {"logits_scaling": 2.0}
_HYBRID = _GRANITE | {"shared_intermediate_size": 64, "layer_types": 2 * ["full_attention"]}
_MAMBA = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 8, "mamba_n_groups": 2}
_MAMBA |= {"mamba_d_state": 16, "mamba_chunk_size": 16}
_NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
_GEMMA = _SMALL_HEADS | {"sliding_window": 5, "query_pre_attn_scalar": 32, "final_logit_softcapping": 3.0}
_GEMMA4 = _SMALL_HEADS | {"sliding_window": 5, "global_head_dim": 64, "vocab_size_per_layer_input": 330}
_BY_TURNS = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 500.0}
_PLAIN, _STRETCHED = {"rope_type": "default", "rope_theta": 500.0}, {"rope_type": "linear", "factor": 8.0}
_AXES = {"rope_parameters": _PLAIN | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}}
_SIGLIP = SIZES | {"intermediate_size": 40, "image_size": 28, "patch_size": 14, "num_hidden_layers": 1}
_DEEPSTACK = {"hidden_size": 32, "intermediate_size": 40, "depth": 1, "num_heads": 2, "out_hidden_size": 256}
_DEEPSTACK |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 6}
_GEMMA3 |= {"rope_parameters": {"sliding_attention": _PLAIN, "full_attention": _STRETCHED | {"rope_theta": 2000.0}}}

# The settings of the text tower, and the others.
TOWERS = {
    "gemma3": (_GEMMA3, {"vision_config": _SIGLIP, "mm_tokens_per_image": 4, "image_token_index": 325}),
    "qwen3_vl": (_SMALL_HEADS | _AXES, {"vision_config": _DEEPSTACK}),
    "qwen3_vl_moe": (_SMALL_HEADS | _AXES | _QWEN_EXPERTS, {"vision_config": _DEEPSTACK}),
}
# By model type, and after a space what sets a second one apart.
FAMILIES = {
    "llama": _SMALL_HEADS | {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": _LLAMA | {"rope_parameters": YARN},
    "mixtral": _LLAMA | _EXPERTS,
    "smollm3": _LLAMA | {"num_hidden_layers": 4},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS | {"tie_word_embeddings": True},
    "granitemoehybrid": _HYBRID | _EXPERTS | _MAMBA,
    "granitemoehybrid dense": _HYBRID | _NO_EXPERTS | _MAMBA,
    "granitemoehybrid attention": _HYBRID | _EXPERTS,
    "granitemoehybrid rotary": _HYBRID | _NO_EXPERTS | {"position_embedding_type": "rope", "rope_parameters": _PLAIN},
    "llama4_text": _SMALL_HEADS
    | _EXPERTS
    | {"num_hidden_layers": 4, "intermediate_size_mlp": 64, "interleave_moe_layer_step": 2, "rope_parameters": LLAMA3},
    "olmo2": _LLAMA | {"tie_word_embeddings": True},
    "olmo3": _LLAMA
    | {"num_hidden_layers": 4, "sliding_window": 5}
    | {"rope_parameters": {"sliding_attention": _PLAIN, "full_attention": YARN}},
    "gpt2": SIZES | {"n_inner": 96},
    "gpt_neox": SIZES | {"intermediate_size": 96},
    "gpt_neox serial": SIZES | {"intermediate_size": 96, "use_parallel_residual": False, "tie_word_embeddings": True},
    "gpt_oss": _SMALL_HEADS | _EXPERTS | {"sliding_window": 5, "rope_parameters": YARN},
    "gemma": _SMALL_HEADS,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4
    | {"num_hidden_layers": 4, "layer_types": 2 * _BY_TURNS, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 32, "final_logit_softcapping": 3.0},
    "gemma4_text experts": _GEMMA4
    | {"layer_types": _BY_TURNS, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
    | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 32},
    "qwen2": _LLAMA,
    "qwen3": _SMALL_HEADS,
    "qwen3_moe": _SMALL_HEADS | _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_next": _LINEAR | _SHARED,
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": _LINEAR | _SHARED,
    "deepseek_v3": _LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v3 lite": _LATENT
    | {"q_lora_rank": None, "norm_topk_prob": False}
    | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "glm4_moe": _SMALL_HEADS | _GROUPED | {"attention_bias": True, "use_qk_norm": True},
    **{name: {} for name in TOWERS},
}


@torch.no_grad()
def family(name, **changes):
    """Its activations stay near 1, so that rounding them is a small error and a misplaced tensor a large one."""
    if name in TOWERS:
        text, others = copy.deepcopy(TOWERS[name])
        config = transformers.AutoConfig.for_model(name, text_config=text | {"eos_token_id": 2} | changes, **others)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    else:
        model = transformer(name.split()[0], **FAMILIES[name] | changes)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator)
        is_factor = key.endswith(("scale", "scalar")) or (key.endswith("weight") and "gemma" not in name)
        is_factor = is_factor or (key.endswith("weight") and "gemma4" in name and "self_attn" not in key)
        tensor.copy_(values / max(tensor.shape[-2:]) ** 0.5 if tensor.dim() > 1 else 0.3 * values + is_factor)
        if key.endswith("dt_bias"):  # as in a trained model, the recurrent state lasts some tokens
            tensor -= 2
    return model
