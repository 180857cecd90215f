"""State sharded within groups of ranks, and replicated across the groups."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import pytest
import torch

import shardwise as sw
from shardwise.checkpoint.native.reader import NativeCheckpoint
from shardwise.comm import get_mesh, replicas
from shardwise.layout import REPLICA, SHARD, Cut, Part
from tests.comm.simulated import run_on_hosts
from tests.support import models
from tests.support.layouts import layout_of
from tests.support.ranks import run_ranks
from tests.support.training import SGD, Run, assert_equal, assert_identical, describe_engine, rows_of
from tests.train.test_failure_cases import VECTORS, Routed, follow

rarer = partial(pytest.param, marks=pytest.mark.exhaustive)


@dataclass
class Hybrid(Run):
    shard_size: int = 2
    zero: dict | None = None

    def engine(self, stage, model=None, **options):
        self.config = {"zero_optimization": {"stage": stage, "mics_shard_size": self.shard_size, **(self.zero or {})}}
        engine = super().engine(stage, model, **options)
        assert engine.zero.mesh.transport(SHARD).size == min(self.shard_size, engine.data_size)
        return engine


def random_routes(seed):
    torch.manual_seed(seed)
    return partial(follow, [[torch.randint(5, (torch.randint(5, ()),)).tolist() for _ in range(4)] for _ in range(3)])


@pytest.mark.parametrize("shard_size", [1, 2, 3, 6])
@pytest.mark.parametrize("sharded", [True, False])
def test_every_group_holds_a_tensor_and_only_one_copy_is_primary(shard_size, sharded):
    layout = layout_of((7, 4), 6, sharded, 2, Cut(1, (Part(4),)), 6 // shard_size)
    held, primary = torch.zeros(7, 4), torch.zeros(7, 4)
    for piece in (piece for rank in range(layout.mesh.ranks) for piece in layout.pieces(rank)):
        held[piece.logical.slices] += 1
        primary[piece.logical.slices] += piece.primary
    assert held.unique().tolist() == [6 // shard_size if sharded else 6]
    assert primary.unique().tolist() == [1]


@pytest.mark.parametrize("stage", [0, rarer(1), rarer(2), 3])
@pytest.mark.parametrize("transport", ["shm", rarer("gloo")])
def test_ranks_that_take_different_paths_train_as_one_process_does(stage, transport):
    """With clipping and accumulation, and heads that a whole group leaves unused."""
    run = Hybrid(Routed, VECTORS, compute_loss=random_routes(stage), in_turn=True, accumulation=2, clipping=0.1)
    run.check(4, stage, transport)


@pytest.mark.parametrize(("stage", "hosts"), [(3, "aabb"), rarer(2, "aabb"), rarer(3, "abbb")])
@pytest.mark.parametrize("shard_size", [1, 2])
def test_on_several_hosts(stage, hosts, shard_size):
    run = Hybrid(Routed, VECTORS, SGD, compute_loss=random_routes(9), in_turn=True, shard_size=shard_size)
    first, *others = run_on_hosts(hosts, run.train, stage)
    assert_equal(first, run.reference(4))
    assert_identical(others, [first] * 3)


@pytest.mark.parametrize(("world", "shard_size", "stage"), [(4, 1, 3), rarer(4, 1, 0), rarer(8, 2, 2), rarer(8, 2, 3)])
def test_with_tensor_parallelism(world, shard_size, stage):
    batches = models.batches(models.token_batch)
    Hybrid(models.llama, batches, clipping=0.5, tensor_size=2, shard_size=shard_size).check(world, stage)


@pytest.mark.parametrize("device", ["cpu", rarer("nvme")])
def test_with_offload(device, tmp_path):
    block = {"device": device} | ({"nvme_path": str(tmp_path)} if device == "nvme" else {})
    zero = {"offload_optimizer": block, "offload_param": block}
    Hybrid(Routed, VECTORS, compute_loss=random_routes(5), in_turn=True, accumulation=2, zero=zero).check(4, 3)


def look_between_micro_batches(stage):
    """Each look sums the groups. In the second micro-batch only the last group uses head 1, and nobody head 2."""
    run = Hybrid(Routed, VECTORS, SGD)
    engine, plain = run.engine(stage), models.seeded(Routed)
    for turn, routes in enumerate([[[0, 1, 2]] * 4, [[0], [0], [], [1]], [[3], [], [], [4]]]):
        for rank, route in enumerate(routes):
            (plain(**rows_of(VECTORS[turn], rank, 4), route=route) / 4).backward()
        engine.backward(engine(**rows_of(VECTORS[turn], engine.data_rank, 4), route=routes[engine.data_rank]))
        with patch.object(replicas, "_BUCKET_BYTES", 20):
            for ours, theirs in zip(engine.module.parameters(), plain.parameters(), strict=True):
                assert_equal(sw.utils.safe_get_full_grad(ours), theirs.grad)
        sw.utils.safe_set_full_grad(engine.module.trunk.bias, plain.trunk.bias.grad.fill_(turn))


@pytest.mark.parametrize("stage", [0, 3])
def test_a_gradient_that_is_read_or_set_early_counts_once(stage):
    run_ranks(4, look_between_micro_batches, stage)


def calls_between_groups(depth):
    Run(models.llama, models.batches(models.token_batch), tensor_size=4).engine(0)  # gone, though its group is wider

    def make_model():
        model = models.MLP()
        model.layers.extend(torch.nn.Linear(3, 3) for _ in range(depth))
        return model

    run = Hybrid(make_model, VECTORS, accumulation=3)
    engine = run.engine(3)
    with ExitStack() as stack:
        watched = (engine.zero.mesh.transport(REPLICA), "all_reduce"), (get_mesh()._job.host, "exchange")
        spies = [stack.enter_context(patch.object(*each, wraps=getattr(*each))) for each in watched]
        run.step(engine, 0)
    return [spy.call_count for spy in spies]


def test_gradients_cross_groups_once_an_update_and_a_gather_never_does():
    (shallow, *_), (deep, *_) = (run_ranks(4, calls_between_groups, depth) for depth in (0, 5))
    assert shallow == deep
    assert deep[0] == 1


def resume_and_save(run, stage, folder):
    engine = run.engine(stage)
    engine.load_checkpoint(folder)
    norm = run.step(engine, engine.global_steps)
    engine.save_checkpoint(folder)
    return describe_engine(engine, [norm])


@pytest.mark.parametrize("stage", [rarer(0), 3])
def test_a_checkpoint_holds_the_replicas_once_and_loads_on_any_mesh(stage, tmp_path):
    batches, norms = models.batches(models.vector_batch, steps=4), []
    for world, shard_size in [(4, 2), (3, 3), (4, 1), (4, 2)]:
        result, *_ = run_ranks(
            world, resume_and_save, Hybrid(models.MLP, batches, shard_size=shard_size), stage, tmp_path
        )
        norms.append(result["norms"])
    assert_equal(result | {"norms": torch.cat(norms)}, Run(models.MLP, batches).reference())
    with NativeCheckpoint(tmp_path / "global_step4") as checkpoint:
        checkpoint.verify()
    files = sorted(tmp_path.glob("global_step4/rank-*"))
    assert [b"weight/layers.0.weight@" in file.read_bytes() for file in files] == [True, True, False, False]


def fail_in_one_group():
    run = Hybrid(models.MLP, VECTORS)
    engine = run.engine(3)

    def work():
        with get_mesh().together("a pass"):
            if engine.global_rank == 3:
                raise sw.DataError("bad batch")
            engine(**VECTORS[0])

    with pytest.raises(sw.DataError, match="On rank 3: bad batch"):
        work()


def test_a_failure_in_one_group_reaches_the_others():
    run_ranks(4, fail_in_one_group)


def train_beside_a_plain_engine():
    runs = [
        Hybrid(Routed, VECTORS, compute_loss=random_routes(seed), shard_size=size) for seed, size in enumerate((2, 4))
    ]
    engines = [run.engine(3) for run in runs]
    for step, batch in enumerate(VECTORS):
        rank = engines[0].data_rank
        pairs = list(zip(runs, engines, strict=True))[:: 1 if rank % 3 else -1]
        engines[0].backward(
            sum(run.compute_loss(each.module, rows_of(batch, rank, 4), step, rank) for run, each in pairs)
        )
        for engine in engines:
            engine.step()
    return [describe_engine(engine)["weights"] for engine in engines]


def test_an_engine_with_groups_beside_one_without():
    runs = [Run(Routed, VECTORS, compute_loss=random_routes(seed), in_turn=True) for seed in (0, 1)]
    for result in run_ranks(4, train_beside_a_plain_engine):
        assert_equal(result, [run.reference(4)["weights"] for run in runs])
