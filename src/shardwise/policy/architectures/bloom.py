"""BLOOM. Its `slow_but_exact` path multiplies by slices of the whole weights, so a split switches it off."""

from typing import Any

from shardwise.policy.declaration import Policy
from shardwise.policy.file_names import FileNames
from shardwise.policy.sublayers import MLP, Attention, Norm


def _placement(config: Any, layer: int) -> str:
    return "inline" if config.apply_residual_connection_post_layernorm else "before"


MODEL_TYPES = ("bloom",)
POLICY = Policy(
    blocks="h.*",
    attention=Attention(
        qkv="self_attention.query_key_value",
        layout="interleaved",
        output="self_attention.dense",
        heads="n_head",
        attributes={"self_attention.num_heads": "heads", "self_attention.slow_but_exact": False},
        head_arguments=["self_attention.alibi"],
        norm="input_layernorm",
        scaling="usual",
        positions="alibi",
        causal=True,
    ),
    mlp=MLP(
        up="mlp.dense_h_to_4h",
        down="mlp.dense_4h_to_h",
        width=None,
        attributes={"mlp.slow_but_exact": False},
        norm="post_attention_layernorm",
        activation="gelu_pytorch_tanh",
    ),
    norm=Norm(kind="layer", eps="layer_norm_epsilon", placement=_placement),
    embedding="word_embeddings",
    file_names=FileNames(prefixes=["transformer"]),
)
