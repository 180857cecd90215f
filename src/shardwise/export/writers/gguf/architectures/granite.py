"""Granite: Llama with four multipliers, and from version 4 on with Mamba layers and a shared expert."""

import math
from typing import Any

from shardwise.export.writers.gguf.architectures.base import QKV, Take, whole
from shardwise.export.writers.gguf.architectures.llama import Llama
from shardwise.export.writers.gguf.refusal import require

_MAMBA = "linear_attention"


class Granite(Llama):
    def describe(self, writer: Any) -> None:
        super().describe(writer)
        writer.add_attention_scale(float(self.config.attention_multiplier))
        writer.add_embedding_scale(float(self.config.embedding_multiplier))
        writer.add_residual_scale(float(self.config.residual_multiplier))
        writer.add_logit_scale(float(self.config.logits_scaling))


class GraniteHybrid(Granite):
    """Without routed experts, the shared one is the layer's plain MLP."""

    biases, rope_types = (*QKV, "attn_output", "ssm_conv1d", "ssm_dt"), ()

    def __init__(self, name: str, model: Any) -> None:
        if _MAMBA not in model.config.layer_types:  # llama.cpp would abort on a hybrid that has no recurrent state
            name = "granitemoe" if model.config.num_local_experts else "granite"
        super().__init__(name, model)

    def arrange(self, role: str) -> dict[str, Take]:
        shared = "_shexp" if self.config.num_local_experts else ""
        if role == "ffn_gate_up_shexp.weight":
            return {
                f"ffn_gate{shared}.weight": lambda rows: rows.chunk(2)[0],
                f"ffn_up{shared}.weight": lambda rows: rows.chunk(2)[1],
            }
        if role == "ffn_down_shexp.weight":
            return {f"ffn_down{shared}.weight": whole}
        changes: dict[str, Take] = {
            "ssm_a": lambda logs: -logs.exp()[:, None],
            "ssm_d": lambda factors: factors[:, None],
            "ssm_conv1d.weight": lambda taps: taps[:, 0],
            "ssm_norm.weight": lambda factors: factors.unflatten(0, (self.config.mamba_n_groups, -1)),
        }
        return {role: changes[role]} if role in changes else super().arrange(role)

    def describe_attention(self, writer: Any) -> None:
        config = self.config
        self.require_whole_heads()
        # llama.cpp knows a Mamba layer by its having no heads.
        writer.add_head_count_kv([config.num_key_value_heads * (each != _MAMBA) for each in config.layer_types])
        writer.add_rope_scaling_finetuned(is_rotary := config.position_embedding_type == "rope")
        if is_rotary:
            self.describe_rotary(writer, self.rope("full_attention"), self.head_size)
        if _MAMBA in config.layer_types:
            self._describe_mamba(writer)

    def _describe_mamba(self, writer: Any) -> None:
        config = self.config
        require(config.mamba_expand == 2, "llama.cpp's Mamba layers are twice as wide as the model")
        require(config.time_step_limit in (None, (0, math.inf)), "llama.cpp does not limit Mamba's time step")
        writer.add_ssm_conv_kernel(config.mamba_d_conv)
        writer.add_ssm_state_size(config.mamba_d_state)
        writer.add_ssm_group_count(config.mamba_n_groups)
        writer.add_ssm_time_step_rank(config.mamba_n_heads)
        writer.add_ssm_inner_size(2 * config.hidden_size)

    def describe_mlp(self, writer: Any) -> None:
        if self.config.num_local_experts:
            super().describe_mlp(writer)
            writer.add_expert_shared_feed_forward_length(self.config.shared_intermediate_size)
        else:
            writer.add_feed_forward_length(self.config.shared_intermediate_size)


ARCHITECTURES = {"granite": Granite, "granitemoe": Granite, "granitehybrid": GraniteHybrid}
