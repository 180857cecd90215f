"""GLM-4.5 to 4.7, and the text tower of GLM-4.5V: Llama's attention with DeepSeek-V3's experts."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import deepseek_v3, llama
from shardwise.policy.declaration import Attention


def _attention(config: Any, layer: int) -> Attention:
    has_norms = config.model_type == "glm4_moe" and config.use_qk_norm
    return replace(llama.BARE_ATTENTION, head_norms=llama.QK_NORMS if has_norms else ())


MODEL_TYPES = ("glm4_moe", "glm4v_moe_text")
POLICY = replace(llama.POLICY, attention=_attention, mlp=deepseek_v3.dense_or_shared, gguf={"glm4_moe": "glm4moe"})
