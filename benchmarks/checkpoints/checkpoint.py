"""Saving on 2 ranks and loading on 3, beside DeepSpeed and torch.distributed.checkpoint, at ZeRO stage 3.

    python -m benchmarks.checkpoints.checkpoint --peer-python peers/bin/python --folder /fast/disk

Each round starts every contender anew, in turn. Every save is synced to disk. Every load, and DeepSpeed's converter,
starts with the page cache in the same state. Times are compared only if each contender loads bit for bit what it saved,
and all saved the same state up to rounding.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.checkpoints import checkpoint_plan
from benchmarks.checkpoints.checkpoint_rank import TAG, prepare_cache
from benchmarks.harness import describe_machine, print_table, run_job, spread

RANK_SCRIPT = str(Path(__file__).with_name("checkpoint_rank.py"))
SAVING_RANKS, LOADING_RANKS = 2, 3
NAMES = {"shardwise": "shardwise", "deepspeed": "DeepSpeed", "torch": "torch.distributed.checkpoint"}
MEASURES = {
    "save": "Save and sync, s",
    "first": "Held by the first background save, s",
    "later": "By later ones, s",
    "convert": "Convert, s",
    "load": "Load on 3, s",
}
# A label, its target, and the contender and measure above and below the line.
RATIOS = [
    ("First background save against DeepSpeed's save", "0.2 or less", "shardwise first", "deepspeed save"),
    ("Later ones against DeepSpeed's save", "0.2 or less", "shardwise later", "deepspeed save"),
    ("First background save against torch's first", "1 or less", "shardwise first", "torch first"),
    ("Later ones against torch's later ones", "1 or less", "shardwise later", "torch later"),
    ("A whole save against writing and syncing its bytes", "1.3 or less", "shardwise save", "shardwise raw"),
    ("DeepSpeed's conversion and load against our load", "5 or more", "deepspeed total", "shardwise load"),
    ("Our load against torch's", "1 or less", "shardwise load", "torch load"),
    ("Our load against torch's `load` call alone", "", "shardwise load", "torch load_call"),
]


def convert(source, target, options):
    """DeepSpeed's converter, as the process that a user has to run, with a worker for each core."""
    prepare_cache(source, options.cache)
    cores = str(len(os.sched_getaffinity(0)))
    command = [options.peer_python, "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += ["--input_folder", source / TAG, "--output_folder", target / TAG]
    command += ["--num_extract_workers", cores, "--num_merge_workers", cores]
    path = f"{Path(options.peer_python).parent}{os.pathsep}{os.environ['PATH']}"
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"DeepSpeed's converter failed:\n{done.stderr[-4000:]}")
    return time.perf_counter() - start


def measure(library, scratch, options):
    python = options.peer_python if library == "deepspeed" else sys.executable
    job = {"library": library, "zero": {"stage": 3}} | {
        key: vars(options)[key] for key in ("model", "repeats", "cache")
    }
    folder = scratch / "checkpoint"
    saved = run_job(python, RANK_SCRIPT, job | {"action": "save", "folder": str(folder)}, SAVING_RANKS)
    times = {"save": statistics.median(saved["saves"])}
    if saved["held"]:
        times |= {"first": saved["held"][0], "later": statistics.median(saved["held"][1:])}
    if saved["raws"]:
        times["raw"] = statistics.median(saved["raws"])
    if library == "deepspeed":
        times["convert"], folder = convert(folder, scratch / "universal", options), scratch / "universal"
    loaded = run_job(python, RANK_SCRIPT, job | {"action": "load", "folder": str(folder)}, LOADING_RANKS)
    if loaded["tensors"] != saved["tensors"] or not math.isclose(loaded["loss"], saved["loss"], rel_tol=1e-5):
        sys.exit(f"{NAMES[library]} did not load what it saved.")
    times |= {key: loaded[key] for key in ("load", "load_call") if key in loaded}
    return times | {"total": times.get("convert", 0) + times["load"]}, saved


def check_agreement(states):
    norms = [[norm for _, (_, norm) in sorted(state["tensors"].items())] + [state["loss"]] for state in states]
    worst = max((max(values) - min(values)) / max(values) for values in zip(*norms, strict=True))
    if worst > 1e-2:
        sys.exit(f"The contenders' states differ by {worst:.2g}, so their times cannot be compared.")
    return worst


def compare(options):
    libraries, rounds, worst, size = [name for name in NAMES if name in options.only], [], 0.0, 0
    for number in range(options.rounds):
        rounds.append({})
        states = []
        for library in reversed(libraries) if number % 2 else libraries:
            scratch = Path(tempfile.mkdtemp(prefix="checkpoint-benchmark-", dir=options.folder))
            try:
                times, state = measure(library, scratch, options)
            finally:
                shutil.rmtree(scratch)
            print(f"round {number + 1}, {library}:", ", ".join(f"{k} {v:.2f} s" for k, v in times.items()), flush=True)
            rounds[-1] |= {f"{library} {key}": value for key, value in times.items()}
            states.append(state)
            size = state["bytes"] if library == "shardwise" else size
        worst = max(worst, check_agreement(states))
    print(f"\nOur checkpoint has {size / 1e9:.2f} GB. Each load was exact, and the states agree within {worst:.1g}.")

    def cell(key):
        return spread([times[key] for times in rounds]) if key in rounds[0] else ""

    rows = [(NAMES[library], *(cell(f"{library} {key}") for key in MEASURES)) for library in libraries]
    rows.append(("write and fsync of the same bytes", cell("shardwise raw"), *[""] * (len(MEASURES) - 1)))
    print_table(("Contender", *MEASURES.values()), rows)
    ratios = [
        (label, target, spread([times[above] / times[below] for times in rounds]))
        for label, target, above, below in RATIOS
        if above in rounds[0] and below in rounds[0]
    ]
    print_table(("Ratio", "Target", "Median (least to greatest)"), ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepspeed")
    parser.add_argument("--folder", default=".", help="on the disk to measure; it needs room for three checkpoints")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a model of the Llama family")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=2, help="saves of each kind in a round; their median counts")
    parser.add_argument("--cache", choices=("cold", "warm"), default="cold", help="the page cache, before each load")
    parser.add_argument("--only", nargs="+", choices=list(NAMES), default=list(NAMES), help="run just these contenders")
    options = parser.parse_args()
    Path(options.folder).mkdir(parents=True, exist_ok=True)
    print(f"{options.model} with AdamW's state, {options.cache} page cache, {describe_machine()}")
    compare(options)
    checkpoint_plan.main()


if __name__ == "__main__":
    main()
