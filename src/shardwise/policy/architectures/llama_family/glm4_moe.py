"""GLM-4.5 to 4.7, and the text tower of GLM-4.5V: Llama's attention with DeepSeek-V3's experts."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.gpt_family import gpt_neox
from shardwise.policy.architectures.llama_family import deepseek_v3, llama
from shardwise.policy.declaration import Attention


def _attention(config: Any, layer: int) -> Attention:
    if config.model_type != "glm4_moe":  # its positions have three axes
        return llama.BARE_ATTENTION
    norms = llama.QK_NORMS if config.use_qk_norm else ()
    return replace(llama.ATTENTION, head_norms=norms, positions=gpt_neox.PARTLY_ROTARY)


MODEL_TYPES = ("glm4_moe", "glm4v_moe_text")
POLICY = replace(llama.POLICY, attention=_attention, mlp=deepseek_v3.dense_or_shared, gguf={"glm4_moe": "glm4moe"})
