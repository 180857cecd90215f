"""Tensor parallelism: uneven and shared heads, idle ranks, and ranks that are slow, wrong or dead."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.comm.transports.shared_memory import SharedMemory
from tests.infer.cpu_decoder.support import COVERED, assert_decodes_like, built, inject, logits_of, make, sequences
from tests.support.ranks import join_world, run_ranks, started
from tests.support.turns import extra
from tests.support.waiting import wait_until

SHAPES = [
    ("llama", {"max_position_embeddings": 512}, (130, 5, 200)),
    ("gpt_neox", {"num_attention_heads": 2}, (9, 4, 13)),  # a third rank has no head
    ("bloom", {"n_head": 2}, (9, 4, 13)),
    ("llama", {"intermediate_size": 2}, (9, 4, 13)),  # or no part of the MLP
]


def decode(cases):
    for name, changes, lengths in cases:
        assert_decodes_like(built(inject(make(name, **changes))[1]), make(name, **changes), lengths)


@pytest.mark.parametrize(
    ("ranks", "names"), [(2, ("qwen3", "phi3")), (3, ("gpt2", "codegen")), extra(2, COVERED), extra(3, COVERED)]
)
def test_architectures(ranks, names):
    run_ranks(ranks, decode, [*((name, {}, (9, 4, 13)) for name in names), *SHAPES])


def test_without_shared_memory():
    run_ranks(3, decode, SHAPES[:2], transport="gloo")


def sums_left_to_python(taken_over):
    decoder, (text,), calls = built(inject(make("llama"))[1]), sequences(5), []
    run, finish = decoder._program.run, SharedMemory.finish_sum
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SharedMemory, "finish_sum", lambda *args: taken_over.touch() or calls.append(finish(*args)))
        if dist.get_rank() == 1:
            patch.setattr(decoder._program, "run", lambda *args: wait_until(taken_over.exists) or run(*args))
        logits = decoder.step(decoder.new_cache(1, 5), [0], [text], all_logits=True)
    torch.testing.assert_close(logits, logits_of(make("llama"), text), atol=1e-4, rtol=0)
    return len(calls)


def test_python_takes_over_a_sum_only_while_a_rank_is_late(tmp_path):
    waiting, late = run_ranks(2, sums_left_to_python, tmp_path / "taken over")
    assert waiting >= 1
    assert late < 5  # the step has five


def disagree():
    engine, current = inject(make("llama"))
    decoder, rank = built(current), dist.get_rank()
    cache = decoder.new_cache(1, 8)
    with pytest.raises(sw.UsageError, match="different tokens"):
        decoder.step(cache, [0], [[1, 2 + rank]])
    with pytest.raises(sw.ShardwiseError, match="outside the model's vocabulary"):
        decoder.step(cache, [0], [[1, 1000 * rank]])
    assert cache.lengths == (0,)
    assert_decodes_like(decoder, make("llama"))
    if rank == 1:
        engine.module.model.norm.register_forward_hook(lambda *_: None)
    assert current.get() == "model.norm has a forward hook"


def test_ranks_that_disagree_all_hear_of_it():
    run_ranks(2, disagree)


def overflow_on_one_rank():
    models = [make("llama"), make("llama")]
    for model in models:
        attention = model.model.layers[0].self_attn
        attention.v_proj.bias.data[-1] = 1e5
        attention.o_proj.weight.data[:, -12:] *= 1e-5
    assert_decodes_like(built(inject(models[0])[1]), models[1], dtype=torch.float16)


def test_all_ranks_widen_their_caches_together():
    run_ranks(2, overflow_on_one_rank)


def step_beside_a_dying_rank(rank, folder):
    join_world(rank, 2, folder)
    decoder = built(inject(make("megatron-gpt"))[1])
    if rank == 1:
        decoder._program.run = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(sw.RankError, match="rank 1 exited or was killed"):
        decoder.step(decoder.new_cache(1, 2), [0], [[1, 2]])
    os._exit(0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_rank_that_dies_in_a_step_is_named(tmp_path):
    with started(step_beside_a_dying_rank, [(rank, tmp_path) for rank in range(2)]) as ranks:
        ranks[0].join()
        assert ranks[0].exitcode == 0
