"""CLIP. Each tower carries its own config, so the names start at either."""

from typing import Any

from shardwise.policy.declaration import MLP, Attention, Norm, Policy


def _is_text(config: Any, layer: int) -> bool:
    return config.model_type == "clip_text_model"


def _embedding(config: Any, layer: int) -> str | None:
    return "embeddings.token_embedding" if _is_text(config, layer) else None


MODEL_TYPES = ("clip", "clip_text_model", "clip_vision_model")
POLICY = Policy(
    blocks="encoder.layers.*",
    attention=Attention(
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        heads="num_attention_heads",
        norm="layer_norm1",
        scaling="usual",
        positions="learned",
        causal=_is_text,
    ),
    mlp=MLP(up="mlp.fc1", down="mlp.fc2", width="intermediate_size", norm="layer_norm2", activation="hidden_act"),
    norm=Norm(kind="layer", eps="layer_norm_eps"),
    embedding=_embedding,
)
