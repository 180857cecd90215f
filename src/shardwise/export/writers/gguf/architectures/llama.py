"""Llama and its near relatives."""

from typing import Any

from torch import Tensor

from shardwise.export.writers.gguf.architectures.base import QKV, Architecture, Take, Windowed
from shardwise.export.writers.gguf.refusal import require


class Llama(Architecture):
    biases: tuple[str, ...] = (*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    rope_types: tuple[str, ...] = ("linear", "yarn", "llama3")

    def arrange(self, role: str) -> dict[str, Take]:
        return {role: self._as_neighbours} if role.partition(".")[0] in QKV[:2] else super().arrange(role)

    def describe_mlp(self, writer: Any) -> None:
        super().describe_mlp(writer)
        if count := getattr(config := self.config, "num_local_experts", 0):
            self.describe_experts(writer, count, config.num_experts_per_tok, config.intermediate_size)

    def _as_neighbours(self, rows: Tensor) -> Tensor:
        """A rotary pair lies side by side, where transformers takes one from each half of a head."""
        return rows.unflatten(0, (-1, 2, self.head_size // 2)).transpose(1, 2).flatten(0, 2)


class SmolLM3(Llama):
    biases, rope_types = (), Architecture.rope_types

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        _require_rotary_gaps(self)


class Llama4(Architecture):
    rope_types = ("llama3",)

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        config = self.config
        _require_rotary_gaps(self)
        self.require_period("chunked_attention", 4)
        fixed = {"attention_chunk_size": 8192, "attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1}
        for key, value in (fixed | {"use_qk_norm": config.num_local_experts != 128}).items():
            own = getattr(config, key)
            require((bool(own) if value is True else own) == value, f"its {key} is {own}, and llama.cpp's {value}")

    def describe_mlp(self, writer: Any) -> None:
        config, step = self.config, self.config.interleave_moe_layer_step
        is_regular = list(config.moe_layers) == list(range(step - 1, self.layers, step))
        require(is_regular, "its layers with experts are not evenly spaced")
        writer.add_feed_forward_length(config.intermediate_size_mlp)
        writer.add_interleave_moe_layer_step(step)
        self.describe_experts(writer, config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)


class Olmo2(Windowed):
    needs_output = True

    def describe_attention(self, writer: Any) -> None:
        super().describe_attention(writer)
        self.require_whole_heads()
        self.describe_window(writer, 4, is_optional=True)
        if "sliding_attention" in getattr(self.config, "layer_types", ()):
            require(self.local_base() == self.rope("full_attention")["rope_theta"], "its rotary bases differ by layer")


def _require_rotary_gaps(model: Architecture) -> None:
    is_usual = all(bool(model.config.no_rope_layers[layer]) == (layer % 4 != 3) for layer in range(model.layers))
    require(is_usual, "llama.cpp leaves out rotary positions in every fourth layer, and this model in others")


ARCHITECTURES = {"llama": Llama, "smollm3": SmolLM3, "llama4": Llama4, "olmo2": Olmo2}
