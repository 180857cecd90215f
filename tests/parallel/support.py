"""Tiny models of this year's families, with sizes that 2, 3 and 4 ranks do not divide, and runs of them on a mesh."""

from functools import partial
from typing import NamedTuple

import torch

from tests.support import models
from tests.support.tiny.architectures import transformer
from tests.support.training import SGD, Run

_SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 4}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.3}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}


def family(model_type, **settings):
    return partial(_trainable, model_type, **_SIZES | settings)


def _trainable(model_type, **settings):
    return transformer(model_type, **settings).train()


DENSE = {
    "llama": family("llama", num_attention_heads=6, num_key_value_heads=3, head_dim=4, tie_word_embeddings=True),
    "qwen3": family("qwen3", num_attention_heads=6, num_key_value_heads=1, head_dim=4),
    "gemma3": family("gemma3_text", num_attention_heads=2, num_key_value_heads=1, head_dim=8, **_WINDOWS),
}
MIXTURES = {
    "mixtral": family("mixtral", **_HEADS, **_ROUTED, num_local_experts=7),
    "qwen3_moe": family("qwen3_moe", **_HEADS, **_ROUTED, num_experts=5, moe_intermediate_size=12),
    "deepseek_v3": family(
        "deepseek_v3",
        **_LATENT,
        num_attention_heads=3,
        num_key_value_heads=3,
        n_routed_experts=10,
        num_experts_per_tok=3,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        moe_intermediate_size=12,
    ),
    "gpt_oss": family("gpt_oss", **_HEADS, **_ROUTED, **_WINDOWS, num_local_experts=5),
    "granitemoe": family("granitemoe", num_attention_heads=6, num_key_value_heads=2, **_ROUTED, num_local_experts=7),
}
FAMILIES = DENSE | MIXTURES


class Layout(NamedTuple):
    ranks: int
    stage: int
    sequence: int = 1
    expert: int = 1
    tensor: int = 1
    shards: int = -1

    def __str__(self):
        return "-".join(f"{name}{size}" for name, size in self._asdict().items() if size > 1 or name == "stage")


def plain_rows(rows, length=11):
    """Each row has as many targets, so that the ranks' mean losses average to the batch's. They lie at its end."""
    tokens = torch.randint(3, models.VOCABULARY, (rows, length))
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(length) < length // 2 + 1, -100)}


def padded_rows(rows, length=11):
    batch = plain_rows(rows, length)
    return batch | {"attention_mask": (torch.arange(length) >= torch.randint(length // 2, (rows, 1))).long()}


def packed_rows(rows, length=11):
    places, edges = torch.arange(length), torch.randint(1, length, (rows, 1))
    return plain_rows(rows, length) | {"position_ids": places - edges * (places >= edges)}


def without_cache(model, batch, step, rank):
    """With one, transformers does not look for packed documents."""
    return model(**batch, use_cache=False).loss


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def run_on(layout, model, rows=plain_rows, steps=3, zero=(), optimizer=None, **keys):
    zero = {"stage": layout.stage, "mics_shard_size": layout.shards, **dict(zero)}
    return Run(
        FAMILIES.get(model, model),
        models.batches(rows, steps),
        optimizer or partial(SGD, lr=0.05),
        trained,
        without_cache,
        clipping=0.5,
        config={"zero_optimization": zero, "shardwise": {"global_balance_loss": True, **keys}},
        tensor_size=layout.tensor,
        sequence_size=layout.sequence,
        expert_size=layout.expert,
    )


def named(value):
    return getattr(value, "__name__", str(value))
