"""GPT-2, GPT-NeoX and gpt-oss."""

import math
from typing import Any

from shardwise.export.writers.gguf.architectures.base import GELUS, QKV, Architecture, Take, Windowed
from shardwise.export.writers.gguf.refusal import require


class Gpt2(Architecture):
    activations = GELUS
    biases = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down", "output_norm")

    def describe_norms(self, writer: Any) -> None:
        writer.add_layer_norm_eps(self.config.layer_norm_epsilon)

    def describe_attention(self, writer: Any) -> None:
        is_usual = self.config.scale_attn_weights and not self.config.scale_attn_by_inverse_layer_idx
        require(is_usual, "llama.cpp scales attention by the root of the head size, and this model otherwise")

    def describe_mlp(self, writer: Any) -> None:
        writer.add_feed_forward_length(self.config.n_inner or 4 * self.config.n_embd)


class GptNeoX(Architecture):
    activations, biases, needs_output, turns_part = GELUS, Gpt2.biases, True, True

    def arrange(self, role: str) -> dict[str, Take]:
        if role.startswith("attn_qkv."):  # all the queries come first, where transformers goes head by head
            return {role: lambda rows: rows.unflatten(0, (-1, 3, self.head_size)).transpose(0, 1).flatten(0, 2)}
        return super().arrange(role)

    def describe_norms(self, writer: Any) -> None:
        writer.add_layer_norm_eps(self.config.layer_norm_eps)
        writer.add_parallel_residual(bool(self.config.use_parallel_residual))

    def describe_attention(self, writer: Any) -> None:
        require(self.config.attention_bias, "llama.cpp needs biases in its attention")
        self.describe_rotary(writer, self.config.rope_parameters, self.head_size)


class GptOss(Windowed):
    biases = (*QKV, "attn_output", "ffn_gate_inp", "ffn_gate_up_exps", "ffn_down_exps")
    needs_output = True

    def arrange(self, role: str) -> dict[str, Take]:
        if not role.startswith("ffn_gate_up_exps."):
            return super().arrange(role)
        gate, up = role.replace("gate_up", "gate"), role.replace("gate_up", "up")
        return {gate: lambda stack: stack[:, ::2], up: lambda stack: stack[:, 1::2]}

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        require(self.config.attention_bias, "llama.cpp needs biases in its attention")
        self.describe_window(writer, 2)

    def describe_mlp(self, writer: Any) -> None:
        super().describe_mlp(writer)
        config = self.config
        is_usual = math.isclose(getattr(config, "swiglu_alpha", 1.702), 1.702) and config.swiglu_limit == 7
        require(is_usual, "llama.cpp gates with an alpha of 1.702 and a limit of 7")
        self.describe_experts(writer, config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)


ARCHITECTURES = {"gpt2": Gpt2, "gptneox": GptNeoX, "gpt-oss": GptOss}
