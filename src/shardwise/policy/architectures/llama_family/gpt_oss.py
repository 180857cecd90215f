"""gpt-oss: experts in every layer, and a sink for each head."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import llama
from shardwise.policy.architectures.qwen_family import qwen2

MODEL_TYPES = ("gpt_oss",)
POLICY = replace(
    llama.POLICY,
    attention=replace(qwen2.ATTENTION, head_parameters={"self_attn.sinks": 0}),
    mlp=None,
    gguf={"gpt_oss": "gpt-oss"},
)
