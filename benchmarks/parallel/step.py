"""Sequence and expert parallelism, beside data parallelism, DeepSpeed and FSDP2.

    python -m benchmarks.parallel.step sequence --data wikitext-2-valid.txt --peer-python peers/bin/python
    python -m benchmarks.parallel.step experts --data wikitext-2-valid.txt --peer-python peers/bin/python

`sequence` trains a Llama of 135M weights with 8 heads and 4 KV heads, and `experts` a Qwen3-MoE of 300M with 32
experts, of which 4 are chosen. Both have random weights, and run on two ranks.
"""

import argparse
import re
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import describe_machine, print_table, run_job, spread
from benchmarks.training.train import BUCKETS, STAGE_3, deepspeed, ours

RANK_SCRIPT = str(Path(__file__).with_name("step_rank.py"))
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
SIZES = {"vocab_size": 49152, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True}
MODELS = {
    "sequence": ("llama", {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 29}),
    "experts": (
        "qwen3_moe",
        {"hidden_size": 512, "moe_intermediate_size": 448, "num_hidden_layers": 12, "head_dim": 64}
        | {"num_experts": 32, "num_experts_per_tok": 4},
    ),
}
FUSED, SPLIT = {"fused_loss": True}, {"expert_parallel": {"enabled": True, "autoep_size": 2}}
AUTOEP = {"expert_parallel": SPLIT["expert_parallel"] | {"preset_model": "qwen3_moe"}}
CONTENDERS = {
    "sequence": {
        "shardwise, sequence size 2": ours(3, keys=FUSED, config={"sequence_parallel_size": 2}, rows="shared"),
        "shardwise, 2 data ranks": ours(3, keys=FUSED),
        "DeepSpeed's Ulysses": deepspeed(2, **BUCKETS) | {"rows": "cut"},
    },
    "experts": {
        "shardwise, expert size 2": ours(3, keys=FUSED, config=SPLIT),
        "shardwise, stage 3": ours(3, keys=FUSED),
        "FSDP2": {"library": "fsdp2"},
        "DeepSpeed, stage 3": deepspeed(3, **STAGE_3),
        "DeepSpeed's AutoEP": deepspeed(2, **BUCKETS) | {"config": AUTOEP, "own_optimizer": True},
    },
}


def save_model(kind, folder):
    torch.manual_seed(0)
    model_type, sizes = MODELS[kind]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **sizes))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return model.num_parameters()


def measure(job, options, folder):
    shared = {key: getattr(options, key) for key in ("data", "tokens", "warm_up", "steps")} | {"model": folder}
    facts = run_job(
        options.peer_python if job["library"] == "deepspeed" else sys.executable, RANK_SCRIPT, shared | job, 2
    )
    return facts | {"speed": options.tokens * (1 if "rows" in job else 2) / statistics.median(facts["seconds"])}


def check_agreement(jobs, results):
    """Those that see the same rows must have the same losses."""
    for kind in {"rows" in job for job in jobs.values()}:
        losses = [results[name]["losses"] for name, job in jobs.items() if ("rows" in job) == kind]
        if max(max(step) - min(step) for step in zip(*losses, strict=True)) > 5e-3:
            sys.exit(f"The contenders' losses differ, so their times cannot be compared: {losses}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=list(MODELS))
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepspeed")
    parser.add_argument("--tokens", type=int, help="in a row; by default 4,096 for sequence, and 256 for experts")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-up", type=int, default=1, help="steps before the timed ones")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in a round; their median counts")
    parser.add_argument("--only", nargs="+", default=[""], help="run the contenders that match one of these patterns")
    options = parser.parse_args()
    options.tokens = options.tokens or {"sequence": 4096, "experts": 256}[options.kind]
    jobs = {
        name: job for name, job in CONTENDERS[options.kind].items() if any(re.search(p, name) for p in options.only)
    }
    rounds = [{} for _ in range(options.rounds)]
    with tempfile.TemporaryDirectory() as folder:
        print(f"{save_model(options.kind, folder) / 1e6:.0f}M weights, rows of {options.tokens}, {describe_machine()}")
        for number, results in enumerate(rounds):
            for name in reversed(jobs) if number % 2 else jobs:
                results[name] = measure(jobs[name], options, folder)
                print(f"round {number + 1}, {name}: {results[name]['speed']:.1f} tokens/s", flush=True)
            check_agreement(jobs, results)
    first = next(iter(jobs))
    rows = [
        (
            name,
            spread([results[name]["speed"] for results in rounds], 1),
            spread([results[first]["speed"] / results[name]["speed"] for results in rounds]),
            *(spread([results[name][key] / 1e6 for results in rounds], 0) for key in ("peak_bytes", "activations")),
        )
        for name in jobs
    ]
    print_table(
        (
            "Contender",
            "Tokens/s",
            "The first's speed against it",
            "Peak of all ranks, MB",
            "Kept by a rank's forward pass, MB",
        ),
        rows,
    )


if __name__ == "__main__":
    main()
