"""Real models in fp32 against transformers, at a short context and at one of 1,000 tokens."""

import pydoc_data.topics

import pytest
import torch

from tests.infer.cpu_decoder.support import built, inject
from tests.support.turns import extra

NEW = 8


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("HuggingFaceTB/SmolLM2-135M", 2e-4),
        extra("openai-community/gpt2", 1e-3),  # its logits reach 300, where floats are 3e-5 apart
        ("EleutherAI/pythia-70m", 6e-2),  # its logits reach 1,000, and transformers' own are 2e-2 from float64's
    ],
)
def test_logits_and_greedy_tokens(name, tolerance):
    import transformers

    text = transformers.AutoTokenizer.from_pretrained(name)(pydoc_data.topics.topics["types"][:6000]).input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    decoder = built(inject(name, dtype=torch.float32)[1])
    cache, tokens = decoder.new_cache(2, 1000 + NEW), [text[:12], text[:1000]]
    steps = [decoder.step(cache, [0, 1], tokens)]
    for _ in range(NEW):
        tokens = [[*own, token] for own, token in zip(tokens, steps[-1].argmax(1).tolist(), strict=True)]
        steps.append(decoder.step(cache, [0, 1], [own[-1:] for own in tokens]))
    assert cache.lengths == (12 + NEW, 1000 + NEW)
    for own, logits in zip(tokens, torch.stack(steps, 1), strict=True):
        with torch.no_grad():
            expected = reference(torch.tensor([own]), logits_to_keep=NEW + 1, use_cache=False).logits[0]
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert own[-NEW:] == expected[:-1].argmax(1).tolist()
