"""Models of several tensor-parallel sizes in one job."""

import gc

import pytest

import shardwise as sw
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, describe_engine

BATCHES = models.batches(models.token_batch, steps=2)


def make_run(size):
    return Run(models.llama, BATCHES, tensor_size=size)


def serve(size):
    return sw.init_inference(models.seeded(models.llama), tensor_parallel={"tp_size": size})


def two_beside_three():
    gc.disable()  # what is refused must not depend on the collector
    try:
        run, model = make_run(2), models.seeded(models.llama)
        first = run.engine(3)
        norms = [run.step(first, 0)]
        for set_up in (lambda: make_run(3).engine(3, model), lambda: serve(3)):
            with pytest.raises(sw.ConfigError, match="groups of 2 still exists, and one of 3 cannot"):
                set_up()
        with pytest.raises(sw.RankError, match="different calls"):
            first(**BATCHES[0]) if first.global_rank == 2 else first.barrier()
        trained = [describe_engine(first, [*norms, run.step(first, 1)])]

        kept = first.module if first.global_rank == 4 else None
        del first
        with pytest.raises(sw.ConfigError, match="on every rank"):
            serve(3)
        del kept
        server = serve(3)
        with pytest.raises(sw.ConfigError, match="groups of 3 still exists"):
            run.engine(3)
        del server
        second = make_run(3).engine(3, model)
        return [*trained, describe_engine(second, [run.step(second, step) for step in range(2)])]
    finally:
        gc.enable()


def test_sizes_that_do_not_divide_each_other_are_refused_together_and_work_in_turn():
    for result in run_ranks(6, two_beside_three):
        assert_equal(result, [make_run(1).reference()] * 2)
