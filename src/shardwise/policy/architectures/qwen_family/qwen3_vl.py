"""The text tower of Qwen3-VL, dense or with experts: Qwen3 whose positions have three axes."""

from dataclasses import replace
from typing import Any

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.architectures.qwen_family import qwen3_moe
from shardwise.policy.declaration import MLP


def _mlp(config: Any, layer: int) -> MLP | None:
    return qwen3_moe.dense_mlp(config, layer) if config.model_type == "qwen3_vl_moe_text" else llama.GATED_MLP


MODEL_TYPES = ("qwen3_vl_text", "qwen3_vl_moe_text")
POLICY = replace(
    llama.POLICY,
    attention=replace(llama.BARE_ATTENTION, head_norms=llama.QK_NORMS),
    mlp=_mlp,
    gguf={"qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3moe"},  # in text the three axes agree
)
