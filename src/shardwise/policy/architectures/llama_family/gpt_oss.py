"""gpt-oss. Each head has a sink, for which a policy has no word, so this says only how to split it."""

from shardwise.policy.declaration import Attention, Policy

MODEL_TYPES = ("gpt_oss",)
POLICY = Policy(
    blocks="layers.*",
    attention=Attention(
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.o_proj",
        heads="num_attention_heads",
        kv_heads="num_key_value_heads",
        head_size="head_dim",
        attributes={"self_attn.num_key_value_groups": "heads_per_kv"},
        head_parameters={"self_attn.sinks": 0},
    ),
    embedding="embed_tokens",
)
