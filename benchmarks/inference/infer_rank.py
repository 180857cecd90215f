"""One rank of one contender of `infer.py`. It runs in shardwise's environment or in the peers'."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.harness import report


def with_shardwise(folder, dtype):
    import shardwise

    return shardwise.init_inference(folder, dtype=dtype, tensor_parallel={"tp_size": dist.get_world_size()})


def with_transformers(folder, dtype):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(tp_size=dist.get_world_size(), tp_plan="auto")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, distributed_config=config)


def with_deepspeed(folder, dtype):
    import deepspeed
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return deepspeed.init_inference(model, dtype=dtype, tensor_parallel={"tp_size": dist.get_world_size()}).module


LOADERS = {"shardwise": with_shardwise, "transformers": with_transformers, "DeepSpeed": with_deepspeed}
# The fastest mode that each runs in.
MODES = {"shardwise": torch.inference_mode, "transformers": torch.no_grad, "DeepSpeed": torch.inference_mode}


def time_forward(job):
    model = LOADERS[job["library"]](job["model"], getattr(torch, job["dtype"]))
    seconds, logits = {}, {}
    for length, calls in job["calls"].items():
        tokens = torch.randint(model.config.vocab_size, (1, int(length)), generator=torch.Generator().manual_seed(0))
        times = []
        with MODES[job["library"]]():
            for _ in range(calls + 1 + calls // 10):
                dist.barrier()
                start = time.perf_counter()
                last = model(input_ids=tokens).logits[0, -1].clone()
                times.append(time.perf_counter() - start)
        seconds[length], logits[length] = times[-calls:], last[::16].tolist()
    report(seconds=seconds, logits=logits)


def resident_bytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(key)).split()[1])


def measure_loading(job):
    """The kernel's own high-water mark misses no peak, and counts every shared page in full."""
    with_torch = resident_bytes("VmRSS")
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

    from shardwise import init_inference  # noqa: F401

    with_imports = resident_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    start = time.perf_counter()
    model = with_shardwise(job["model"], getattr(torch, job["dtype"]))
    facts = {"seconds": time.perf_counter() - start, "peak": resident_bytes("VmHWM") - with_imports}
    facts |= {"imports": with_imports - with_torch, "share": sum(param.nbytes for param in model.parameters())}
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, facts)
    report(ranks=ranks)


def main(job):
    cores, rank, ranks = sorted(os.sched_getaffinity(0)), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if job.get("bind") and len(cores) >= ranks:
        share = len(cores) // ranks
        os.sched_setaffinity(0, cores[rank * share : (rank + 1) * share])
    dist.init_process_group("gloo")
    (time_forward if "library" in job else measure_loading)(job)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
