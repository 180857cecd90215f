"""Gemma 1 to 4."""

from typing import Any

import torch

from shardwise.export.writers.gguf.architectures.base import GELUS, Take, Windowed, plus_one
from shardwise.export.writers.gguf.refusal import require

_NEVER = 1e30  # divides the frequency of a pair that does not turn


class Gemma(Windowed):
    activations = GELUS

    def arrange(self, role: str) -> dict[str, Take]:
        return {role: plus_one} if role.endswith("norm.weight") else super().arrange(role)

    def describe(self, writer: Any) -> None:
        super().describe(writer)
        both_ways = getattr(self.config, "use_bidirectional_attention", None)
        require(not both_ways or both_ways == "vision", "its attention looks both ways")

    def require_scaling(self, layers_of_the_largest: int) -> None:
        """llama.cpp has no key for it, and knows the one model that differs by its depth."""
        config, is_largest = self.config, self.layers == layers_of_the_largest
        theirs = config.hidden_size // config.num_attention_heads if is_largest else self.head_size
        require(config.query_pre_attn_scalar == theirs, f"llama.cpp would take {theirs} for its query_pre_attn_scalar")


class Gemma2(Gemma):
    rope_types = ()

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        self.require_scaling(46)
        self.describe_window(writer, 2)
        caps = self.config.attn_logit_softcapping, self.config.final_logit_softcapping
        require(all(caps), "llama.cpp caps its scores and its logits")
        writer.add_attn_logit_softcapping(float(caps[0]))
        writer.add_final_logit_softcapping(float(caps[1]))


class Gemma3(Gemma):
    rope_types = ("linear",)

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        self.require_scaling(62)
        self.describe_window(writer, 6, is_optional=True)
        if "sliding_attention" in self.config.layer_types:
            writer.add_rope_freq_base_swa(self.local_base())
        require(not self.config.attn_logit_softcapping, "llama.cpp does not cap its scores")
        if (cap := self.config.final_logit_softcapping) and not self.is_multimodal:  # that class ignores the cap
            writer.add_final_logit_softcapping(float(cap))


class Gemma4(Gemma):
    def arrange(self, role: str) -> dict[str, Take]:
        return Windowed.arrange(self, role)  # its norms add nothing to their weights

    def describe_attention(self, writer: Any) -> None:
        config, layers = self.config, [self.config.per_layer_config[layer] for layer in range(self.layers)]
        slides = [kind == "sliding_attention" for kind in config.layer_types]
        sizes = {(local, layer.head_dim) for local, layer in zip(slides, layers, strict=True)}
        require(sorted(local for local, _ in sizes) == [False, True], "llama.cpp has a head size for each of two kinds")
        (_, size), (_, local_size) = sorted(sizes)
        own = self.layers - config.num_kv_shared_layers
        is_usual = own == self.layers or slides[own - 2 : own] == [True, False]
        require(is_usual, "llama.cpp would share the keys of other layers")
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(slides)
        writer.add_key_length(size)
        writer.add_value_length(size)
        writer.add_key_length_swa(local_size)
        writer.add_value_length_swa(local_size)
        writer.add_rope_dimension_count_swa(local_size)
        writer.add_rope_freq_base_swa(self.local_base())
        rope = self.rope("full_attention")
        is_usual = rope["rope_type"] == "proportional" and rope.get("factor", 1) == 1
        require(is_usual, f"llama.cpp would not scale its rotary positions by {rope}")
        self.describe_rotary(writer, {"rope_theta": rope["rope_theta"]}, size)
        turns = torch.arange(size // 2, device="cpu") < int(rope.get("partial_rotary_factor", 1) * size // 2)
        self.tensors["rope_freqs.weight"] = torch.where(turns, 1.0, _NEVER).float()
        writer.add_final_logit_softcapping(float(config.final_logit_softcapping or 0))

    def describe_mlp(self, writer: Any) -> None:
        config, own = self.config, self.layers - self.config.num_kv_shared_layers
        doubled = [config.use_double_wide_mlp and layer >= own for layer in range(self.layers)]
        writer.add_feed_forward_length([config.intermediate_size * (1 + each) for each in doubled])
        writer.add_embedding_length_per_layer_input(width := config.hidden_size_per_layer_input or 0)
        require(not width or config.vocab_size_per_layer_input == config.vocab_size, "its vocabularies differ in size")
        if config.enable_moe_block:
            self.describe_experts(writer, config.num_experts, config.top_k_experts, config.moe_intermediate_size)


ARCHITECTURES = {"gemma": Gemma, "gemma2": Gemma2, "gemma3": Gemma3, "gemma4": Gemma4}
