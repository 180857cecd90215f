"""The scripts in examples/front_ends on us and on DeepSpeed, and accelerate and Lightning beside our own engine.

    python -m benchmarks.migration.front_ends --data wikitext-2-valid.txt --peer-python peers/bin/python

accelerate takes CPU ranks for separate jobs, which is mended for DeepSpeed too. Lightning gives DeepSpeed only GPUs.
"""

import argparse
import json
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
from itertools import pairwise

from benchmarks.harness import ROOT, describe_machine, print_table, report, run_job, spread

SCRIPTS = ROOT / "examples/front_ends"
SHARDED = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": 3, "ACCELERATE_GRADIENT_CLIPPING": 1}
LOOP, TRL = ["--batch", "2", "--tokens", "128"], ["--batch", "4", "--tokens", "64"]
CONTENDERS = {
    "engine": {"script": None, "flags": LOOP},
    "accelerate": {"script": "with_accelerate.py", "flags": LOOP, "environment": SHARDED},
    "Lightning": {"script": "with_lightning.py", "flags": LOOP},
    **{
        f"{method}{' on DeepSpeed' * peer}": {
            "script": "with_trl.py",
            "flags": [*TRL, "--method", method],
            "peer": peer,
        }
        for method in ("dpo", "grpo")
        for peer in (False, True)
    },
}
PAIRS = [("accelerate", "engine"), ("Lightning", "engine"), ("dpo", "dpo on DeepSpeed"), ("grpo", "grpo on DeepSpeed")]


def own_loop(rows):
    import torch
    import transformers

    import shardwise as sw

    options = rows.parse()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, eps=1e-4, fused=True)
    config = {"train_batch_size": options.batch, "zero_optimization": {"stage": 3}}
    engine = sw.initialize(model=model, optimizer=optimizer, config=config)[0]
    for step, batch in enumerate(rows.token_rows(options).split(options.batch), 1):
        own = batch.chunk(engine.data_size)[engine.data_rank]
        engine.backward(loss := engine(input_ids=own, labels=own, use_cache=False).loss)
        engine.step()
        torch.distributed.all_reduce(total := loss.detach().clone())
        if engine.global_rank == 0:
            rows.record(options, step, total / engine.data_size)


def rank(job):
    if job.get("peer"):
        from accelerate import DistributedType, PartialState

        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    else:
        from shardwise.compat.alias import install

        install()
    sys.path.insert(0, str(SCRIPTS))
    sys.argv, times, losses = [job["script"] or "", *job["flags"]], [], []
    import rows

    def record(options, step, loss):
        """The first two steps warm up, and the last is for the memory."""
        times.append(time.perf_counter())
        losses.append(float(loss.detach() if hasattr(loss, "detach") else loss))
        if step >= options.steps - 1:
            seconds = [after - before for before, after in pairwise(times[1 : options.steps - 1])]
            report(sampling=step < options.steps, losses=losses, seconds=statistics.median(seconds))

    rows.record = record
    runpy.run_path(str(SCRIPTS / job["script"]), run_name="__main__") if job["script"] else own_loop(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter with deepspeed, trl and peft")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=3, help="timed steps; their median counts")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", default="", help="run the contenders whose names match this pattern")
    options = parser.parse_args()
    print(f"{options.model}, 2 ranks at stage 3, {describe_machine()}")
    results = {name: [] for name in CONTENDERS if re.search(options.only, name)}
    for _ in range(options.rounds):
        for name, runs in results.items():
            with tempfile.TemporaryDirectory() as out:
                job = CONTENDERS[name]
                flags = [
                    options.model,
                    options.data,
                    out,
                    *job["flags"],
                    "--steps",
                    str(options.steps + 3),
                    "--save-at",
                    "0",
                ]
                python = options.peer_python if job.get("peer") else sys.executable
                environment = {"LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0, **job.get("environment", {})}
                runs.append(run_job(python, __file__, job | {"flags": flags}, 2, environment))
                print(name, runs[-1], flush=True)
    rows = []
    for ours, other in (pair for pair in PAIRS if set(pair) <= results.keys()):
        pairs = list(zip(results[ours], results[other], strict=True))
        apart = max(abs(a - b) for own, theirs in pairs for a, b in zip(own["losses"], theirs["losses"], strict=True))
        if apart > 1e-3:
            sys.exit(f"The losses of {ours} and {other} differ by {apart:.2g}, so their times cannot be compared.")
        speed, memory = ([own[key] / theirs[key] for own, theirs in pairs] for key in ("seconds", "peak_bytes"))
        rows.append((f"{ours} beside {other}", spread([1 / each for each in speed], 3), spread(memory), f"{apart:.1g}"))
    print_table(("Pair", "Speed", "Memory", "Losses differ by"), rows)


if __name__ == "__main__":
    rank(json.loads(sys.argv[1])) if "BENCHMARK_REPORT" in os.environ else main()
