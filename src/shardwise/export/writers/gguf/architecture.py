"""A Llama-family model in llama.cpp's terms. Whatever llama.cpp would compute in another way is refused."""

import re
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from shardwise.errors import ModelError


class _Family(NamedTuple):
    name: str  # llama.cpp's
    turns_neighbours: bool  # its rotary pairs lie side by side, where transformers takes one from each half of a head
    biases: tuple[str, ...] = ()


_QKV = ("attn_q", "attn_k", "attn_v")
_LLAMA = _Family("llama", True, (*_QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down"))
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _Family("qwen2", False, _QKV),
    "qwen3": _Family("qwen3", False),
    "smollm3": _Family("smollm3", True),
}
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_INNER = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"}
_INNER |= {f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"}
_INNER |= {f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"}
_INNER |= {f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")}
_PLAIN_YARN = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def cannot_write(cause: str) -> ModelError:
    return ModelError(f"This model cannot be written as GGUF: {cause}. Write a quantized folder instead.")


class Architecture:
    def __init__(self, model: Any) -> None:
        self._config = config = model.config
        if config.model_type not in _FAMILIES or not type(model).__name__.endswith("ForCausalLM"):
            raise cannot_write(f"it is a {type(model).__name__}, and no causal model of {', '.join(_FAMILIES)}")
        self._family = _FAMILIES[config.model_type]
        self.name = self._family.name
        self._head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if config.hidden_act not in ("silu", "swish"):
            raise cannot_write(f"its activation is {config.hidden_act}, and llama.cpp would use silu")
        if self.name == "qwen2" and self._head_size * config.num_attention_heads != config.hidden_size:
            raise cannot_write("its heads do not add up to its hidden size")
        layers = range(config.num_hidden_layers)
        if self.name == "smollm3" and any(bool(config.no_rope_layers[i]) != (i % 4 != 3) for i in layers):
            raise cannot_write("llama.cpp leaves out rotary positions in every fourth layer, and this model in others")

    @property
    def context_length(self) -> int:
        config = self._config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides else None
        # llama.cpp runs these families with no sliding window, which is the same thing until the window is full.
        return min(config.max_position_embeddings, window or config.max_position_embeddings)

    def tensor_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        inner = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module)
        role = _OUTER.get(module) if inner is None else _INNER.get(inner[2])
        if role is None or not (kind == "weight" or (kind == "bias" and role in self._family.biases)):
            raise cannot_write(f"llama.cpp has no place for {name}")
        return f"{role}.{kind}" if inner is None else f"blk.{inner[1]}.{role}.{kind}"

    def in_order(self, tensor_name: str, rows: Tensor) -> Tensor:
        if not self._family.turns_neighbours or tensor_name.split(".")[-2] not in _QKV[:2]:
            return rows
        return rows.unflatten(0, (-1, 2, self._head_size // 2)).transpose(1, 2).flatten(0, 2)

    def describe(self, writer: Any) -> dict[str, Tensor]:
        """Returns tensors that the description needs."""
        config = self._config
        writer.add_context_length(self.context_length)
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        return self._describe_rotary(writer, config.rope_parameters)

    def _describe_rotary(self, writer: Any, rope: dict[str, Any]) -> dict[str, Tensor]:
        kind = rope.get("rope_type", "default")
        if rope.get("partial_rotary_factor", 1) != 1:
            raise cannot_write("its rotary positions turn only a part of each head")
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if kind == "llama3" and self.name == "llama":
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            steps = torch.arange(0, self._head_size, 2, dtype=torch.float64, device="cpu") / self._head_size
            scaled = ROPE_INIT_FUNCTIONS[kind](self._config)[0].cpu()
            return {"rope_freqs.weight": (rope["rope_theta"] ** -steps / scaled).float()}
        is_plain = all(rope.get(key) in (None, usual) for key, usual in _PLAIN_YARN.items())
        if kind in ("linear", "yarn") and is_plain and (rope.get("factor") or 0) >= 1:
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(float(rope["factor"]))
            if kind == "yarn":
                writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        elif kind != "default":
            raise cannot_write(f"llama.cpp would not scale its rotary positions by {rope}")
        return {}
