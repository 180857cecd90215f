"""Tiny models, and the engine's side of the interface."""

from collections.abc import Callable

import torch
import transformers
from torch import nn

from shardwise.loading import open_source
from shardwise.materialize import materialize_buffers, replace_data
from tests.support.layouts import layout_of

_LLAMA = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOKENS = {"vocab_size": 67, "bos_token_id": 1, "eos_token_id": 2}
_TINY = {
    "llama": ("LlamaForCausalLM", {**_LLAMA, "tie_word_embeddings": True, "pad_token_id": 3}),
    "mixtral": ("MixtralForCausalLM", {**_LLAMA, "num_key_value_heads": 2, "num_local_experts": 12}),
    "neox": ("GPTNeoXForCausalLM", _LLAMA),
    "bert": ("BertForMaskedLM", _LLAMA),
    "clip_text": ("CLIPTextModel", _LLAMA),
    "gpt2": ("GPT2LMHeadModel", {**_TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    "gptj": ("GPTJForCausalLM", {**_TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4, "rotary_dim": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 67, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
    ),
}
FAMILIES = list(_TINY)


def tiny(family: str, architecture: str | None = None, **overrides):
    name, settings = _TINY[family]
    kind = getattr(transformers, architecture or name)
    return kind(kind.config_class(**{**settings, **overrides}))


def materialize(model: nn.Module, weights=None, seed: int = 0, ranks: int = 1) -> nn.Module:
    """Fill every rank's shard in turn, and give the model the shards put together."""
    source = open_source(model, weights, seed)
    for name, parameter in reversed(list(model.named_parameters())):
        if not source.provides(name):
            continue
        layout = layout_of(tuple(parameter.shape), ranks)
        shards = [torch.empty(layout.shard_shape(rank), dtype=parameter.dtype) for rank in range(ranks)]
        for rank, shard in enumerate(shards):
            source.fill(name, layout.pieces(rank), shard)
        replace_data(parameter, torch.cat(shards) if parameter.ndim else shards[0])
    materialize_buffers(model, source, "cpu")
    source.close()
    return model


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def assert_identical(model: nn.Module, reference: nn.Module) -> None:
    torch.testing.assert_close(tensors_of(model), tensors_of(reference), rtol=0, atol=0)


def scrambled(build: Callable[[], nn.Module]) -> nn.Module:
    """A real model in which no two values are alike, so that loading the wrong tensor shows."""
    model = build()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.1)
    return model.eval()
