"""Caches, bad arguments, interrupts and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardwise as sw
from tests.infer.cpu_decoder.support import VOCABULARY, built, inject, logits_of, make, sequences

(TEXT,) = sequences(300)


@pytest.fixture(scope="module")
def decoder():
    return built(inject(make("llama"))[1])


@pytest.fixture(scope="module")
def expected():
    return logits_of(make("llama"), TEXT)


def assert_near(logits, expected, tolerance=1e-4):
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)


def test_a_cache_is_cut_and_grown_and_its_stale_content_is_ignored(decoder, expected):
    cache = decoder.new_cache(2, 140)
    cache.pages.fill_(torch.nan)
    decoder.step(cache, [1, 0], [TEXT[:130] + [5] * 10, torch.tensor(TEXT[:7])])
    cache.truncate(1, 130)
    cache.grow(300)
    assert_near(decoder.step(cache, [0, 1], [TEXT[7:8], TEXT[130:]]), expected[[7, 299]])
    cache.truncate(1)
    assert_near(decoder.step(cache, [1], [TEXT[:3]]), expected[2:3])
    assert (cache.lengths, cache.used_bytes) == ((8, 3), 11 * 2 * 2 * 12 * 4)
    assert decoder.step(cache, [], []).shape == (0, VOCABULARY)


def test_memory_is_touched_only_as_it_is_used(decoder):
    psutil = pytest.importorskip("psutil")
    before, cache = psutil.Process().memory_info().rss, decoder.new_cache(2, 1_000_000)
    decoder.step(cache, [0, 1], [TEXT, TEXT])
    assert psutil.Process().memory_info().rss - before < cache.pages.nbytes / 10


@pytest.mark.parametrize(
    ("slots", "tokens", "message"),
    [
        ([0], [[VOCABULARY]], "outside the model's vocabulary"),
        ([0], [[-1]], "outside the model's vocabulary"),
        ([0], [[1.5]], "whole numbers"),
        ([0], [torch.ones(1, 2, dtype=torch.long)], "flat list"),
        ([0], [7], "flat list"),
        ([0], [[]], "at least one token"),
        ([0, 1], [[1], [1] * 9], "capacity of 8"),
        ([2], [[1]], "no slot 2"),
        ([-1], [[1]], "no slot -1"),
        ([0, 0], [[1], [1]], "one sequence for each slot"),
        ([0, 1], [[1]], "one sequence for each slot"),
    ],
)
def test_bad_steps(decoder, slots, tokens, message):
    cache = decoder.new_cache(2, 8)
    with pytest.raises(sw.ShardwiseError, match=message):
        decoder.step(cache, slots, tokens)
    assert cache.lengths == (0, 0)


def test_bad_caches_and_positions(decoder):
    learned = built(inject(make("opt"))[1])
    cache = learned.new_cache(1, 100)
    learned.step(cache, [0], [TEXT[:64]])
    for call, message in [
        (lambda: learned.step(cache, [0], [[1]]), "context of 64"),
        (lambda: decoder.step(cache, [0], [[1]]), "another decoder"),
        (lambda: cache.truncate(0, 65), "holds 64 tokens"),
        (lambda: cache.truncate(0, -1), "at least 0"),
        (lambda: decoder.new_cache(0, 5), "at least 1"),
        (lambda: decoder.new_cache(1, 5, torch.bfloat16), "float32 or"),
        (lambda: cache.grow(10**18), "cannot give"),
    ]:
        with pytest.raises(sw.ShardwiseError, match=message):
            call()


def test_an_interrupt_between_chunks_leaves_the_cache_as_it_was(decoder, expected, monkeypatch):
    cache, run = decoder.new_cache(1, 300), decoder._program.run
    decoder.step(cache, [0], [TEXT[:5]])

    def interrupted(*args):
        run(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(decoder._program, "run", interrupted)
        decoder.step(cache, [0], [[9] * 200])
    assert_near(decoder.step(cache, [0], [TEXT[5:]]), expected[-1:])


def test_a_model_whose_scores_are_too_large_for_fp16_keys_gets_fp32_caches():
    model = make("gpt2")
    model.transformer.h[1].attn.c_attn.bias.data[:40] = 50
    assert built(inject(model, dtype=torch.float16)[1]).new_cache(1, 1).dtype == torch.float32


def test_a_cache_widens_for_keys_that_fp16_cannot_hold():
    model, reference = make("mistral"), make("mistral")
    attention = model.model.layers[1].self_attn
    attention.k_proj.weight.data *= 2.0**20
    attention.q_proj.weight.data /= 2.0**20
    decoder = built(inject(model)[1])
    cache = decoder.new_cache(1, 9, torch.float16)
    assert_near(decoder.step(cache, [0], [TEXT[:9]], all_logits=True), logits_of(reference, TEXT[:9]))
    assert cache.dtype == torch.float32


def test_the_first_layer_widens_alone_and_keeps_what_it_held():
    model, reference = make("mistral"), make("mistral")
    for each in (model, reference):  # only token 3 has feature 0, whose value is beyond fp16
        table, attention = each.model.embed_tokens.weight.data, each.model.layers[0].self_attn
        table[:, 0], table[3, 0], attention.v_proj.weight.data[0, 0] = 0, 1, 1e5
        attention.o_proj.weight.data *= 1e-4
    decoder, text = built(inject(model)[1]), [*(token + (token == 3) for token in TEXT[:140]), 3, 8, 9]
    cache, expected = decoder.new_cache(2, 142, torch.float16), logits_of(reference, text)
    decoder.step(cache, [1], [text[:140]])
    narrow = cache.used_bytes / 140
    assert_near(decoder.step(cache, [1], [text[140:141]]), expected[140:141], 1e-2)
    assert (cache.dtype, cache.used_bytes / 141) == (torch.float16, 1.5 * narrow)
    for change, place in [(lambda: cache.grow(300), 141), (cache.widen, 142)]:
        change()
        assert_near(decoder.step(cache, [1], [[text[place]]]), expected[place : place + 1], 1e-2)


def decode(decoder, prompt=260):
    cache = decoder.new_cache(1, 300, torch.float16)
    steps = [TEXT[:prompt], *([token] for token in TEXT[prompt:270])]
    return torch.cat([decoder.step(cache, [0], [tokens], all_logits=True) for tokens in steps])


def test_logits_depend_neither_on_threads_nor_on_how_tokens_are_grouped(decoder):
    threads, expected = torch.get_num_threads(), decode(decoder, prompt=270)
    try:
        for count in (1, 2, 8):
            torch.set_num_threads(count)
            assert torch.equal(decode(decoder), expected)
    finally:
        torch.set_num_threads(threads)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(logits, expected) for logits in pool.map(decode, [decoder] * 6, range(255, 261)))
