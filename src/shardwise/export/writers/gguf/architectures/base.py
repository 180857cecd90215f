"""What the architectures share: a decoder with rotary positions and RMS norms, dense or with experts."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from shardwise.export.writers.gguf.refusal import cannot_write, require

# Takes a tensor of the file from one of the model, in which a matrix is [outputs, inputs] and a stack of experts
# [experts, outputs, inputs]. It must work on meta, and on rows that are bytes.
Take = Callable[[Tensor], Tensor]

QKV = ("attn_q", "attn_k", "attn_v")
GELUS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_TEXT_TOWER = re.compile(r"(model\.)?language_model\.(model\.)?")
# Where transformers has other names than the published files, from which the `gguf` package takes its own.
_RENAMED = {
    r"block_sparse_moe\.router\.weight": "ffn_gate_inp.weight",
    r".*experts\.(gate_up|down)_proj": r"ffn_\1_exps.weight",
    r".*experts\.(gate_up|down)_proj_bias": r"ffn_\1_exps.bias",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"(?:linear_attn|mamba)\.dt_bias": "ssm_dt.bias",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight",
    r"self_attn\.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
}


def whole(tensor: Tensor) -> Tensor:
    return tensor


def plus_one(tensor: Tensor) -> Tensor:
    return tensor + 1


class Architecture:
    activations: tuple[str, ...] = ("silu", "swish")
    biases: tuple[str, ...] = ()  # the roles that may have one
    needs_output: bool = False  # llama.cpp does not fall back on a tied embedding
    rope_types: tuple[str, ...] = ("linear", "yarn")  # beside the default
    turns_part: bool = False  # of a head, where the config says so

    def __init__(self, name: str, model: Any) -> None:
        self.name, self.config, self.layers = name, (config := model.config.get_text_config()), config.num_hidden_layers
        self.is_multimodal = config is not model.config
        self.differences: list[str] = []  # from transformers, which are known once the model is described
        self.tensors: dict[str, Tensor] = {}  # that the description needs
        self._is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        known = next(key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
        self._names = gguf.get_tensor_name_map(known, self.layers)

    @property
    def head_size(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def context_length(self) -> int:
        config = self.config
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides else None
        # llama.cpp runs most architectures with no sliding window, which is the same thing until the window is full.
        return min(config.max_position_embeddings, window or config.max_position_embeddings)

    def parts(self, name: str) -> dict[str, Take]:
        """The file's tensors that come from one of the model's. There are none for a tower that is not the text's."""
        if (found := self._tensor_name(name)) is None:
            return {}
        block, role = _block_and_role(found)
        if role.endswith(".bias") and role.removesuffix(".bias") not in self.biases:
            raise cannot_write(f"llama.cpp has no place for {name}")
        return {block + own: take for own, take in self.arrange(role).items()}

    def uncut_inputs(self, name: str) -> int:
        """How many neighbouring inputs of a matrix stay together in the file. 0 stands for all."""
        return 1 if (found := self._tensor_name(name)) is None else self.uncut(_block_and_role(found)[1])

    def uncut(self, role: str) -> int:
        return 0

    def arrange(self, role: str) -> dict[str, Take]:
        if role == "token_embd.weight" and self._is_tied and self.needs_output:
            return {role: whole, "output.weight": whole}
        if role == "ffn_gate_up_exps.weight":
            return {
                "ffn_gate_exps.weight": lambda stack: stack.chunk(2, 1)[0],
                "ffn_up_exps.weight": lambda stack: stack.chunk(2, 1)[1],
            }
        return {role: whole}

    def describe(self, writer: Any) -> None:
        config = self.config
        names = ("hidden_activation", "activation_function", "hidden_act")
        activation = next(getattr(config, name) for name in names if hasattr(config, name))
        require(activation in self.activations, f"its activation is {activation}, and not {self.activations[0]}")
        writer.add_context_length(self.context_length)
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_head_count(config.num_attention_heads)
        self.describe_norms(writer)
        self.describe_attention(writer)
        self.describe_mlp(writer)

    def describe_norms(self, writer: Any) -> None:
        writer.add_layer_norm_rms_eps(self.config.rms_norm_eps)

    def describe_attention(self, writer: Any) -> None:
        writer.add_head_count_kv(self.config.num_key_value_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        self.describe_rotary(writer, self.rope("full_attention"), self.head_size)

    def describe_mlp(self, writer: Any) -> None:
        writer.add_feed_forward_length(self.config.intermediate_size)

    def describe_experts(self, writer: Any, count: int, chosen: int, width: int) -> None:
        writer.add_expert_count(count)
        writer.add_expert_used_count(chosen)
        writer.add_expert_feed_forward_length(width)

    def rope(self, layer_type: str) -> Mapping[str, Any]:
        return self.config.rope_parameters.get(layer_type, self.config.rope_parameters)

    def describe_rotary(self, writer: Any, rope: Mapping[str, Any], size: int) -> None:
        kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1)
        require(share == 1 or self.turns_part, "its rotary positions turn only a part of each head")
        writer.add_rope_dimension_count(int(size * share))
        writer.add_rope_freq_base(float(rope["rope_theta"]))
        if kind == "default":
            return
        unknown = f"llama.cpp would not scale its rotary positions by {rope}"
        require(kind in self.rope_types and (factor := rope.get("factor") or 0) >= 1, unknown)
        if kind == "llama3":
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            steps = torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size
            scaled = ROPE_INIT_FUNCTIONS[kind](self.config)[0].cpu()
            self.tensors["rope_freqs.weight"] = (rope["rope_theta"] ** -steps / scaled).float()
            return
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(float(factor))
        if kind == "yarn":
            usual = {"attention_factor": 1 + 0.1 * math.log(factor), "beta_fast": 32, "beta_slow": 1}
            is_usual = all(math.isclose(rope.get(key) or value, value, rel_tol=1e-5) for key, value in usual.items())
            require(is_usual and not rope.get("mscale"), unknown)
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
            if not rope.get("truncate", True):
                self.differences.append("it rounds the ends of YaRN's ramp, which shifts some rotary frequencies")

    def require_period(self, kind: str, period: int) -> None:
        """Layers of this kind, of which each `period`-th has full attention instead."""
        expected = [kind if (layer + 1) % period else "full_attention" for layer in range(self.layers)]
        require(list(self.config.layer_types) == expected, f"llama.cpp has full attention in one layer of {period}")

    def require_whole_heads(self) -> None:
        is_whole = self.head_size * self.config.num_attention_heads == self.config.hidden_size
        require(is_whole, "its heads do not add up to its hidden size")

    def _tensor_name(self, name: str) -> str | None:
        if self.is_multimodal and not name.startswith("lm_head."):
            if not (tower := _TEXT_TOWER.match(name)):
                return None
            name = name[tower.end() :] if ".lm_head." in name else f"model.{name[tower.end() :]}"
        if inner := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
            for pattern, renamed in _RENAMED.items():
                if match := re.fullmatch(pattern, inner[2]):
                    return f"blk.{inner[1]}.{match.expand(renamed)}"
        found = self._names.get_name(name, (".weight", ".bias"))
        require(found, f"llama.cpp has no place for {name}")
        return found


class Windowed(Architecture):
    """llama.cpp has the sliding window."""

    @property
    def context_length(self) -> int:
        return self.config.max_position_embeddings

    def describe_window(self, writer: Any, period: int, is_optional: bool = False) -> None:
        if not is_optional or "sliding_attention" in getattr(self.config, "layer_types", ()):
            self.require_period("sliding_attention", period)
            writer.add_sliding_window(self.config.sliding_window)

    def local_base(self) -> float:
        """Of the rotary positions in the layers that slide, which llama.cpp never scales."""
        rope = self.rope("sliding_attention")
        is_plain = rope.get("rope_type", "default") == "default" and rope.get("partial_rotary_factor", 1) == 1
        require(is_plain, f"llama.cpp would not give its sliding layers the rotary positions {rope}")
        return float(rope["rope_theta"])


def _block_and_role(name: str) -> tuple[str, str]:
    role = re.sub(r"^blk\.\d+\.", "", name)
    return name.removesuffix(role), role
