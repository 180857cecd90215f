"""GPT-2."""

from typing import Any

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy


def _scaling(config: Any, layer: int) -> float:
    scaling = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    return scaling / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scaling


MODEL_TYPES = ("gpt2",)
POLICY = Policy(
    blocks="h.*",
    hidden_size="n_embd",
    attention=Attention(
        qkv="attn.c_attn",
        layout="concatenated",
        output="attn.c_proj",
        heads="n_head",
        attributes={"attn.split_size": "width"},
        norm="ln_1",
        scaling=_scaling,
        positions="learned",
        causal=True,
    ),
    mlp=MLP(up="mlp.c_fc", down="mlp.c_proj", width="n_inner", norm="ln_2", activation="activation_function"),
    norm=Norm(kind="layer", eps="layer_norm_epsilon"),
    transposed=True,
    embedding="wte",
    file_names=FileNames(prefixes=["transformer"]),
    gguf={"gpt2": "gpt2"},
)
