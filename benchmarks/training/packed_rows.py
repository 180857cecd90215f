"""The peak of a pass's tensors on a packed row of a narrow model, with shardwise and with transformers' dense mask.

python -m benchmarks.training.packed_rows [--lengths 4096 16384] [--window 1024]
"""

import argparse
import itertools
import time

import torch
from transformers import MistralConfig, MistralForCausalLM

import shardwise as sw
from benchmarks.harness import describe_machine, print_table

NARROW = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def measure(is_ours, length, options):
    torch.manual_seed(0)
    model = MistralForCausalLM(MistralConfig(**NARROW, **HEADS, sliding_window=options.window))
    model = sw.initialize(model=model, config={"train_batch_size": 1})[0] if is_ours else model
    ids, positions = torch.randint(512, (1, length)), torch.arange(length)[None] % (length // options.documents)
    start = time.perf_counter()
    with torch.profiler.profile(profile_memory=True) as profile:
        (loss := model(input_ids=ids, labels=ids, position_ids=positions, use_cache=False).loss).backward()
    seconds = time.perf_counter() - start
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    peak = max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
    return peak, seconds, loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs=2, default=[4096, 16384])
    parser.add_argument("--documents", type=int, default=4, help="in a row")
    parser.add_argument("--window", type=int)
    options, rows = parser.parse_args(), []
    print(describe_machine())
    for name, is_ours in ("shardwise", True), ("transformers", False):
        short, long = (measure(is_ours, length, options) for length in options.lengths)
        sizes = f"{short[0] / 1e6:,.1f}", f"{long[0] / 1e6:,.1f}", f"{long[0] / short[0]:.2f}"
        rows.append((name, *sizes, f"{long[1]:.1f}", f"{long[2]:.5f}"))
    lengths = (f"MB at {length:,}" for length in options.lengths)
    print_table(("Contender", *lengths, "Ratio", "Seconds at the longer", "Its loss"), rows)


if __name__ == "__main__":
    main()
