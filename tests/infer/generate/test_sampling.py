"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

import shardwise as sw
from shardwise.infer.generate.sampling import Sampler

HISTORY = [3, 500, 3, 17, 1008, 0]


def logits(spread=3.0, size=1009):
    return spread * torch.randn(1, size, generator=torch.Generator().manual_seed(0))


def expected_probabilities(sampler, scores):
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampler.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampler.temperature),
            transformers.TopKLogitsWarper(sampler.top_k or scores.shape[1]),
            transformers.TopPLogitsWarper(sampler.top_p),
            transformers.MinPLogitsWarper(sampler.min_p),
        ]
    )
    return processors(torch.tensor([HISTORY]), scores.double()).softmax(1)[0].numpy()


@pytest.mark.parametrize("spread", [0.01, 3.0])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3, "repetition_penalty": 1.7},
        {"top_k": 1},
        {"top_k": 1008},
        {"top_k": 5000},
        {"top_p": 0.9},
        {"top_p": 0.0},
        {"min_p": 0.05},
        {"min_p": 1.0},
        {"temperature": 1.9, "top_k": 37, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 0.6},
    ],
    ids=str,
)
def test_each_token_has_transformers_probability(settings, spread):
    sampler, row = Sampler(True, **settings), logits(spread)[0].numpy()
    sampler.penalize(row, HISTORY)
    tokens, weights = sampler.candidates(row)
    found = np.zeros(len(row))
    found[slice(None) if tokens is None else tokens] = weights / weights.sum(dtype=np.float64)
    np.testing.assert_allclose(found, expected_probabilities(sampler, logits(spread)), rtol=1e-4, atol=1e-30)


def test_ties_at_the_edge_of_top_k_stay():
    assert Sampler(True, top_k=2).candidates(np.float32([1, 5, 1, 0]))[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("settings", [{}, {"top_k": 9, "top_p": 0.9}], ids=str)
def test_draws_follow_the_probabilities(settings):
    sampler, scores, draws = Sampler(True, **settings), logits(1.0, 19), 4000
    torch.manual_seed(0)
    tokens = sampler.choose(scores.repeat(draws, 1).numpy(), [], barred=[2, 99])
    scores[0, 2] = -torch.inf
    expected = draws * expected_probabilities(sampler, scores)
    assert (abs(np.bincount(tokens, minlength=19) - expected) <= 4 * np.sqrt(expected)).all()


def test_a_tiny_temperature_is_greedy_and_broken_logits_are_told():
    assert Sampler(True, temperature=1e-300).choose(logits().numpy(), []) == [logits().argmax()]
    with pytest.raises(sw.ModelError, match="largest logit is nan"):
        Sampler(True).choose(np.float32([[0, np.nan]]), [])
