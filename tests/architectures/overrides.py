"""What the shrinker cannot know, by the `model_type` of a config or of a part of one."""

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]}}
_HALF_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [0, 1, 1], "partial_rotary_factor": 0.5}}
_DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse"]}
_TWO_HYBRIDS = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 340, "IMGIMGBZ": 342, "<|visual token 000001|>": 343}}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_GEMMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 352}

OVERRIDES = {
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"), _MROPE),
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "cosmos3_edge_text", "hunyuan_vl_text"), _MROPE),
    **{name: {"vision_feature_layer": [1, 0]} for name in ("molmo2_adapter", "molmo3_adapter")},
    **dict.fromkeys(("chameleon", "emu3"), _IMAGE_TOKENS),
    **{name: {"global_head_dim": 16} for name in ("gemma4_text", "gemma4_unified_text")},
    **{
        name: {"downsample_channels": [32, 32]}
        for name in ("unlimited_ocr_sam_vision_model", "deepseek_ocr2_sam_vision_model")
    },
    "wavtokenizer_encoder": {"num_filters": 4},
    "apertus1p5": {"image_token_offset": 320, "audio_token_offset": 336, "image_token_id": 318, "audio_token_id": 319},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 32},
    "glm5_next_text": {"index_kpool": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "deepseek_ocr2_text": _DENSE_FIRST,
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
        "qk_rope_head_dim": 4,
        "o_groups": 2,
    },
    "dots3_note_text": {
        "per_layer_config": {},
        "head_dim": 8,
        "layer_types": ["indexed_attention", "indexed_attention", "sliding_attention"],
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "initializer_range": 0.2,
    },
    "ernie4_5_vl_moe_text": _MROPE | {"moe_intermediate_size": [48, 16]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "flint": {"mlp_only_layers": [0]},
    "florence_vision": {"embed_dim": [32] * 4, "num_heads": [4] * 4, "num_groups": [4] * 4, "depths": [1] * 4},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 48, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "glm4v_moe_text": _HALF_MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "granite4_vision": {
        "deepstack_layer_map": [(0, 0)],
        "downsample_rate": "1/2",
        "spatial_target_layers": [1],
        "vision_config": {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4},
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [0, 1, 1]}},
    "inkling_vision": {"patch_size": 4},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "kv_source_layers": None, "mlp_only_layers": [0], "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_text": {"moe_layers": [1], "floor_scale": 8},
    "longcat_flash": {"head_dim": 4, "num_layers": 1},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "index_block_size": 4,
        "index_n_heads": 2,
        "index_topk_blocks": 2,
    },
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": (8, 8, 8, 8), "depths": (1, 1, 1, 1)},
    "paligemma": {"projection_dim": 32, "text_config": {"model_type": "gemma", **_GEMMA}},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 350},
    "qwen4_exp_text": {
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "radio": {"video_temporal_patch_size": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "attention_head_size": 8,
        "feed_forward_size": 48,
    },
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "rwkv": {"rescale_every": 1},
    "xlm": {"causal": True},
    "youtu": {"pad_token_id": None},  # transformers zeroes that row of the embedding even as it loads
    "zamba": _TWO_HYBRIDS | {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": _TWO_HYBRIDS,
    "xmod": {"default_language": "en_XX"},
}
