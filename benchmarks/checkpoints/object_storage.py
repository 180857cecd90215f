"""How long a save holds training up, to object storage and to a local disk, on 2 ranks at ZeRO stage 3.

    python -m benchmarks.checkpoints.object_storage --folder /fast/disk [--url s3://bucket/scratch]

With no URL it starts moto's S3 server on loopback, which then shares the ranks' cores and keeps the objects in memory.
The two kinds of save take turns in one job. Times are compared only if the store gives back bit for bit what was saved.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack

from benchmarks.harness import describe_machine, print_table, report, run_job, spread

MEASURES = {
    "call": "The call of a background save, s",
    "step": "That call and the next step, s",
    "whole": "Until it is committed, s",
}


def time_saves(job):
    import torch.distributed as dist

    from benchmarks.checkpoints.checkpoint_rank import Shardwise, fingerprint, slowest, timed
    from shardwise.checkpoint.native.publication import remove_checkpoints
    from shardwise.storage.location import as_location

    dist.init_process_group("gloo")
    contender, times = Shardwise(job), {}
    engine, places = contender.model, {"disk": job["folder"], "store": job["url"]}
    if engine.load_checkpoint(job["url"])[0] is not None:
        sys.exit(f"{job['url']} holds checkpoints. Give an empty place.")
    contender.step()
    for number in range(-1, job["rounds"]):  # the first allocates the copy, and does not count
        for kind in sorted(places, reverse=number % 2):
            dist.barrier()
            start = time.perf_counter()
            engine.save_checkpoint(places[kind], asynchronous=True, keep_last=1)
            own = {"call": time.perf_counter() - start}
            contender.step()
            own["step"] = time.perf_counter() - start
            engine.wait_for_checkpoint()
            own["whole"] = time.perf_counter() - start
            for name, seconds in own.items() if number >= 0 else ():
                times.setdefault(f"{kind} {name}", []).append(slowest(seconds))
    saved = fingerprint(contender)
    engine.save_checkpoint(job["url"], keep_last=1)
    contender.step()
    load = timed(contender.load, job["url"])
    report(times=times, load=load, exact=fingerprint(contender) == saved)
    if dist.get_rank() == 0:
        remove_checkpoints(as_location(job["url"]))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=".", help="on the disk to measure; it needs room for two checkpoints")
    parser.add_argument("--url", help="an empty place in object storage, with its credentials in the environment")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a model of the Llama family")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with ExitStack() as stack:
        url, variables = options.url, {}
        if url is None:
            from tests.support import s3

            port = stack.enter_context(s3.serving())
            s3.client_of(port).call_s3("create_bucket", Bucket="benchmark")
            url, variables = "s3://benchmark/run", s3.variables_for(port)
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="checkpoint-benchmark-", dir=options.folder))
        job = {"model": options.model, "rounds": options.rounds, "zero": {"stage": 3}, "folder": folder, "url": url}
        facts = run_job(sys.executable, __file__, job, 2, variables | {"BENCHMARK_RANK": 1})
    if not facts["exact"]:
        sys.exit("The store did not give back what was saved.")
    print(f"{options.model} with AdamW's state, {describe_machine()}. The load was exact, in {facts['load']:.1f} s.")
    rows = []
    for name, label in MEASURES.items():
        disk, store = (facts["times"][f"{kind} {name}"] for kind in ("disk", "store"))
        ratios = [above / below for above, below in zip(store, disk, strict=True)]
        rows.append((label, spread(disk, 3), spread(store, 3), spread(ratios), "1.2 or less" * (name == "call")))
    print_table(("Measure", "Disk", "Object storage", "Ratio", "Target"), rows)


if __name__ == "__main__":
    time_saves(json.loads(sys.argv[1])) if "BENCHMARK_RANK" in os.environ else main()
