"""gpt-oss: experts in every layer, and a sink for each head."""

from dataclasses import replace

from shardwise.policy.architectures.llama_family import llama

MODEL_TYPES = ("gpt_oss",)
POLICY = replace(
    llama.POLICY,
    attention=replace(llama.BARE_ATTENTION, head_parameters={"self_attn.sinks": 0}),
    mlp=None,
    gguf={"gpt_oss": "gpt-oss"},
)
