"""GPT-NeoX and Pythia."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.declaration import MLP, Attention, FileNames, Norm, Policy


def _rotary_size(config: Any, layer: int) -> int:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(head_size * config.rope_parameters.get("partial_rotary_factor", 1.0))


PARTLY_ROTARY = replace(llama.ROTARY, size=_rotary_size)
MODEL_TYPES = ("gpt_neox",)
POLICY = Policy(
    blocks="layers.*",
    attention=Attention(
        qkv="attention.query_key_value",
        layout="interleaved",
        output="attention.dense",
        heads="num_attention_heads",
        norm="input_layernorm",
        scaling="usual",
        positions=PARTLY_ROTARY,
        causal=True,
    ),
    mlp=MLP(
        up="mlp.dense_h_to_4h",
        down="mlp.dense_4h_to_h",
        width="intermediate_size",
        norm="post_attention_layernorm",
        activation="hidden_act",
    ),
    norm=Norm(kind="layer", eps="layer_norm_eps"),
    parallel_residual="use_parallel_residual",
    embedding="embed_in",
    file_names=FileNames(prefixes=["gpt_neox"], renames={"embed_out": "lm_head"}),
    gguf={"gpt_neox": "gptneox"},
)
