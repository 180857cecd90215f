"""Tiny mixtures of experts that are wide enough to quantize, one for each way to keep and to choose experts."""

import copy

import torch

from shardwise.formats import dequantize, quantize
from tests.support.tiny.architectures import transformer

_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
_COMMON = {**_SIZES, "intermediate_size": 96, "max_position_embeddings": 64, "num_experts_per_tok": 2}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
MIXTURES = {
    "mixtral": {"num_local_experts": 5},
    "granitemoe": {"num_local_experts": 5, "attention_multiplier": 0.1, "tie_word_embeddings": True, **MULTIPLIERS},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 32, "head_dim": 16, "mlp_only_layers": [0]},
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 5, "head_dim": 16, "sliding_window": 4},
    "glm4_moe": {"n_routed_experts": 6, "moe_intermediate_size": 32, "head_dim": 16, "use_qk_norm": True, **_GROUPS},
    "llama4_text": {"num_local_experts": 5, "head_dim": 16, "intermediate_size_mlp": 64},
}
_ROUTERS = ("router", "gate", "shared_expert_gate")


def mixture(name="mixtral", **changes):
    model = transformer(name, **{**_COMMON, **MIXTURES[name], **changes})
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.copy_(torch.arange(len(buffer)).cos() / 5)
    return model


@torch.no_grad()
def rounded(model, format, outer=None):
    """A copy in which each matrix but the routers was rounded by itself. `outer` is for those in no block."""
    model = copy.deepcopy(model)
    for name, param in model.named_parameters():
        if param.dim() > 1 and not name.endswith("bias") and name.split(".")[-2] not in _ROUTERS:
            own = format if ".layers." in name or outer is None else outer
            is_transposed = param.dim() == 3 and model.config.model_type in ("gpt_oss", "llama4_text")
            for matrix in (param.mT if is_transposed else param) if param.dim() == 3 else [param]:
                matrix.copy_(dequantize(quantize(matrix, own)))
    return model
