"""Tensor-parallel inference: a rank's memory while it loads, and a forward pass beside transformers and DeepSpeed.

    python -m benchmarks.inference.infer memory
    python -m benchmarks.inference.infer speed --peer-python peers/bin/python

The peers cannot split SmolLM2-360M's 15 heads, so `speed` writes a Llama of that size with 16 heads and seeded weights.
Each round starts every contender anew, in turn. A ratio takes the faster peer of each round.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import describe_machine, print_table, run_job, spread

RANK_SCRIPT = str(Path(__file__).with_name("infer_rank.py"))
PEERS = ("transformers", "DeepSpeed")
LLAMA = {"hidden_size": 1024, "intermediate_size": 2560, "num_attention_heads": 16, "num_key_value_heads": 4}
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.05}  # of the largest logit


def memory(options):
    rows = []
    for dtype in options.dtypes or TOLERANCES:
        job = {"model": options.model, "dtype": dtype}
        rounds = [run_job(sys.executable, RANK_SCRIPT, job, options.ranks)["ranks"] for _ in range(options.rounds)]
        for rank, results in enumerate(zip(*rounds, strict=True)):
            megabytes = [spread([facts[key] / 1e6 for facts in results], 0) for key in ("imports", "share", "peak")]
            ratio = spread([facts["peak"] / facts["share"] for facts in results])
            rows.append((dtype, rank, *megabytes, ratio, spread([facts["seconds"] for facts in results])))
    print(f"{options.model}. The baseline has torch's process group, transformers' Llama and shardwise imported.")
    header = ("Imports beyond torch, MB", "Its weights, MB", "Peak above the baseline, MB", "Peak / weights", "Load, s")
    print_table(("dtype", "Rank", *header), rows)


def write_llama(folder, layers):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=layers, tie_word_embeddings=True, **LLAMA)
    model = LlamaForCausalLM(config).bfloat16()
    model.save_pretrained(folder)
    print(f"A Llama of {model.num_parameters() / 1e6:.0f}M parameters")


def disagreement(results, length):
    ours = results["shardwise"]["logits"][length]
    gaps = (abs(a - b) for peer in PEERS for a, b in zip(ours, results[peer]["logits"][length], strict=True))
    return max(gaps) / max(map(abs, ours))


def compare(folder, dtype, options):
    calls = {str(length): max(2, options.calls // length) for length in options.tokens}
    names, rounds, worst = ("shardwise", *PEERS), [], 0.0
    for number in range(options.rounds):
        results = {}
        for name in reversed(names) if number % 2 else names:
            job = {"library": name, "model": folder, "dtype": dtype, "calls": calls, "bind": not options.unbound}
            python = options.peer_python if name == "DeepSpeed" else sys.executable
            results[name] = run_job(python, RANK_SCRIPT, job, options.ranks)
        gaps = [disagreement(results, length) for length in calls]
        if not all(gap <= TOLERANCES[dtype] for gap in gaps):
            sys.exit(f"The contenders' logits differ by {gaps}, so their times cannot be compared.")
        worst = max(worst, *gaps)
        rounds.append({(name, n): statistics.median(results[name]["seconds"][n]) for name in names for n in calls})
        print(f"round {number + 1}:", {key: round(seconds, 4) for key, seconds in rounds[-1].items()}, flush=True)
    print(f"\n{dtype}: the logits agree within {worst:.1g} of the largest.")
    rows = [(f"{name}, ms", *(spread([1e3 * r[name, n] for r in rounds], 1) for n in calls)) for name in names]
    ratios = [spread([min(r[peer, n] for peer in PEERS) / r["shardwise", n] for r in rounds]) for n in calls]
    print_table(("Tokens", *calls), [*rows, ("Speed against the faster peer", *ratios)])


def speed(options):
    with tempfile.TemporaryDirectory() as folder:
        write_llama(folder, options.layers)
        for dtype in options.dtypes or ["float32"]:
            compare(folder, dtype, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("memory", "speed"))
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepspeed")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for memory; a Llama")
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, help="both for memory, float32 for speed")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=30, help="of the Llama")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 512])
    parser.add_argument("--calls", type=int, default=30, help="timed calls at one token; their median counts")
    parser.add_argument("--unbound", action="store_true", help="do not bind each rank to its own cores")
    options = parser.parse_args()
    print(f"{options.ranks} ranks, {describe_machine()}")
    (memory if options.what == "memory" else speed)(options)


if __name__ == "__main__":
    main()
