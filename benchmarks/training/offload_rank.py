"""One rank of one contender of `offload.py`. It runs in shardwise's environment or in the peers'."""

import ctypes
import json
import mmap
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import report
from benchmarks.training.train_rank import ADAMW, CLIPPING, engine_step, whole_model


def config_of(job):
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIPPING, "zero_optimization": job["zero"]}
    return config | job.get("config", {})


def build_shardwise(job):
    import shardwise as sw
    from shardwise.train.offload import swapper

    if job.get("copies"):  # those between a GPU and its host, which a CPU rank leaves out
        swapper.is_apart = lambda device: True
    with sw.OnDevice(dtype=torch.float32):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job["model"]))
    config = config_of(job) | {"optimizer": {"type": "AdamW", "params": ADAMW}}
    report(parameters=sum(param.numel() for param in model.parameters()))
    return sw.initialize(model=model, config=config, weights=None if job.get("random") else job["model"])[0]


def build_deepspeed(job):
    import deepspeed

    model, config, optimizer = whole_model(job), config_of(job), None
    if job.get("fused"):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
        config["zero_force_ds_cpu_optimizer"] = False
    else:
        config["optimizer"] = {"type": "AdamW", "params": ADAMW}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def numbers_in(path, *keys):
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return [int(fields[key].split()[0]) for key in keys]


def scratch_files(folder):
    """They have no names, so they are reached through this process's descriptors."""
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{folder}/") and link.stat().st_size:
                yield link


def cached_bytes(path):
    """How much of the file is in the page cache."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = torch.zeros(-(-len(mapped) // mmap.PAGESIZE), dtype=torch.uint8)
        start, vector = ctypes.c_char.from_buffer(mapped), ctypes.c_void_p(pages.data_ptr())
        failed = ctypes.CDLL(None).mincore(ctypes.byref(start), ctypes.c_size_t(len(mapped)), vector)
        del start
    if failed:
        raise OSError(f"mincore failed on {path}")
    return int((pages & 1).count_nonzero()) * mmap.PAGESIZE


def over_ranks(*numbers):
    totals = torch.tensor(numbers, dtype=torch.int64)
    dist.all_reduce(totals)
    return totals.tolist()


def main(job):
    dist.init_process_group("gloo")
    engine = {"shardwise": build_shardwise, "deepspeed": build_deepspeed}[job["library"]](job)
    step, generator = engine_step(engine), torch.Generator().manual_seed(dist.get_rank())
    losses, seconds, cached = [], [], 0
    turns = job["warm_up"] + job["steps"]
    for length in (length for length in job["tokens"] for _ in range(turns)):
        tokens = torch.randint(engine.module.config.vocab_size, (1, length), generator=generator)
        before = numbers_in("/proc/self/io", "read_bytes", "write_bytes")
        dist.barrier()
        start = time.perf_counter()
        losses.append(step(tokens).item())
        dist.barrier()
        seconds.append(time.perf_counter() - start)
        moved = map(int.__sub__, numbers_in("/proc/self/io", "read_bytes", "write_bytes"), before)
        cached = max(cached, sum(map(cached_bytes, scratch_files(job["folder"]))))
    on_disk = sum(link.stat().st_size for link in scratch_files(job["folder"]))
    resident = 1024 * numbers_in("/proc/self/status", "VmHWM")[0]
    names = "read", "written", "cached", "on_disk", "resident"
    totals = dict(zip(names, over_ranks(*moved, cached, on_disk, resident), strict=True))
    timed = [seconds[first + job["warm_up"] : first + turns] for first in range(0, len(seconds), turns)]
    report(losses=losses, seconds=timed, **totals)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
