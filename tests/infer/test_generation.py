"""Transformers' `generate` on a split model, against the same call on the plain one."""

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from tests.infer.serving import assert_same_logits, build, prompts, serve
from tests.support.ranks import run_ranks

LENGTH = {"max_new_tokens": 12, "min_new_tokens": 12}


def three_and_nine_tokens(left):
    return {key: rows[[6, 0]] for key, rows in prompts(rows=7, length=9, left=left).items()}


def padding(name):
    engine, reference = serve(build(name)), build(name)
    for left in (False, True):
        assert_same_logits(engine, reference, batch := three_and_nine_tokens(left))
    assert torch.equal(engine.generate(**batch, **LENGTH), reference.generate(**batch, **LENGTH))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "codegen", "gpt_neox", "gemma"])
def test_padding_changes_no_answer(name):
    run_ranks(2, padding, name)


def same_as_transformers(name, options):
    options = {**prompts(), **LENGTH, "return_dict_in_generate": True, "output_scores": True, **options}
    ours, expected = serve(build(name)).generate(**options), build(name).generate(**options)
    assert torch.equal(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.get("sequences_scores"), expected.get("sequences_scores"))


@pytest.mark.parametrize(
    ("name", "ranks", "options"),
    [
        ("llama", 2, {"num_beams": 3, "num_return_sequences": 2}),
        ("t5", 2, {"num_beams": 3}),
        ("gemma", 3, {"num_beams": 3}),
        ("llama", 2, {"cache_implementation": "static"}),
        ("llama", 2, {"cache_implementation": "static", "prefill_chunk_size": 3}),
        ("llama", 1, {"cache_implementation": "static"}),
        ("llama", 2, {"use_cache": False}),
    ],
    ids=str,
)
def test_beams_and_caches(name, ranks, options):
    run_ranks(ranks, same_as_transformers, name, options)


def draft():
    with torch.random.fork_rng():
        return build(num_hidden_layers=1)


def sampling():
    engine, reference, options = serve(build()), build(), {**prompts(), **LENGTH, "do_sample": True, "top_k": 0}
    torch.manual_seed(0)
    expected = reference.generate(**options)
    torch.manual_seed(dist.get_rank())
    assert torch.equal(engine.module.generate(**options), expected)
    assert not torch.equal(engine.module.generate(**options), expected)
    options |= {**prompts(rows=1), "min_new_tokens": None}
    torch.manual_seed(0)
    expected = reference.generate(**options, assistant_model=draft())
    torch.manual_seed(dist.get_rank())
    assert torch.equal(engine.generate(**options, assistant_model=draft()), expected)


def test_ranks_with_different_seeds_sample_what_rank_0_would():
    run_ranks(2, sampling)


class Streamer:
    def __init__(self, fails_at=None):
        self.tokens, self.fails_at, self.ended = [], fails_at, False

    def put(self, tokens):
        if len(self.tokens) == self.fails_at:
            raise BrokenPipeError("the reader has left")
        self.tokens += tokens.flatten().tolist()

    def end(self):
        self.put(torch.empty(0))
        self.ended = True


def one_rank_differs():
    engine, rank, prompt = serve(build()), dist.get_rank(), prompts(rows=1)["input_ids"]
    expected = build().generate(prompt, **LENGTH)
    for model in (engine, engine.module):
        assert torch.equal(model.generate(prompt, **LENGTH, max_time=[1e6, 0.0][rank]), expected[:, :8])
    assert engine.generate(prompt, **LENGTH, max_time=[1e6, 0.0][rank], num_beams=2).shape == (1, 8)
    streamer = Streamer()
    assert torch.equal(engine.generate(prompt, **LENGTH, streamer=[streamer, None][rank]), expected)
    assert streamer.tokens == [expected[0].tolist(), []][rank]
    for fails_at in (0, 9, 19):  # before the first pass, between two, and after the last
        streamer = Streamer([fails_at, None][rank])
        with pytest.raises([BrokenPipeError, sw.RankError][rank], match="the reader has left"):
            engine.generate(prompt, **LENGTH, streamer=streamer)
        assert streamer.ended == (rank == 1)
    with pytest.raises(sw.UsageError, match="different tokens"):
        engine.generate(prompt, **LENGTH, suppress_tokens=[[0], [expected[0, 7].item()]][rank])
    with pytest.raises(sw.UsageError, match="different inputs"):
        engine.generate(prompt.roll(rank), **LENGTH)
    with pytest.raises(sw.RankError, match="different calls"):
        [engine, engine.generate][rank](prompt)
    with pytest.raises(ValueError, match="no_such_option"):
        engine.generate(prompt, no_such_option=1)
    with pytest.raises(sw.ConfigError, match="paged"):
        engine.generate(prompt, cache_implementation="paged")
    assert torch.equal(engine.generate(prompt, **LENGTH), expected)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_a_clock_a_streamer_or_a_failure_on_one_rank_leaves_the_group_in_step(transport):
    run_ranks(2, one_rank_differs, transport=transport)


def replicas():
    engine, reference = sw.init_inference(build(), tensor_parallel={"tp_size": 2}), build()
    assert (engine.data_rank, engine.tensor_rank) == divmod(dist.get_rank(), 2)
    if engine.data_rank == 1:
        with pytest.raises(ValueError, match="no_such_option"):
            engine.generate(**prompts(), no_such_option=1)
    for request in range(1 + 2 * engine.data_rank):
        batch = prompts(rows=1 + engine.data_rank, length=4 + request)
        assert_same_logits(engine, reference, batch)
        options = {**batch, "max_new_tokens": 2 + engine.data_rank}
        assert torch.equal(engine.generate(**options, synced_gpus=True), reference.generate(**options))


def test_each_group_serves_its_own_requests():
    run_ranks(4, replicas)


def test_settings_reach_the_model_through_the_engine():
    from transformers import GenerationConfig

    engine = sw.init_inference(build())
    engine.generation_config = GenerationConfig(max_new_tokens=3, min_new_tokens=3, pad_token_id=0, eos_token_id=2)
    assert engine.generate(**prompts()).shape == (3, 10)
