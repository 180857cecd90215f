"""The decoder gives transformers' logits."""

import pytest
import torch

from tests.infer.cpu_decoder.support import COVERED, assert_decodes_like, built, inject, logits_of, make, sequences

LONG = {"max_position_embeddings": 512}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **more}}


VARIANTS = [
    ("llama", rope("linear")),
    ("llama", rope("yarn", original_max_position_embeddings=16)),
    ("llama", rope("llama3", original_max_position_embeddings=16, low_freq_factor=1.0, high_freq_factor=4.0)),
    ("llama", {"hidden_act": "relu2", "tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "quick_gelu"}),
    ("gpt_neox", {"use_parallel_residual": False}),
]


@pytest.mark.parametrize(("name", "changes"), [*((name, {}) for name in COVERED), *VARIANTS])
def test_ragged_steps(name, changes):
    _, current = inject(make(name, **changes))
    assert_decodes_like(built(current), make(name, **changes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", LONG),
        ("mistral", {**LONG, "sliding_window": 150, "head_dim": 40}),
        ("mistral", {**LONG, "sliding_window": 2}),
        ("bloom", {}),
    ],
)
def test_prompts_of_several_chunks_and_pages(name, changes):
    _, current = inject(make(name, **changes))
    assert_decodes_like(built(current), make(name, **changes), lengths=(130, 260, 388))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_half_weights_are_computed_with_in_fp32(name, dtype):
    _, current = inject(make(name), dtype=dtype)
    decoder, reference = built(current), make(name)
    for param in reference.parameters():
        param.data = param.data.to(dtype).float()
    for ours, theirs in zip(current._model.buffers(), reference.buffers(), strict=True):
        theirs.copy_(ours)
    assert decoder.new_cache(1, 1).dtype == torch.float16
    assert_decodes_like(decoder, reference, dtype=torch.float32)
    assert_decodes_like(decoder, reference, tolerance=1e-2)


def test_transposed_weights_are_rearranged_and_not_copied():
    engine, current = inject(make("gpt2"))
    decoder, reference, (text,) = built(current), make("gpt2"), sequences(5)
    for model in (engine.module, reference):
        model.transformer.h[0].mlp.c_fc.weight.data[3] += 1
    torch.testing.assert_close(engine.module.state_dict(), reference.state_dict())
    torch.testing.assert_close(logits_of(engine, text), logits_of(reference, text))
    assert_decodes_like(decoder, reference)
