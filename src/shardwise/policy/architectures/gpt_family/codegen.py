"""CodeGen: GPT-J with one fused layer, in four blocks of queries, values and keys."""

from dataclasses import replace

from shardwise.policy.architectures.gpt_family import gptj

MODEL_TYPES = ("codegen",)
POLICY = replace(
    gptj.POLICY,
    attention=replace(gptj.ATTENTION, qkv="attn.qkv_proj", layout="codegen", attributes={"attn.embed_dim": "width"}),
)
