"""The ranks agree once a block, and uneven work or a parting of ways still ends."""

import multiprocessing.connection
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers

import shardwise as sw
from shardwise.comm import partners
from shardwise.comm.lockstep import Lockstep
from tests.parallel.test_tensor_parallel import BATCHES, run
from tests.support import models
from tests.support.ranks import join_world, run_ranks, started
from tests.support.transports import use_transport


def llama(layers):
    config = models.llama().config
    config.num_hidden_layers = layers
    return transformers.LlamaForCausalLM(config)


def exchanges_in_a_step(layers, stage, recompute):
    training = run(partial(llama, layers))
    engine = training.engine(stage)
    if recompute:
        engine.module.gradient_checkpointing_enable({"use_reentrant": False})
    training.step(engine, 0)  # from which it learns what to prefetch
    with patch.object(Lockstep, "_exchange", autospec=True, side_effect=Lockstep._exchange) as spy:
        training.step(engine, 1)
    return spy.call_count / engine.gradient_accumulation_steps()


@pytest.mark.parametrize(
    ("stage", "transport", "recompute"),
    [(3, "shm", False), (3, "deferred", False), (3, "shm", True), (2, "shm", False)],
)
def test_a_block_costs_at_most_three_host_exchanges(stage, transport, recompute):
    few, many = (run_ranks(4, exchanges_in_a_step, layers, stage, recompute, transport=transport) for layers in (5, 8))
    assert all(0 < (more - fewer) / 3 <= 3 for fewer, more in zip(few, many, strict=True)), (few, many)


def meddle(engine, how):
    """On one rank of a tensor-parallel group, whose buffers and requests then differ from its partner's."""
    layers, seen = engine.module.model.layers, []

    def read(*_):
        seen.append(layers[0].mlp.up_proj.weight.detach().norm() + layers[3].input_layernorm.weight.detach().sum())

    if how == "views":
        seen += [layer.input_layernorm.weight.detach()[:2] for layer in layers[::2]]
    elif how == "forward hook":
        layers[1].mlp.act_fn.register_forward_hook(read)
    elif how == "gradient hook":
        layers[2].input_layernorm.weight.register_hook(read)
    elif how == "hook outside":
        engine.module.model.norm.register_forward_pre_hook(read)
        engine.module.model.embed_tokens.register_forward_hook(lambda *call: call[-1].register_hook(read) and None)
    return seen


def norms_with(how):
    training = run(partial(llama, 4))
    engine, norms = training.engine(3), []
    seen = meddle(engine, how) if engine.global_rank == 1 else None
    for step in range(3):
        if how == "evaluations" and engine.data_rank == step % 2:
            with torch.no_grad():
                engine(**BATCHES[0])
        norms.append(training.step(engine, step))
    assert seen is None or bool(seen) == (how not in (None, "evaluations"))
    return norms


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_what_only_some_ranks_do_changes_nothing(transport):
    expected = run_ranks(4, norms_with, None, transport=transport)
    for how in "views", "forward hook", "gradient hook", "hook outside", "evaluations":
        assert run_ranks(4, norms_with, how, transport=transport) == expected, how


class Moody(torch.nn.SiLU):
    mood = None

    def forward(self, x):
        if self.mood == "raises":
            raise MemoryError("no room")
        return super().forward(x)


def fails_everywhere():
    training = run(partial(llama, 3))
    engine = training.engine(3)
    engine.module.model.layers[1].mlp.act_fn = moody = Moody()
    moody.mood = "raises"
    with pytest.raises(MemoryError):
        engine(**BATCHES[0])
    moody.mood = None
    assert training.step(engine, 0) == training.step(training.engine(3), 0)


def test_after_an_error_that_all_ranks_have_in_a_block_they_go_on():
    run_ranks(4, fails_everywhere)


def part_ways(rank, folder, transport, pipe):
    join_world(rank, 2, folder)
    use_transport(transport)
    partners.WATCH_SECONDS = 0.2
    engine = run(partial(llama, 3)).engine(3)
    engine.module.model.layers[1].mlp.act_fn = moody = Moody()
    moody.mood = "raises" if rank == 1 else None
    with patch.object(partners.logger, "error", lambda _, error, **__: pipe.send(str(error))):
        try:
            try:
                engine(**BATCHES[0])
            except MemoryError:  # as a script does that skips a batch
                engine(**BATCHES[1])
        except sw.RankError as error:
            pipe.send(str(error))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_ranks_that_part_ways_inside_a_block_end_the_job_and_are_named(transport, tmp_path):
    pipes = [multiprocessing.connection.Pipe() for _ in range(2)]
    with started(part_ways, [(rank, tmp_path, transport, theirs) for rank, (_, theirs) in enumerate(pipes)]) as ranks:
        for ours, _ in pipes:
            assert ours.poll(120)
            message = ours.recv()
            assert "Rank 1 and rank 0 took different paths inside a block" in message
            assert "Rank 1 left it with MemoryError: no room" in message
        for process in ranks:
            process.join(120)
            assert process.exitcode is not None
