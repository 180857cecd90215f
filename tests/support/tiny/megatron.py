"""A GPT with Megatron-LM's module names: QKV interleaved by head, and an output layer tied to the embedding."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


@dataclass
class MegatronConfig:
    vocab_size: int = 67
    hidden_size: int = 20
    ffn_hidden_size: int = 37
    num_attention_heads: int = 5
    num_layers: int = 2
    max_position_embeddings: int = 31
    layernorm_epsilon: float = 1e-5
    model_type: str = "megatron-gpt"


class Output(NamedTuple):
    logits: torch.Tensor
    loss: torch.Tensor | None


class SelfAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_attention_heads_per_partition = config.num_attention_heads
        self.hidden_size_per_partition = config.hidden_size
        self.hidden_size_per_attention_head = config.hidden_size // config.num_attention_heads
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden, visible):
        heads = (self.num_attention_heads_per_partition, 3 * self.hidden_size_per_attention_head)
        query, key, value = self.query_key_value(hidden).unflatten(-1, heads).transpose(1, 2).chunk(3, dim=-1)
        context = functional.scaled_dot_product_attention(query, key, value, visible).transpose(1, 2)
        return self.dense(context.reshape(*hidden.shape[:2], self.hidden_size_per_partition))


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.dense_h_to_4h = nn.Linear(config.hidden_size, config.ffn_hidden_size)
        self.dense_4h_to_h = nn.Linear(config.ffn_hidden_size, config.hidden_size)

    def forward(self, hidden):
        return self.dense_4h_to_h(functional.gelu(self.dense_h_to_4h(hidden), approximate="tanh"))


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.input_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.self_attention = SelfAttention(config)
        self.post_attention_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)
        self.mlp = MLP(config)

    def forward(self, hidden, visible):
        hidden = hidden + self.self_attention(self.input_layernorm(hidden), visible)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Encoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
        self.final_layernorm = nn.LayerNorm(config.hidden_size, config.layernorm_epsilon)

    def forward(self, hidden, visible):
        for layer in self.layers:
            hidden = layer(hidden, visible)
        return self.final_layernorm(hidden)


class Embedding(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.word_embeddings(tokens) + self.position_embeddings(positions)


class LanguageModel(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embedding = Embedding(config)
        self.encoder = Encoder(config)
        self.output_layer = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.output_layer.weight = self.embedding.word_embeddings.weight

    def forward(self, tokens, visible):
        return self.output_layer(self.encoder(self.embedding(tokens), visible))


class MegatronGPT(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.config = config or MegatronConfig()
        self.language_model = LanguageModel(self.config)

    def forward(self, input_ids, attention_mask=None, labels=None):
        itself = torch.eye(input_ids.shape[1], dtype=torch.bool, device=input_ids.device)
        visible = torch.ones_like(itself).tril()
        if attention_mask is not None:
            visible = visible & attention_mask.bool()[:, None, None, :] | itself
        logits = self.language_model(input_ids, visible)
        if labels is None:
            return Output(logits, None)
        targets = functional.pad(labels[:, 1:], (0, 1), value=-100)
        return Output(logits, functional.cross_entropy(logits.view(-1, self.config.vocab_size), targets.flatten()))
