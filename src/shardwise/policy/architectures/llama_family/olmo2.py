"""OLMo 2 and 3: a norm across all query heads and one across all key heads, and norms after the sublayers."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import llama

MODEL_TYPES = ("olmo2", "olmo3")
POLICY = replace(
    llama.POLICY,
    attention=replace(llama.BARE_ATTENTION, width_norms=llama.QK_NORMS),
    mlp=llama.bare_mlp(),
    norm=None,
    gguf={"olmo2": "olmo2", "olmo3": "olmo2"},
)
