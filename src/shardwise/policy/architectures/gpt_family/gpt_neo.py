"""GPT-Neo. It does not scale its scores."""

from typing import Any

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy


def _window(config: Any, layer: int) -> int | None:
    return config.window_size if config.attention_layers[layer] == "local" else None


MODEL_TYPES = ("gpt_neo",)
POLICY = Policy(
    blocks="h.*",
    attention=Attention(
        qkv=("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        output="attn.attention.out_proj",
        heads="num_heads",
        attributes={"attn.attention.num_heads": "heads"},
        norm="ln_1",
        scaling="none",
        positions="learned",
        causal=True,
        window=_window,
    ),
    mlp=MLP(up="mlp.c_fc", down="mlp.c_proj", width="intermediate_size", norm="ln_2", activation="activation_function"),
    norm=Norm(kind="layer", eps="layer_norm_epsilon"),
    embedding="wte",
    file_names=FileNames(prefixes=["transformer"]),
)
