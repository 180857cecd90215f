"""One rank of one contender of `checkpoint.py`. It runs in shardwise's environment or in the peers'."""

import json
import os
import shutil
import sys
import time
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import report
from benchmarks.training.train_rank import (
    ADAMW,
    build_fsdp2,
    build_shardwise,
    engine_config,
    engine_step,
    fsdp2_step,
    loss_of,
    whole_model,
)

TAG = "saved"
KINDS = ("weight", "exp_avg", "exp_avg_sq")
TOKENS = torch.arange(20, 28).view(1, -1)  # the same on every rank, so that the loss does not depend on their number


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def prepare_cache(folder, cache):
    """Takes a folder's files out of the page cache, or puts them all in."""
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb", buffering=0) as file:
            if cache == "cold":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while cache == "warm" and file.read(1 << 24):
                pass


class Engine:
    """What shardwise and DeepSpeed have in common."""

    def step(self):
        engine_step(self.model)(TOKENS)

    def load(self, folder):
        path, _ = self.model.load_checkpoint(str(folder))
        assert path is not None

    def parameters(self):
        return dict(self.model.module.named_parameters())

    def whole(self, param, kind):
        if kind == "weight":
            return self.utils.safe_get_full_fp32_param(param)
        return self.utils.safe_get_full_optimizer_state(param, kind)


class Shardwise(Engine):
    def __init__(self, job):
        import shardwise

        self.model, self.utils = build_shardwise(job), shardwise.utils

    def save(self, folder):
        self.model.save_checkpoint(folder, TAG)

    def save_in_background(self, folder):
        self.model.save_checkpoint(folder, TAG, asynchronous=True)
        return self.model.wait_for_checkpoint


class DeepSpeed(Engine):
    save_in_background = None

    def __init__(self, job):
        import deepspeed

        model, self.utils = whole_model(job), deepspeed.utils
        config = engine_config(job) | {"checkpoint": {"load_universal": job["action"] == "load"}}
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def save(self, folder):
        self.model.save_checkpoint(str(folder), TAG)
        for path in (folder / TAG).glob(f"*_pp_rank_{dist.get_rank()}_*"):
            sync(path)
        for path in (folder / "latest", folder / TAG, folder) if dist.get_rank() == 0 else ():
            sync(path)


class Torch:
    """`torch.distributed.checkpoint` on FSDP2. Its writer syncs every file by default."""

    def __init__(self, job):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint import staging, state_dict

        self.model, self.optimizer = build_fsdp2(job)
        self.dcp, self.states, self.state = checkpoint, state_dict, None
        # A stager that is kept reuses its buffers, which is the quickest that `async_save` gets without a GPU.
        off = dict.fromkeys(("use_pinned_memory", "use_shared_memory", "use_async_staging"), False)
        self.stager = staging.DefaultStager(staging.StagingOptions(use_non_blocking_copy=False, **off))
        self.group = dist.new_group(backend="gloo")  # its thread must not share one with the timer's barriers

    def step(self):
        fsdp2_step(self.model, self.optimizer)(TOKENS)
        self.state = self.collect()  # views of the live state, so the saves are not charged for it

    def collect(self):
        return dict(zip(("model", "optimizer"), self.states.get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder):
        self.dcp.save(self.state, checkpoint_id=folder)

    def save_in_background(self, folder):
        options = {"checkpoint_id": folder, "process_group": self.group, "async_stager": self.stager}
        return self.dcp.async_save(self.state, **options).result

    def load(self, folder):
        state = self.collect()
        inner = timed(self.dcp.load, state, checkpoint_id=folder)
        self.states.set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        report(load_call=inner)

    def parameters(self):
        return dict(self.model.named_parameters())

    def whole(self, param, kind):
        return (param if kind == "weight" else self.optimizer.state[param][kind]).full_tensor()


def slowest(seconds):
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def timed(function, *arguments, **options):
    dist.barrier()
    start = time.perf_counter()
    function(*arguments, **options)
    return slowest(time.perf_counter() - start)


def clear(folder):
    """Each write starts with no file in its way and no dirty page."""
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    dist.barrier()


def write_raw(folder, values):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / str(dist.get_rank())).open("wb") as file:
        file.write(values.numpy())
        file.flush()
        os.fsync(file.fileno())
    sync(folder)


def fingerprint(contender):
    """Exact digests and norms of every eighth weight and its moments, and a loss, which depends on all weights."""
    sample = sorted(contender.parameters().items())[::8]
    wholes = ((f"{kind} of {name}", contender.whole(p, kind).detach()) for name, p in sample for kind in KINDS)
    tensors = {name: (zlib.crc32(whole.contiguous().numpy()), whole.double().norm().item()) for name, whole in wholes}
    with torch.no_grad():
        return {"tensors": tensors, "loss": loss_of(contender.model, TOKENS).item()}


def time_saves(contender, job, folder):
    contender.step()
    held, saves, raws = [], [], []
    for _ in range(1 + job["repeats"] if contender.save_in_background else 0):
        clear(folder)
        start = time.perf_counter()
        wait = contender.save_in_background(folder)
        seconds = time.perf_counter() - start
        wait()
        held.append(slowest(seconds))
    raw, values = folder.with_name("raw"), None
    for _ in range(job["repeats"]):
        clear(folder)
        saves.append(timed(contender.save, folder))
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        if job["library"] == "shardwise":  # right after each save, as a disk's speed drifts
            values = torch.rand(size // 4 // dist.get_world_size()) if values is None else values
            raws.append(timed(write_raw, raw, values))
            clear(raw)
    report(held=held, saves=saves, raws=raws, bytes=size)


def main(job):
    dist.init_process_group("gloo")
    contender = {"shardwise": Shardwise, "deepspeed": DeepSpeed, "torch": Torch}[job["library"]](job)
    folder = Path(job["folder"])
    if job["action"] == "save":
        time_saves(contender, job, folder)
    else:
        if dist.get_rank() == 0:
            prepare_cache(folder, job["cache"])
        report(load=timed(contender.load, folder))
    report(**fingerprint(contender))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
