"""What `shardwise plan` predicts, beside the peak that `shardwise train` then reports; and its time for a 70B model.

    python -m benchmarks.training.plan --data wikitext-2-valid.txt

Each run takes the config that its plan wrote. The peak is the largest rank's, from its start to the exported model.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from typer.testing import CliRunner

from benchmarks.harness import describe_machine, print_table, spread
from shardwise.cli.app import app

SMALL, OTHER = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"
USUAL = {"ranks": 2, "stage": 3, "tp": 1, "seq-len": 128, "batch-size": 2}
# The model, the flags that differ from the usual ones, and where the optimizer's state and the weights go.
CASES = {
    "GPT-2, stage 0": (OTHER, {"stage": 0}),
    "stage 1, 2 micro-batches": (SMALL, {"stage": 1, "batch-size": 4, "micro-batch-size": 1}),
    "stage 2": (SMALL, {"stage": 2}),
    "stage 3, 3 ranks": (SMALL, {"ranks": 3, "batch-size": 3}),
    "stage 3, 1,024 tokens a rank": (SMALL, {"seq-len": 256, "batch-size": 8}),
    "stage 3, bf16, recomputing, rows of 1,024": (SMALL, {"precision": "bf16", "seq-len": 1024, "recompute": True}),
    "stage 3, tensor size 2": (SMALL, {"tp": 2}),
    "stage 3, LoRA": (SMALL, {"lora-rank": 16}),
    "stage 2, optimizer on disk": (SMALL, {"stage": 2}, "nvme", "none"),
    "stage 3, all on disk": (SMALL, {}, "nvme", "nvme"),
    "GPT-2, stage 2, bf16": (OTHER, {"stage": 2, "precision": "bf16", "seq-len": 512}),
    "GPT-2, stage 1, tensor size 2": (OTHER, {"stage": 1, "tp": 2}),
    "GPT-2, one rank, all on disk": (OTHER, {"ranks": 1}, "nvme", "nvme"),
    "GPT-2, bf16, all on disk": (OTHER, {"precision": "bf16"}, "nvme", "nvme"),
}
LLAMA_70B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"max_position_embeddings": 8192}


def shardwise(*words, here=False, **flags):
    """Runs a command in a new process or, which spares the imports, in this one."""
    words = [*words, *(f"--{name}={value}" for name, value in flags.items()), "--json"]
    if here:
        done = CliRunner().invoke(app, words)
    else:
        done = subprocess.run([sys.executable, "-m", "shardwise", *words], capture_output=True, text=True)
    if done.exit_code if here else done.returncode:
        sys.exit(f"shardwise {' '.join(words)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(options, model, changes, optimizer="none", weights="none"):
    flags = USUAL | changes
    recompute = ["--activation-checkpointing"] if flags.pop("recompute", False) else []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "config.json")
        plan = shardwise(
            *("plan", model, "--device=cpu", "--memory=1TB", f"--nvme-path={folder}"),
            *(recompute or ["--no-activation-checkpointing"]),
            here=True,
            **flags,
        )
        (row,) = (r for r in plan["choices"] if (r["offload_optimizer"], r["offload_param"]) == (optimizer, weights))
        for key in ("offload_optimizer", "offload_param"):
            plan["config"]["zero_optimization"][key] = {"device": row[key], "nvme_path": folder}
        path.write_text(json.dumps(plan["config"]))
        text = Path(folder, "text.txt")
        text.write_text(Path(options.data).read_text(encoding="utf-8")[:50_000], encoding="utf-8")
        out = Path(folder, "run")
        run = shardwise("train", model, *recompute, data=text, out=out, config=path, steps=options.steps, **flags)
    return row, run["peak_memory_bytes"]


def time_70b(options):
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        for _ in range(options.rounds):
            start = time.perf_counter()
            plan = shardwise("plan", folder, "--seq-len=4096", ranks=64, memory="80GB", device="cuda", precision="bf16")
            seconds.append(time.perf_counter() - start)
    print(f"70B on 64 GPUs: {len(plan['choices'])} choices in {spread(seconds, 1)} s, imports included.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--folder", help="on a disk, for the runs and their offloaded state")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3, help="of the 70B plan")
    parser.add_argument("--only", nargs="+", help="run the cases whose names contain one of these, or 70B")
    options = parser.parse_args()
    print(describe_machine())
    rows = []
    for name in (name for name in [*CASES, "70B"] if not options.only or any(part in name for part in options.only)):
        if name == "70B":
            time_70b(options)
            continue
        planned, measured = compare(options, *CASES[name])
        predicted = planned["peak_memory_bytes"]
        rows.append((name, f"{predicted / 1e6:,.0f}", f"{measured / 1e6:,.0f}", f"{predicted / measured - 1:+.0%}"))
        print(*rows[-1], {part: round(size / 1e6) for part, size in planned["memory_bytes"].items()}, flush=True)
    if rows:
        print_table(("Run", "Planned, MB", "Measured, MB", "Error"), rows)


if __name__ == "__main__":
    main()
