"""Mixtures of experts in the fused decoder, beside transformers."""

from functools import partial

import pytest
import torch

from shardwise.formats import Format
from tests.infer.cpu_decoder.support import assert_decodes_like, built, inject, logits_of, sequences
from tests.quant.mixtures import MULTIPLIERS, mixture, rounded
from tests.quant.support import relative_error
from tests.support.adapters import adapted
from tests.support.ranks import run_ranks
from tests.support.tiny.architectures import grouped, transformer
from tests.support.turns import extra

COVERED = {
    "mixtral": {"sliding_window": 6},
    "granitemoe": {},
    "qwen3_moe": {"norm_topk_prob": False},
    "glm4_moe": {},
    "gpt_oss": {"swiglu_limit": 1.5},
}


def make(name, **changes):
    return mixture(name, **{**COVERED[name], **changes})


@pytest.mark.parametrize("name", COVERED)
def test_in_floats(name):
    engine, current = inject(make(name))
    reference = make(name)
    assert_decodes_like(built(current), reference, (9, 4, 150), tolerance=2e-4)
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    prompt = torch.tensor(sequences(5))
    assert torch.equal(engine.generate(prompt, **options), reference.generate(prompt, **options))
    assert engine.last_path.name == "fused"


def test_granites_multipliers_apply_to_an_adapter_too():
    def tuned():
        torch.manual_seed(0)
        base = partial(transformer, "granite", **grouped(4, 2), **MULTIPLIERS)
        return adapted(base, target_modules=["o_proj", "down_proj", "embed_tokens", "lm_head"]).eval()

    assert_decodes_like(built(inject(tuned())[1]), tuned())


@pytest.mark.parametrize(("name", "bits", "close"), [("gpt_oss", 8, 2e-3), ("granitemoe", 4, 0.03)])
def test_packed(name, bits, close):
    """The median, since rounded activations may send a token to another expert."""
    decoder, (text,) = built(inject(make(name), dtype=f"int{bits}")[1]), sequences(40)
    expected, cache = logits_of(rounded(make(name), Format(bits)), text), decoder.new_cache(2, 40, torch.float32)
    at_once = decoder.step(cache, [0], [text], all_logits=True)
    assert torch.tensor(list(map(relative_error, at_once, expected))).median() < close
    assert torch.equal(torch.cat([decoder.step(cache, [1], [[token]]) for token in text]), at_once)


def test_an_expert_that_is_not_chosen_plays_no_part():
    engine, current = inject(make("glm4_moe"), dtype="int8")
    mixed = engine.module.model.layers[1].mlp
    mixed.gate.e_score_correction_bias[3] = -9
    before = built(current).step(built(current).new_cache(1, 40), [0], sequences(40), all_logits=True)
    for stack in (mixed.experts.gate_up_proj, mixed.experts.down_proj):
        stack.matrix.expert(3).packed.scales.fill_(torch.nan)
    assert torch.equal(built(current).step(built(current).new_cache(1, 40), [0], sequences(40), True), before)


def test_logits_that_are_not_finite_stay_in_bounds():
    engine, current = inject(make("glm4_moe"))
    decoder = built(current)
    engine.module.model.embed_tokens.weight.data[7] = torch.nan
    logits = decoder.step(decoder.new_cache(2, 4), [0, 1], [[7], [8]])
    assert logits[0].isnan().all()
    assert logits[1].isfinite().all()


def test_it_follows_a_change_of_the_routing():
    (engine, current), reference = inject(make("qwen3_moe")), make("qwen3_moe")
    built(current)
    for model in (engine.module, reference):
        model.model.layers[1].mlp.gate.top_k, model.model.layers[1].mlp.gate.norm_topk_prob = 3, True
    assert_decodes_like(built(current), reference, tolerance=2e-4)


def test_what_attributes_do_not_tell_is_declined():
    """At 4 bits, the comparison of whole logits would let these through."""
    engine, current = inject(make("mixtral"), dtype="int4")
    mixed = engine.module.model.layers[1].mlp
    mixed.gate.norm_topk_prob = False  # Mixtral's router normalizes whatever this says
    assert current.get() == "model.layers.1.mlp.gate chooses or weighs its experts in a way of its own"
    del mixed.gate.norm_topk_prob
    plain = mixed.experts._apply_gate
    mixed.experts._apply_gate = lambda values: plain(values.clamp(max=10))
    assert current.get() == "model.layers.1.mlp.experts have an activation of their own"


def split_mixtures():
    for name, changes in [*COVERED.items(), ("mixtral", {"num_local_experts": 2})]:
        assert_decodes_like(built(inject(make(name, **changes))[1]), make(name, **changes), tolerance=2e-4)


@pytest.mark.parametrize("ranks", [extra(2), 3])
def test_over_ranks(ranks):
    run_ranks(ranks, split_mixtures)
