"""DeepSeek-V3, and GLM-4-MoE, which has its experts beside ordinary attention."""

from typing import Any

import gguf
from torch import Tensor

from shardwise.export.writers.gguf.architectures.base import QKV, Architecture, Take
from shardwise.export.writers.gguf.refusal import require


class Glm4Moe(Architecture):
    biases: tuple[str, ...] = (*QKV, "exp_probs_b")
    turns_part = True

    def describe_mlp(self, writer: Any) -> None:
        super().describe_mlp(writer)
        config = self.config
        self.describe_experts(writer, config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size)
        require(config.n_shared_experts, "llama.cpp needs a shared expert")
        writer.add_expert_shared_count(config.n_shared_experts)
        writer.add_leading_dense_block_count(config.first_k_dense_replace)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_scale(float(config.routed_scaling_factor))
        writer.add_expert_weights_norm(bool(config.norm_topk_prob))
        if config.topk_group < config.n_group:
            writer.add_expert_group_count(config.n_group)
            writer.add_expert_group_used_count(config.topk_group)


class DeepSeek(Glm4Moe):
    """llama.cpp caches the latent keys. For that it needs their expansion transposed, so that one stays in floats."""

    biases, turns_part, rope_types = ("exp_probs_b",), False, ("yarn",)

    def arrange(self, role: str) -> dict[str, Take]:
        if role != "attn_kv_b.weight":
            return super().arrange(role)
        sizes = [self.config.qk_nope_head_dim, self.config.v_head_dim]

        def halves(rows: Tensor) -> Any:
            return rows.unflatten(0, (-1, sum(sizes))).split(sizes, 1)

        return {"attn_k_b.weight": lambda rows: halves(rows)[0].mT, "attn_v_b.weight": lambda rows: halves(rows)[1]}

    def uncut(self, role: str) -> int:
        return int(role == "attn_kv_b.weight")

    def describe_attention(self, writer: Any) -> None:
        config, rope = self.config, dict(self.config.rope_parameters)
        require(config.rope_interleave, "its rotary pairs do not lie side by side")
        is_lite = self.layers in (26, 27) or (self.layers, config.vocab_size) == (48, 128256)
        require(not (is_lite and config.q_lora_rank), "at this depth llama.cpp expects uncompressed queries")
        writer.add_q_lora_rank(config.q_lora_rank or 0)
        writer.add_kv_lora_rank(config.kv_lora_rank)
        writer.add_head_count_kv(1)
        writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
        writer.add_value_length(config.kv_lora_rank)
        writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
        writer.add_value_length_mla(config.v_head_dim)
        if rope.get("rope_type") == "yarn":
            scale = rope.pop("mscale", None)
            is_usual = scale and scale == rope.get("mscale_all_dim") and not rope.get("attention_factor")
            require(is_usual, f"llama.cpp would not scale its rotary positions by {config.rope_parameters}")
            writer.add_rope_scaling_yarn_log_mul(0.1 * scale)
        self.describe_rotary(writer, rope, config.qk_rope_head_dim)


ARCHITECTURES = {"glm4moe": Glm4Moe, "deepseek2": DeepSeek}
