"""A training step of shardwise beside DeepSpeed and FSDP2: time, peak memory, and the ratios between them.

    python -m benchmarks.training.train --data wikitext-2-valid.txt --peer-python peers/bin/python

Each round starts every contender anew, in turn. A ratio takes, in each round, the fastest of the peers for time,
and the leanest for memory.
"""

import argparse
import re
import statistics
import sys
from pathlib import Path

from benchmarks.harness import ROOT, describe_machine, print_table, run_job, spread

RANK_SCRIPT = str(Path(__file__).with_name("train_rank.py"))
# The best that a search found for DeepSpeed on a CPU. Its defaults are slower, and need more memory.
BUCKETS = {"reduce_bucket_size": 2e7, "allgather_bucket_size": 2e7}
STAGE_3 = {"reduce_bucket_size": 3e7, "overlap_comm": False, "sub_group_size": 2e7}
FAST = {"compile": True, "fused_loss": True}


def ours(stage, **more):
    return {"library": "shardwise", "zero": {"stage": stage}, **more}


def deepspeed(stage, **settings):
    return {"library": "deepspeed", "zero": {"stage": stage, **settings}}


CONTENDERS = {
    "forward and backward alone": {"library": "compute"},
    "products and attention alone": {"library": "products"},
    "shardwise 3": ours(3),
    "shardwise 3, compiled and fused": ours(3, keys=FAST),
    "shardwise 3, compiled, fused and int8": ours(3, keys=FAST | {"optimizer_state": "int8"}),
    "baseline 3": ours(3),
    "shardwise 3, shared memory off": ours(3, environment={"SHARDWISE_TRANSPORT": "torch"}),
    "FSDP2": {"library": "fsdp2"},
    "FSDP2, compiled": {"library": "fsdp2", "compile": True},
    "FSDP2, compiled and chunked": {"library": "fsdp2", "compile": True, "chunked_loss": True},
    "DeepSpeed 3": deepspeed(3, **STAGE_3),
    "DeepSpeed 3, compiled": deepspeed(3, **STAGE_3) | {"compile": True},
    "shardwise 2": ours(2),
    "DeepSpeed 2": deepspeed(2, **BUCKETS),
    "shardwise 1": ours(1),
    "DeepSpeed 1": deepspeed(1, **BUCKETS),
}
STAGE_3_PEERS = ("FSDP2", "DeepSpeed 3")
# A label, the measure, and the contenders whose best is above and below the line.
FASTEST, CHUNKED = ["shardwise 3, compiled and fused"], ["FSDP2, compiled and chunked"]
RATIOS = [
    ("Compiled and fused, speed against compiled FSDP2", "seconds", ["FSDP2, compiled"], FASTEST),
    ("The same, memory", "bytes", FASTEST, ["FSDP2, compiled"]),
    ("Speed against FSDP2 with a chunked loss too", "seconds", CHUNKED, FASTEST),
    ("The same, memory", "bytes", FASTEST, CHUNKED),
    ("Speed against DeepSpeed", "seconds", ["DeepSpeed 3", "DeepSpeed 3, compiled"], FASTEST),
    ("Time against the products and attention alone", "seconds", FASTEST, ["products and attention alone"]),
    ("Time with int8 state against fp32", "seconds", ["shardwise 3, compiled, fused and int8"], FASTEST),
    ("Stage 3, speed against the fastest peer", "seconds", STAGE_3_PEERS, ["shardwise 3"]),
    ("The same with shared memory off", "seconds", STAGE_3_PEERS, ["shardwise 3, shared memory off"]),
    ("Stage 3, time against forward and backward alone", "seconds", ["shardwise 3"], ["forward and backward alone"]),
    ("Stage 3, time against the baseline", "seconds", ["shardwise 3"], ["baseline 3"]),
    ("Stage 3, memory against the baseline", "bytes", ["shardwise 3"], ["baseline 3"]),
    ("Stage 3, memory against the leanest peer", "bytes", ["shardwise 3"], STAGE_3_PEERS),
    ("Stage 2, speed against DeepSpeed", "seconds", ["DeepSpeed 2"], ["shardwise 2"]),
    ("Stage 2, memory against DeepSpeed", "bytes", ["shardwise 2"], ["DeepSpeed 2"]),
    ("Stage 1, speed against DeepSpeed", "seconds", ["DeepSpeed 1"], ["shardwise 1"]),
    ("Stage 1, memory against DeepSpeed", "bytes", ["shardwise 1"], ["DeepSpeed 1"]),
]


def measure(job, options):
    shared = {key: getattr(options, key) for key in ("model", "data", "tokens", "warm_up", "steps")}
    python = options.peer_python if job["library"] == "deepspeed" else sys.executable
    facts = run_job(python, RANK_SCRIPT, shared | job, options.ranks, job.get("environment"))
    return facts | {"seconds": statistics.median(facts["seconds"]), "bytes": facts["peak_bytes"]}


def check_agreement(results):
    trained = {name: result["losses"] for name, result in results.items() if "alone" not in name and "int8" not in name}
    worst = max((max(step) - min(step) for step in zip(*trained.values(), strict=True)), default=0)
    if worst > 1e-3:
        sys.exit(f"The contenders' losses differ by {worst:.2g}, so their times cannot be compared: {trained}")
    return worst


def compare(options):
    names = [name for name in CONTENDERS if not options.only or any(re.search(part, name) for part in options.only)]
    if options.baseline:
        CONTENDERS["baseline 3"]["environment"] = {"PYTHONPATH": f"{Path(options.baseline).resolve(True)}/src:{ROOT}"}
    elif "baseline 3" in names:
        names.remove("baseline 3")
    rounds, worst = [], 0.0
    for number in range(options.rounds):
        rounds.append({})
        for name in reversed(names) if number % 2 else names:
            result = rounds[-1][name] = measure(CONTENDERS[name], options)
            print(f"round {number + 1}, {name}: {result['seconds']:.2f} s, {result['bytes'] / 1e6:,.0f} MB", flush=True)
        worst = max(worst, check_agreement(rounds[-1]))
    print(f"\nThe losses agree within {worst:.1g}.")
    rows = [(name, *summary([results[name] for results in rounds])) for name in names]
    print_table(("Contender", "Step, s", "Peak memory of all ranks, MB"), rows)

    def best(results, group, measure):
        return min(results[name][measure] for name in group if name in results)

    ratios = [
        (label, spread([best(results, above, measure) / best(results, below, measure) for results in rounds], 3))
        for label, measure, above, below in RATIOS
        if set(above) & set(names) and set(below) & set(names)
    ]
    print_table(("Ratio", "Median (least to greatest)"), ratios)


def scale(options):
    """The same architecture at several sizes, with random weights. Depth and vocabulary shrink together."""
    from transformers import AutoConfig

    config, rows = AutoConfig.from_pretrained(options.model), []
    for share in (0.1, 0.3, 1.0, 2.0):
        resize = {key: round(getattr(config, key) * share) for key in ("num_hidden_layers", "vocab_size")}
        results = [measure(ours(3, resize=resize), options) for _ in range(options.rounds)]
        millions = results[0]["parameters"] / 1e6
        per_million = [spread([r["seconds"] * 1e3 / millions for r in results], 1)]
        per_million.append(spread([r["bytes"] / 1e6 / millions for r in results], 1))
        rows.append((f"{millions:.0f}M", *summary(results), *per_million))
    print_table(("Parameters", "Step, s", "Peak memory, MB", "ms per million", "MB per million"), rows)


def per_token(options):
    """The growth of the peak from a quarter of `--tokens` to all of them, when each block is recomputed."""
    jobs = {
        "shardwise": ours(3, keys={"recompute": "full", "fused_loss": True}),
        "FSDP2 with activation checkpointing": {"library": "fsdp2", "checkpointing": True},
    }
    lengths, rows, slopes = (options.tokens // 4, options.tokens), [], []
    for name, job in jobs.items():
        short, long = (measure(job | {"tokens": length}, options)["bytes"] for length in lengths)
        slopes.append((long - short) / (lengths[1] - lengths[0]) / options.ranks)
        rows.append((name, f"{short / 1e6:,.0f}", f"{long / 1e6:,.0f}", f"{slopes[-1] / 1e3:,.0f}"))
    print_table(("Contender", *(f"MB at {length:,} tokens" for length in lengths), "kB for each added token"), rows)
    print(f"\nThe ratio is {slopes[0] / slopes[1]:.3f}.")


def summary(results):
    return spread([result["seconds"] for result in results]), spread([result["bytes"] / 1e6 for result in results], 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepspeed")
    parser.add_argument("--baseline", help="another checkout of shardwise, with its native library built")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a model of the Llama family")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="for each rank and step")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=2, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a round; their median counts")
    parser.add_argument("--only", nargs="+", help="run the contenders whose names match one of these patterns")
    parser.add_argument("--scaling", action="store_true", help="time shardwise alone, at several model sizes")
    parser.add_argument("--per-token", action="store_true", help="the memory for each token, with recomputation")
    options = parser.parse_args()
    print(f"{options.model}, {options.ranks} ranks, {options.tokens} tokens a rank, {describe_machine()}")
    (scale if options.scaling else per_token if options.per_token else compare)(options)


if __name__ == "__main__":
    main()
