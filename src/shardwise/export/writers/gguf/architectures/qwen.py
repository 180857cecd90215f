"""Qwen2 to Qwen3.5."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.export.writers.gguf.architectures.base import QKV, Architecture, Take, plus_one
from shardwise.export.writers.gguf.refusal import require


class Qwen2(Architecture):
    biases = QKV

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        self.require_whole_heads()


class Qwen3(Architecture):
    def describe_mlp(self, writer: Any) -> None:
        config = self.config
        if self.name in ("qwen3", "qwen35"):
            super().describe_mlp(writer)
            return
        is_sparse = getattr(config, "decoder_sparse_step", 1) == 1 and not getattr(config, "mlp_only_layers", None)
        require(is_sparse and config.num_experts, "llama.cpp has experts in every layer")
        require(getattr(config, "norm_topk_prob", True), "llama.cpp normalizes the weights of the chosen experts")
        writer.add_feed_forward_length(getattr(config, "intermediate_size", config.moe_intermediate_size))
        self.describe_experts(writer, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
        if self.name != "qwen3moe":
            writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)


class Qwen3Next(Qwen3):
    """Most layers have a gated delta rule in place of attention, in which several value heads share a key head."""

    biases, turns_part = ("ssm_dt",), True

    def arrange(self, role: str) -> dict[str, Take]:
        if role.endswith("norm.weight") and role != "ssm_norm.weight":
            return {role: plus_one}
        if role == "ssm_in.weight":
            return {
                "attn_qkv.weight": lambda rows: torch.cat(self._by_kind(rows)[:3]),
                "attn_gate.weight": lambda rows: self._by_kind(rows)[3],
            }
        changes: dict[str, Take] = {"ssm_a": lambda logs: -logs.exp(), "ssm_conv1d.weight": lambda taps: taps[:, 0]}
        return {role: changes[role]} if role in changes else super().arrange(role)

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        config = self.config
        period = [*config.layer_types, "full_attention"].index("full_attention") + 1
        self.require_period("linear_attention", period)
        require(config.linear_key_head_dim == config.linear_value_head_dim, "its linear heads differ in size")
        writer.add_full_attention_interval(period)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)

    @property
    def _sharing(self) -> int:
        return self.config.linear_num_value_heads // self.config.linear_num_key_heads

    def _by_kind(self, rows: Tensor) -> list[Tensor]:
        """Queries, keys, values and gates, which transformers holds key head by key head."""
        sizes = [self.config.linear_key_head_dim * count for count in (1, 1, self._sharing, self._sharing)]
        return [each.flatten(0, 1) for each in rows.unflatten(0, (-1, sum(sizes))).split(sizes, 1)]


class Qwen35(Qwen3Next):
    """Its value heads take turns among the key heads, where transformers has those of a key head side by side."""

    def arrange(self, role: str) -> dict[str, Take]:
        usual = super().arrange(role)
        if role in ("attn_qkv.weight", "ssm_conv1d.weight"):
            start = 2 * self.config.linear_num_key_heads * self.config.linear_key_head_dim
            return {role: lambda rows: usual[role](torch.cat([rows[:start], self._in_turns(0, rows[start:])]))}
        if role in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
            return {role: lambda rows: usual[role](self._in_turns(0, rows))}
        return {role: partial(self._in_turns, 1)} if role == "ssm_out.weight" and self._sharing > 1 else usual

    def uncut(self, role: str) -> int:
        return self.config.linear_value_head_dim if role == "ssm_out.weight" and self._sharing > 1 else 0

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        time, height, width = self.config.rope_parameters.get("mrope_section") or (11, 11, 10)
        require(time >= height >= width >= time - 1, "llama.cpp would leave some of its rotary pairs unturned")
        writer.add_rope_dimension_sections([time, height, width, 0])

    def _in_turns(self, dim: int, tensor: Tensor) -> Tensor:
        heads = tensor.unflatten(dim, (self.config.linear_num_key_heads, self._sharing, -1))
        return heads.transpose(dim, dim + 1).flatten(dim, dim + 2)


ARCHITECTURES = {"qwen2": Qwen2, "qwen3": Qwen3, "qwen3moe": Qwen3, "qwen3next": Qwen3Next}
ARCHITECTURES |= {"qwen35": Qwen35, "qwen35moe": Qwen35}
