"""A rank's peak memory in `shardwise train --lora-rank`, with the base in floats and packed.

python -m benchmarks.training.qlora --data wikitext-2-valid.txt
"""

import argparse
import json
import subprocess
import sys
import tempfile

from benchmarks.harness import describe_machine, print_table

BASES = {"fp32": [], "4 bits": ["--base-bits", "4"]}
RUN = ["--lora-rank", "8", "--ranks", "2", "--stage", "3", "--steps", "3", "--seq-len", "64", "--batch-size", "2"]


def train(model, data, flags):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "shardwise", "train", model, "--data", data, "--out", out, "--json"]
        done = subprocess.run([*command, *RUN, *flags], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options, rows = parser.parse_args(), []
    print(f"{options.model}, {' '.join(RUN)}, {describe_machine()}")
    for base, flags in BASES.items():
        result = train(options.model, options.data, flags)
        memory, speed = result["peak_memory_bytes"] / 1e6, result["tokens_per_second"]
        rows.append((base, f"{memory:,.0f}", f"{speed:.0f}", f"{result['losses'][0]:.3f}"))
    print_table(("Base", "Peak memory of a rank, MB", "Tokens/s", "First loss"), rows)


if __name__ == "__main__":
    main()
