"""OPT. The 350M model has its norms after the residuals."""

from typing import Any

from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy


def _placement(config: Any, layer: int) -> str:
    return "before" if config.do_layer_norm_before else "after"


MODEL_TYPES = ("opt",)
POLICY = Policy(
    blocks="decoder.layers.*",
    attention=Attention(
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        heads="num_attention_heads",
        attributes={"self_attn.num_heads": "heads"},
        norm="self_attn_layer_norm",
        scaling="usual",
        positions="learned",
        causal=True,
    ),
    mlp=MLP(up="fc1", down="fc2", width="ffn_dim", norm="final_layer_norm", activation="activation_function"),
    norm=Norm(kind="layer", eps=1e-5, placement=_placement),
    embedding="decoder.embed_tokens",
    file_names=FileNames(prefixes=["model"]),
)
