"""BLOOM."""

from typing import Any

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy


def _placement(config: Any, layer: int) -> str:
    return "inline" if config.apply_residual_connection_post_layernorm else "before"


def _is_sliced(config: Any) -> bool:
    """Then transformers multiplies by slices of the last layers' whole weights, and adds no bias."""
    return config.slow_but_exact and config.pretraining_tp > 1


def _attention(config: Any, layer: int) -> Attention | None:
    return None if _is_sliced(config) else _ATTENTION


def _mlp(config: Any, layer: int) -> MLP | None:
    return None if _is_sliced(config) else _MLP


_ATTENTION = Attention(
    qkv="self_attention.query_key_value",
    layout="interleaved",
    output="self_attention.dense",
    heads="n_head",
    attributes={"self_attention.num_heads": "heads"},
    head_arguments=["self_attention.alibi"],
    norm="input_layernorm",
    scaling="usual",
    positions="alibi",
    causal=True,
)
_MLP = MLP(
    up="mlp.dense_h_to_4h",
    down="mlp.dense_4h_to_h",
    width=None,
    norm="post_attention_layernorm",
    activation="gelu_pytorch_tanh",
)

MODEL_TYPES = ("bloom",)
POLICY = Policy(
    blocks="h.*",
    attention=_attention,
    mlp=_mlp,
    norm=Norm(kind="layer", eps="layer_norm_epsilon", placement=_placement),
    embedding="word_embeddings",
    file_names=FileNames(prefixes=["transformer"]),
)
