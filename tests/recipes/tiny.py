"""Tiny tokenizers, models and texts, made on the spot."""

import json
import random
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from shardwise.data.marks import ID_MASK, START, TARGET
from shardwise.launch.events import ignore
from shardwise.recipes.tokenizing import find_corpus, rows_to_score

VOCABULARY = 320
CHAT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{{ '\n' }}{% endif %}"
)
_WORDS = ["the", "shard", "rank", "holds", "a", "box", "of", "every", "tensor", "naïve", "café", "42", "gathers,"]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCABULARY}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
ARCHITECTURES = {
    "llama": {**_LLAMA, "tie_word_embeddings": True},
    "gpt2": {"n_positions": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {"intermediate_size": 48},
    "gemma2": {**_LLAMA, "head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 5},
    "granite": {**_LLAMA, "logits_scaling": 3.0},
    "cohere": {**_LLAMA, "logit_scale": 0.25},
    "phi": _LLAMA,
    "mixtral": {**_LLAMA, "num_local_experts": 3},
    "gpt_oss": {**_LLAMA, "num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 8},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "dropout": 0.0},
    "bloom": {},
    "mamba": {"state_size": 4},
    "bert": {"intermediate_size": 48},
}


def prose(words, seed=0):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def documents(count, longest=9):
    return [prose(1 + i * 7 % longest, seed=i) for i in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps({"text": r} if isinstance(r, str) else r) + "\n" for r in records))
    return path


def tiny_tokenizer(style="bytes", chat_template=CHAT_TEMPLATE):
    """Byte-level as in GPT-2, or "pieces" as in Llama 2: a start token, and a space put before every text."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained(style)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=chat_template,
    )


@cache
def _trained(style):
    tokenizer, alphabet = Tokenizer(models.BPE()), ["\n"]
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = ["<s>", "</s>", "<turn>", "<end>"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(documents(200), trainer)
    return tokenizer.to_str()


def tiny_model(architecture="llama", seed=0, **changes):
    torch.manual_seed(seed)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(architecture, **{**_SIZES, **ids, **ARCHITECTURES[architecture], **changes})
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # biases start at zero, and fresh logits are too flat to show a fault
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_tiny_model(folder, architecture="llama", seed=0, **changes):
    tiny_model(architecture, seed, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def pack(path, seq_len, tokenizer=None, report=ignore, max_targets=None, columns=None):
    (scratch := path.with_name(f"{path.name}.scratch")).mkdir(exist_ok=True)
    return rows_to_score(
        find_corpus(path, columns, report), tokenizer or tiny_tokenizer(), seq_len, scratch, report, max_targets
    )


def row_documents(rows):
    """Each packed document's ids, up to its last target."""
    parts = [part for row in rows for part in np.split(row, np.flatnonzero(row & START)[1:])]
    return [(part[: np.flatnonzero(part & TARGET)[-1] + 1] & ID_MASK).tolist() for part in parts]


def plain_loss(model, sequences):
    """The mean loss over all tokens, by the model's own loss on each sequence alone."""
    losses = [model(torch.tensor([ids]), labels=torch.tensor([ids])).loss * (len(ids) - 1) for ids in sequences]
    return sum(losses) / sum(len(ids) - 1 for ids in sequences)


def encode_all(texts):
    tokenizer = tiny_tokenizer()
    return [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
