"""A tiny model of any architecture: its default config, with every size that we know by name made small."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.architectures.overrides import OVERRIDES
from tests.recipes.tiny import VOCABULARY as WORDS

VOCABULARY = WORDS + 32  # the last ones stand for images, sounds and the like

# A multimodal wrapper wins over the text model that is registered for the same config.
CLASSES = dict(
    sorted(
        (
            modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        ).items()
    )
)

# The first pattern that matches a setting's whole name gives its value. Windows and chunks are shorter than a row.
_SIZES = {
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": 64,
    r"original_max_position_embeddings|model_max_length": 64,
    r"sliding_window(_size)?|attention_window_size|attention_chunk_size|local_attention": 6,
    r"(mamba_)?chunk_size": 8,
    r"(swa_)?num_key_value_heads|num_kv_heads|linear_num_key_heads": 2,
    r"index_topk|keep_window_size": 8,
    r"codebook_size": 16,
    r"image_size": 64,
    r"mamba_(n|num)_heads": 8,
    r"index(er)?_n(um)?_heads": 24,  # with few, the scores tie, and top-k then goes by the padding
    r"(.*_)?(attention|n|num|value)_heads|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 4,
    r"index(er)?_head_dim": 16,
    r"(.*_)?head_dim|d_head|dim_head|d_kv|kv_channels|mamba_d_head|mamba_headdim": 8,
    r".*_lora_rank|.*_rank|hc_lowrank|mamba_d_state|(ssm_)?state_size|hidden_size_per_layer_input": 8,
    r"(.*_)?intermediate_size(_mlp)?|(.*_)?ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|n_inner|mlp_dim": 48,
    r"(.*_)?hidden_(size|dim)|d_model|n_embd|emb_dim|(.*_)?embed_dim|(.*_)?embedding_(size|dim)|lru_width": 32,
    r"hidden_size_global|word_embed_proj_dim|projection_dim|.*output_dim|projector_input_dim|output_channels|.*_channels?(?<!in_channels)"
    r"(?<!num_channels)(?<!out_channels)|codebook_dim|num_embeddings|share_expert_dim": 32,
    r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_shared_experts|n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers|num_res_blocks": 1,
    r"num_kv_shared_layers": 0,
}
_DEPTH = r"(.*_)?num_(hidden_|decoder_|encoder_|global_)?layers|n_layers?|(en|de)coder_layers|layers|depth|num_blocks"
_REQUIRED = (  # None by default, where the model then cannot be built
    r"head_dim|num_key_value_heads|num_experts(_per_tok)?|top_k_experts|n_(routed|shared)_experts|n_group|topk_group"
    r"|moe_intermediate_size|sliding_window"
)
_NOISE = r".*(dropout|pdrop|layerdrop|jitter|drop_path).*"
_SWITCHES = {
    "is_decoder": True,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
    "aux_loss_coef": 0.5,
    "z_loss_coefficient": 0.05,
    "pad_token_id": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def tiny_model(model_type, **changes):
    """In fp32 and with no dropout. No bias is zero, and the weights are large enough for a fault to show."""
    torch.manual_seed(0)
    kind, config = getattr(transformers, CLASSES[model_type]), _shrunk(transformers.CONFIG_MAPPING[model_type](), {})
    if type(getattr(config, "decoder", None)) is kind.config_class:
        config = config.decoder
    config.update(changes)
    with torch.device("meta"):
        size = kind(config).num_parameters()
    if size > 5e6:
        raise ValueError(f"it still has {size:,} parameters")
    model = kind(config).float()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def _shrunk(config, special_ids):
    names = [field.name for field in dataclasses.fields(config)]
    stored = {name: config.attribute_map.get(name, name) for name in names}
    values = {name: vars(config)[key] for name, key in stored.items() if key in vars(config)}
    changes = _fewer_layers(values)
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, special_ids)
        elif type(value) is int and re.fullmatch(r"(unpadded_|decoder_|output_)?vocab_size(_per_layer_input)?", name):
            changes[name] = VOCABULARY
        elif name in _SWITCHES:
            changes[name] = _SWITCHES[name]
        elif type(value) is float and re.fullmatch(_NOISE, name):
            changes[name] = 0.0
        elif type(value) is int and re.fullmatch(r".*_(id|token_index)", name) and value > 32:
            changes[name] = special_ids.setdefault(value, WORDS + len(special_ids))
        elif name not in changes and (type(value) is int or (value is None and re.fullmatch(_REQUIRED, name))):
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
            changes |= {name: size} if value is None or size < value else {}
    if "kv_lora_rank" in values and "num_key_value_heads" in values:  # latent attention has no groups of heads
        changes["num_key_value_heads"] = 4
    return type(config)(**changes | copy.deepcopy(OVERRIDES.get(config.model_type, {})))


def _fewer_layers(values):
    """Two layers, or as many as it takes to keep one of each kind."""
    depths = {name: value for name, value in values.items() if type(value) is int and re.fullmatch(_DEPTH, name)}
    depth = depths.get("num_hidden_layers") or max(depths.values(), default=0)
    lists = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == depth > 2}
    kept = {value.index(kind) for name, value in lists.items() if "type" in name for kind in value}
    kept = sorted(kept if len(kept) > 1 else {0, 1} | kept)
    fewer = {name: min(value, len(kept)) for name, value in depths.items()}
    return fewer | {name: [value[i] for i in kept] for name, value in lists.items()}
