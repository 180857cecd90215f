"""Offload: the memory of a 1B model on disk, a step against the disk's own speed, and the host beside DeepSpeed.

    python -m benchmarks.training.offload memory --folder /mnt/nvme
    python -m benchmarks.training.offload disk --folder /mnt/nvme
    python -m benchmarks.training.offload host --peer-python peers/bin/python

All train every weight with AdamW and clipping, on random tokens.
"""

import argparse
import json
import mmap
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import describe_machine, print_table, run_job, spread
from benchmarks.training.train import BUCKETS, STAGE_3

RANK_SCRIPT = str(Path(__file__).with_name("offload_rank.py"))
# TinyLlama's widths, with two layers fewer.
LLAMA_1B = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632}
LLAMA_1B |= {"num_hidden_layers": 20, "num_attention_heads": 32, "num_key_value_heads": 4}
PROBE_CALL = 8 << 20


def zero(stage, folder, optimizer="none", weights="none", **more):
    blocks = {"offload_optimizer": optimizer, "offload_param": weights}
    places = {key: {"device": place, "nvme_path": folder} for key, place in blocks.items() if place != "none"}
    return {"stage": stage, **places, **more}


def measure(options, library="shardwise", **job):
    """`seconds` has the median step for each number of tokens."""
    shared = {key: getattr(options, key) for key in ("model", "folder", "tokens", "warm_up", "steps")}
    python = options.peer_python if library == "deepspeed" else sys.executable
    facts = run_job(python, RANK_SCRIPT, {"library": library, **shared, **job}, options.ranks)
    return facts | {"seconds": list(map(statistics.median, facts["seconds"]))}


def check_agreement(results, tolerance):
    losses = [result["losses"] for result in results]
    if (worst := max(max(step) - min(step) for step in zip(*losses, strict=True))) > tolerance:
        sys.exit(f"The losses differ by {worst:.2g}, so the times cannot be compared: {losses}")


def memory(options):
    """An upper bound: each rank's greatest resident size since it started, added up, so shared pages count often."""
    Path(options.folder, "config.json").write_text(json.dumps(LLAMA_1B))
    rows = []
    for tokens in options.tokens:
        on_disk = zero(3, options.folder, "nvme", "nvme")
        result = measure(options, model=options.folder, random=True, zero=on_disk, tokens=[tokens])
        sizes = (f"{result[key] / 1e9:.2f}" for key in ("on_disk", "resident", "cached"))
        rows.append((f"{result['parameters'] / 1e6:,.0f}M", tokens, *sizes, f"{result['seconds'][0]:.1f}"))
    print_table(("Parameters", "Tokens a rank", "On disk, GB", "Resident, GB", "Page cache, GB", "Step, s"), rows)


def disk_seconds(folder, read, written):
    """The disk alone, at its best: plain direct calls, reading beside writing, with one or two of each in flight."""
    calls = [size // PROBE_CALL for size in (read, written)]
    with tempfile.TemporaryDirectory(dir=folder) as inner, ThreadPoolExecutor(4) as threads:
        descriptors = [os.open(Path(inner, name), os.O_CREAT | os.O_RDWR | os.O_DIRECT) for name in "rw"]

        def sweep(call, descriptor, places):
            with mmap.mmap(-1, PROBE_CALL, flags=mmap.MAP_PRIVATE) as buffer:
                buffer.madvise(mmap.MADV_HUGEPAGE)
                buffer.write(noise)
                for place in places:
                    call(descriptor, [buffer], place * PROBE_CALL)

        def timed(depth):
            start = time.perf_counter()
            jobs = [
                threads.submit(sweep, call, descriptor, range(first, count, depth))
                for call, descriptor, count in zip((os.preadv, os.pwritev), descriptors, calls, strict=True)
                for first in range(depth)
            ]
            for job in jobs:
                job.result()
            return time.perf_counter() - start

        noise = os.urandom(PROBE_CALL)
        for descriptor, count in zip(descriptors, calls, strict=True):
            sweep(os.pwritev, descriptor, range(count))
        seconds = min(map(timed, (1, 2)))
        for descriptor in descriptors:
            os.close(descriptor)
    return seconds


def disk(options):
    """Compute is the same step with no offload. The bytes are those that the kernel counted for the ranks."""
    rounds = {tokens: [] for tokens in options.tokens}
    for number in range(options.rounds):
        places = ("nvme", "none") if number % 2 else ("none", "nvme")
        results = {place: measure(options, zero=zero(3, options.folder, place)) for place in places}
        check_agreement(results.values(), 0)
        on_disk = results["nvme"]
        alone = disk_seconds(options.folder, on_disk["read"], on_disk["written"])
        for tokens, compute, step in zip(options.tokens, results["none"]["seconds"], on_disk["seconds"], strict=True):
            rounds[tokens].append((compute, alone, step, step / max(compute, alone)))
    rows = [(tokens, *map(spread, zip(*figures, strict=True))) for tokens, figures in rounds.items()]
    print(f"A step reads {on_disk['read'] / 1e9:.2f} GB and writes {on_disk['written'] / 1e9:.2f} GB.")
    print_table(("Tokens a rank", "Compute, s", "Disk alone, s", "Step, s", "Step against the larger"), rows)


def host(options):
    """Both libraries get one config. DeepSpeed runs with its own CPU Adam and with torch's, and the faster counts."""
    contenders = {
        "shardwise": {},
        "shardwise with a GPU's copies": {"copies": True},
        "DeepSpeed, its CPU Adam": {"library": "deepspeed"},
        "DeepSpeed, torch's fused Adam": {"library": "deepspeed", "fused": True},
    }
    configs = {2: zero(2, None, "cpu", **BUCKETS), 3: zero(3, None, "cpu", "cpu", **STAGE_3)}
    rows = []
    for stage, tokens in ((stage, tokens) for stage in options.stages for tokens in options.tokens):
        seconds = {name: [] for name in contenders}
        for number in range(options.rounds):
            order = reversed(contenders) if number % 2 else contenders
            job = {"zero": configs[stage], "tokens": [tokens]}
            results = {name: measure(options, **job, **contenders[name]) for name in order}
            check_agreement(results.values(), 1e-3)
            for name, result in results.items():
                seconds[name].extend(result["seconds"])
        peer = list(map(min, *(times for name, times in seconds.items() if name.startswith("DeepSpeed"))))
        for name, times in seconds.items():
            rows.append((stage, tokens, name, spread(times), spread(list(map(float.__truediv__, peer, times)))))
    print_table(("Stage", "Tokens a rank", "Contender", "Step, s", "Speed against DeepSpeed's faster"), rows)


def main():
    parts = {part.__name__: part for part in (memory, disk, host)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--folder", help="on the disk to be measured; the 1B model needs 17 GB")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepspeed")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="for disk and host")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128], help="for each rank and step")
    parser.add_argument("--stages", type=int, nargs="+", choices=(2, 3), default=[2, 3], help="for host")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--warm-up", type=int, default=1, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a round; their median counts")
    options = parser.parse_args()
    print(f"{options.ranks} rank(s), {describe_machine()}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        options.folder = os.path.realpath(folder)
        parts[options.part](options)


if __name__ == "__main__":
    main()
