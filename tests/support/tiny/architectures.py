"""A tiny model of every architecture that has a full policy, by `model_type`.

Head counts, widths and vocabularies do not divide by 2 or 3, no bias is zero and no norm is the identity.
`ARCHITECTURES[name].make(**config_changes)` builds the same model every time, in eval mode, and `.inputs()` gives a
padded batch with labels, so that the output has a `loss`. `logits_of(output)` gives what to compare.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from tests.support.models import VOCABULARY
from tests.support.tiny.megatron import MegatronConfig, MegatronGPT

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def scrambled(model, seed=0):
    """Gives every parameter values large enough for a misplaced one to show."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, param in model.named_parameters():
            if not param.is_meta:
                is_norm = param.dim() == 1 and name.endswith("weight")
                param.copy_(torch.randn(param.shape, generator=generator) * 0.2 + is_norm)
    return model.eval()


def transformer(model_type, auto="AutoModelForCausalLM", **settings):
    import transformers

    tokens = {} if model_type in ("clip", "clip_vision_model") else _TOKENS
    config = transformers.AutoConfig.for_model(model_type, **{**tokens, **settings})
    return scrambled(getattr(transformers, auto).from_config(config))


def megatron(**changes):
    return scrambled(MegatronGPT(MegatronConfig(**changes)))


def text_inputs(rows=3, length=7, left=True):
    """The first row is full; the others are padded."""
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(length) < length - torch.arange(rows)[:, None] % (length - 1)).long()
    mask = mask.flip(1) if left else mask
    # A first token is predicted from padding, where outputs are arbitrary.
    judged = (mask * mask.roll(1, 1) if left else mask).bool()
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens.where(judged, -100)}


def clip_inputs(rows=3):
    text = text_inputs(rows, left=False)
    images = torch.randn(rows, 3, 6, 6, generator=torch.Generator().manual_seed(2))
    tokens, mask = text["input_ids"], text["attention_mask"]
    return {"input_ids": tokens, "attention_mask": mask, "pixel_values": images, "return_loss": True}


def logits_of(output):
    return output.logits_per_text if hasattr(output, "logits_per_text") else output.logits


@dataclass(frozen=True)
class Architecture:
    make: Callable[..., torch.nn.Module]
    inputs: Callable[..., dict] = text_inputs
    generates: bool = False  # a transformers decoder, with `generate`


def _decoder(model_type, **settings):
    return Architecture(partial(transformer, model_type, **settings), generates=True)


def _other(model_type, auto, **settings):
    return Architecture(partial(transformer, model_type, auto, **settings), partial(text_inputs, left=False))


SIZES = {"hidden_size": 20, "num_attention_heads": 5, "num_hidden_layers": 2, "max_position_embeddings": 64}
_PLAIN = {**SIZES, "intermediate_size": 37}
_GPT = {"n_embd": 20, "n_head": 5, "n_layer": 2, "n_positions": 64, "n_inner": 37}
_T5 = {"d_model": 20, "d_kv": 3, "d_ff": 37, "num_layers": 2, "num_heads": 5, "decoder_start_token_id": 0}
_TOWER = {**_PLAIN, "num_hidden_layers": 1}
_SOME_WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": 3,
    "layer_types": ["full_attention", "sliding_attention"],
}


def grouped(heads, kv_heads):
    return {**_PLAIN, "hidden_size": 4 * heads, "num_attention_heads": heads, "num_key_value_heads": kv_heads}


ARCHITECTURES = {
    "llama": _decoder("llama", **grouped(9, 3), attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "mistral": _decoder("mistral", **grouped(4, 2), head_dim=6, sliding_window=3),
    "qwen2": _decoder("qwen2", **grouped(5, 1), **_SOME_WINDOWS),
    "qwen3": _decoder("qwen3", **grouped(6, 2), head_dim=6, **_SOME_WINDOWS),
    "smollm3": _decoder("smollm3", **grouped(10, 5), no_rope_layers=[1, 0], **_SOME_WINDOWS),
    "gemma": _decoder("gemma", **grouped(2, 1), head_dim=6),
    "phi3": _decoder("phi3", **grouped(6, 2), sliding_window=3, partial_rotary_factor=0.5),
    "gpt2": _decoder("gpt2", **_GPT),
    "gptj": _decoder("gptj", **_GPT, rotary_dim=2),
    "gpt_neo": _decoder(
        "gpt_neo",
        hidden_size=20,
        num_heads=5,
        num_layers=2,
        max_position_embeddings=64,
        attention_types=[[["global", "local"], 1]],
        window_size=3,
    ),
    "gpt_neox": _decoder("gpt_neox", **{**_PLAIN, "hidden_size": 40}, rotary_pct=0.5),
    "codegen": _decoder("codegen", **{**_GPT, "n_embd": 48, "n_head": 8}, rotary_dim=4),
    "opt": _decoder("opt", **SIZES, ffn_dim=37, word_embed_proj_dim=12),
    "bloom": _decoder("bloom", hidden_size=20, n_head=5, n_layer=2),
    "bert": _other("bert", "AutoModelForMaskedLM", **_PLAIN),
    "roberta": _other("roberta", "AutoModelForMaskedLM", **_PLAIN),
    "xlm-roberta": _other("xlm-roberta", "AutoModelForMaskedLM", **_PLAIN, tie_word_embeddings=False),
    "distilbert": _other("distilbert", "AutoModelForMaskedLM", dim=20, n_heads=5, n_layers=2, hidden_dim=37),
    "t5": _other("t5", "AutoModelForSeq2SeqLM", **_T5),
    "mt5": _other("mt5", "AutoModelForSeq2SeqLM", **_T5),
    "clip": Architecture(
        partial(
            transformer,
            "clip",
            "AutoModel",
            text_config={**_TOWER, **_TOKENS},
            vision_config={**_TOWER, "hidden_size": 21, "num_attention_heads": 7, "image_size": 6, "patch_size": 3},
            projection_dim=11,
        ),
        clip_inputs,
    ),
    "megatron-gpt": Architecture(megatron),
}
