"""T5 and mT5. The encoder and the decoder each carry a config, so the names start at either."""

from typing import Any

from shardwise.policy.declaration import MLP, Attention, Norm, Policy


def _layers(name: str, **facts: Any) -> Attention:
    return Attention(
        qkv=(f"{name}.q", f"{name}.k", f"{name}.v"),
        output=f"{name}.o",
        heads="num_heads",
        head_size="d_kv",
        attributes={f"{name}.n_heads": "heads"},
        norm=f"{name.rpartition('.')[0]}.layer_norm",
        scaling="none",
        **facts,
    )


def _attention(config: Any, layer: int) -> Attention:
    bias = {"layer.0.SelfAttention.relative_attention_bias.weight": 1} if layer == 0 else {}  # the rest borrow it
    return _layers("layer.0.SelfAttention", positions="relative", causal="is_decoder", head_parameters=bias)


def _cross_attention(config: Any, layer: int) -> Attention | None:
    return _layers("layer.1.EncDecAttention", positions="none", causal=False) if config.is_decoder else None


def _mlp(config: Any, layer: int) -> MLP:
    last = "layer.2" if config.is_decoder else "layer.1"
    name = f"{last}.DenseReluDense"
    gate, up = (f"{name}.wi_0", f"{name}.wi_1") if config.is_gated_act else (None, f"{name}.wi")
    return MLP(gate=gate, up=up, down=f"{name}.wo", width="d_ff", norm=f"{last}.layer_norm", activation="dense_act_fn")


MODEL_TYPES = ("t5", "mt5")
POLICY = Policy(
    blocks="block.*",
    hidden_size="d_model",
    attention=_attention,
    cross_attention=_cross_attention,
    mlp=_mlp,
    norm=Norm(kind="rms", eps="layer_norm_epsilon"),
    embedding="embed_tokens",
)
