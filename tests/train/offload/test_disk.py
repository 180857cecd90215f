"""The scratch files: a full or failing disk, their lifetime, and the memory that is left in use."""

import ctypes
import errno
import gc
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from itertools import accumulate, pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise.errors import CheckpointError, ConfigError, ShardwiseError
from shardwise.storage import scratch
from shardwise.storage.scratch import BLOCK, ScratchFile
from shardwise.train.offload import swapper
from tests.support.models import seeded
from tests.support.ranks import RankFailure, context, run_ranks
from tests.support.training import ADAMW, SGD, describe_engine
from tests.train.offload.support import assert_same, engine_in, streaming, zero_block
from tests.train.offload.test_results import Odd, exhaustive, odd_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


def open_files_in(folder, pid="self"):
    links = [link for link in Path(f"/proc/{pid}/fd").iterdir() if link.is_symlink()]
    return [link for link in links if str(link.readlink()).startswith(f"{folder}/")]


@contextmanager
def files_end_at(size):
    """A real refusal from the system, for reserving and for writing alike."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def on_last_rank(manager):
    return manager if dist.get_rank() == dist.get_world_size() - 1 else nullcontext()


def start_on_a_full_disk(folder):
    run, model = odd_run(), seeded(Odd)
    with pytest.raises(ShardwiseError, match=r"rank 1: Cannot reserve .* MB .*nvme_path") as failure:  # noqa: SIM117
        with on_last_rank(files_end_at(100_000)):
            engine_in("disk", run, 3, folder, model)
    assert not open_files_in(folder), failure  # which is still held
    assert_same(model.state_dict(), seeded(Odd).state_dict())
    run.step(engine_in("disk", run, 3, folder, model), 0)


def test_a_full_disk_is_found_before_the_model_is_touched(tmp_path):
    run_ranks(2, start_on_a_full_disk, tmp_path)


def test_more_than_the_disk_holds_is_refused_without_filling_it(tmp_path):
    with pytest.raises(ShardwiseError, match="No space left"):
        ScratchFile(tmp_path).reserve(1 << 60)


def start_in_a_file(path):
    with pytest.raises(ConfigError, match=r"Cannot make a file in .*nvme_path"):
        engine_in("disk", odd_run(), 3, path)


def test_a_path_that_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    run_ranks(2, start_in_a_file, tmp_path / "file")


def failing_reads():
    return patch.object(os, "preadv", side_effect=OSError(errno.EIO, os.strerror(errno.EIO)))


def fail_midway(fault, make_optimizer, folder):
    run = odd_run(make_optimizer=make_optimizer)
    with streaming("disk"):
        engine = engine_in("disk", run, 3, folder / "scratch")
        run.step(engine, 0)
        engine.save_checkpoint(folder / "run")
        expected = describe_engine(engine)
        with on_last_rank(files_end_at(BLOCK)) if fault == "gradients" else nullcontext():
            engine.backward(engine(**run.batches[1]))
            engine.barrier()
            with (
                pytest.raises(ShardwiseError, match=r"rank 1: Cannot (read|write) the offloaded state in .*scratch"),
                on_last_rank(failing_reads() if fault == "reads" else files_end_at(BLOCK)),
            ):
                engine.step()
        engine.zero_grad()
        with pytest.raises(ShardwiseError, match="offloaded state"):  # half of the weights may have been updated
            engine.save_checkpoint(folder / "run")
        engine = engine_in("disk", run, 3, folder / "scratch")
        engine.load_checkpoint(folder / "run")
        assert_same(describe_engine(engine), expected)


@pytest.mark.parametrize("make_optimizer", [ADAMW, exhaustive(SGD)])
@pytest.mark.parametrize("fault", ["gradients", "reads", "writes"])
def test_a_failing_disk_stops_all_ranks_and_spares_the_checkpoint(fault, make_optimizer, tmp_path):
    run_ranks(2, fail_midway, fault, make_optimizer, tmp_path)


def fill_the_disk_with_new_state(folder):
    run = odd_run(make_optimizer=SGD)
    with streaming("optimizer on disk"):
        engine = engine_in("optimizer on disk", run, 2, folder / "scratch")
        engine.save_checkpoint(folder / "run")
        engine.backward(engine(**run.batches[0]))
        full = patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        with pytest.raises(ShardwiseError, match=r"rank 1: Cannot reserve .* No space left"), on_last_rank(full):
            engine.step()
        engine.zero_grad()
        with pytest.raises(ShardwiseError, match="stopped halfway"):
            engine.save_checkpoint(folder / "run")
        engine = engine_in("optimizer on disk", run, 2, folder / "scratch")
        engine.load_checkpoint(folder / "run")
        assert_same(describe_engine(engine)["weights"], dict(seeded(Odd).named_parameters()))


def test_half_an_update_is_never_saved(tmp_path):
    run_ranks(2, fill_the_disk_with_new_state, tmp_path)


def test_the_file_grows_after_its_folder_has_gone(tmp_path):
    file = ScratchFile(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    file.reserve(BLOCK)
    assert file.size == BLOCK


def fail_outside_a_step(folder):
    run = odd_run()
    engine = engine_in("disk", run, 3, folder / "scratch")
    run.step(engine, 0)
    engine.save_checkpoint(folder / "run")
    with failing_reads(), pytest.raises(CheckpointError, match="Input/output error"):
        engine.save_checkpoint(folder / "run")
    with pytest.raises(ShardwiseError, match="Input/output error"):
        engine(**run.batches[0])
    assert run.engine(3).load_checkpoint(folder / "run")[0]


def test_a_failed_read_is_never_taken_for_weights(tmp_path):
    run_ranks(1, fail_outside_a_step, tmp_path)


def fail_in_a_pass(folder):
    """Only the healthy rank raises, so that its error is the one that the test sees."""
    run = odd_run()
    engine = engine_in("disk", run, 3, folder)
    if dist.get_rank() == 0:
        engine(**run.batches[0])
    with failing_reads(), pytest.raises(ShardwiseError, match="Input/output error"):
        engine(**run.batches[0])


@pytest.mark.exhaustive
def test_a_rank_that_cannot_read_its_weights_does_not_leave_the_others_waiting(tmp_path):
    with pytest.raises(RankFailure, match=r"RankError.*rank 1 .*Cannot read the offloaded state"):
        run_ranks(2, fail_in_a_pass, tmp_path)


def share_a_folder(folder):
    run = odd_run()
    engines = [engine_in("disk", run, 3, folder, seeded(Odd, seed=seed)) for seed in (0, 1)]
    plain = run.engine(3)
    for engine in (*engines, plain):
        run.step(engine, 0)
    assert_same(describe_engine(engines[0]), describe_engine(plain))
    assert len(open_files_in(folder)) == 6
    assert not list(folder.iterdir())
    del engines, engine
    gc.collect()
    assert not open_files_in(folder)


def test_engines_share_a_folder_and_leave_nothing_in_it(tmp_path):
    run_ranks(2, share_a_folder, tmp_path)


def train_and_die(folder):
    run = odd_run()
    run.step(engine_in("disk", run, 3, folder), 0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_job_leaves_no_file(tmp_path):
    process = context.Process(target=train_and_die, args=(tmp_path,))
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_a_save_in_the_background_outlives_the_script(tmp_path):
    script = (
        "import sys; from tests.train.offload.test_disk import *; run = odd_run(); "
        "engine = engine_in('disk', run, 3, sys.argv[1]); run.step(engine, 0); "
        "engine.save_checkpoint(sys.argv[1], asynchronous=True)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=200, cwd=Path(__file__).parents[3])
    assert (tmp_path / "latest").exists()


def cached_bytes(link):
    with open(link, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages, start = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))(), ctypes.c_char.from_buffer(mapped)
        assert ctypes.CDLL(None).mincore(ctypes.byref(start), ctypes.c_size_t(len(mapped)), pages) == 0
        del start
    return sum(page & 1 for page in pages) * mmap.PAGESIZE


@pytest.mark.parametrize("direct", [True, False])
def test_nothing_stays_in_the_page_cache(direct, tmp_path):
    file, size = ScratchFile(tmp_path), 1 << 20
    if file.in_memory:
        pytest.skip("the temporary folder is in memory")
    file.reserve(2 * size)
    written, read = (memoryview(mmap.mmap(-1, size + 1))[not direct :][:size] for _ in range(2))  # odd: refused
    written[:] = os.urandom(size)
    file.write([(BLOCK, written)])
    file.read([(BLOCK, read)])
    assert read == written
    assert cached_bytes(*open_files_in(tmp_path)) == 0


@pytest.mark.parametrize("most_bytes", [3 * BLOCK, 1 << 30], ids=["short calls", "many parts"])
def test_parts_land_in_place_however_the_calls_are_cut(most_bytes, tmp_path):
    dice, file, real_write = random.Random(0), ScratchFile(tmp_path), os.pwritev
    starts = list(accumulate((BLOCK * dice.choice([1, 1, 1, 2, 5]) for _ in range(1300)), initial=0))
    file.reserve(starts[-1])
    source, read = (memoryview(mmap.mmap(-1, starts[-1])) for _ in range(2))
    source[:] = dice.randbytes(len(source))
    parts = [(start, source[start:stop]) for start, stop in pairwise(starts)]
    parts.pop(7)[1][:] = bytes(starts[8] - starts[7])  # never written
    dice.shuffle(parts)

    def write_less(descriptor, memories, offset):
        return min(real_write(descriptor, memories, offset), BLOCK * dice.choice([2, 700]))

    with patch.object(scratch, "_LONGEST_CALL", most_bytes), patch.object(os, "pwritev", write_less):
        file.write(parts)
    file.read([(0, read)])
    assert read == source


def resident(key):
    return next(int(line.split()[1]) << 10 for line in Path("/proc/self/status").open() if line.startswith(key))


def whole_life(width, optimizer, folder):
    with sw.OnDevice(dtype=torch.float32):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(32)))
    config = {"train_batch_size": 1, "zero_optimization": zero_block(3, "disk", folder), "optimizer": optimizer}
    engine = sw.initialize(model=model, config=config)[0]
    engine.backward(engine(torch.randn(1, width)).sum())
    engine.step()
    engine.save_checkpoint(folder / str(width), asynchronous=True)
    engine.load_checkpoint(folder / str(width))


def growth_of_memory(optimizer, folder):
    with patch.multiple(swapper, BATCH_BYTES=1 << 20, AHEAD_BYTES=1 << 20, BEHIND_BYTES=1 << 20):
        whole_life(2, optimizer, folder)  # which loads the code
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        whole_life(512, optimizer, folder)
    return resident("VmHWM") - before


@pytest.mark.parametrize("optimizer", [{"type": "AdamW"}, exhaustive({"type": "Lion"})])
def test_memory_stays_below_the_weights_alone(optimizer, tmp_path):
    """From initializing to resuming. The state is four times the weights."""
    assert run_ranks(1, growth_of_memory, optimizer, tmp_path)[0] < 32 * 4 * 512**2
