"""Training and decoding in bf16 on this machine's GPUs, beside FSDP2, transformers and, if it is given, DeepSpeed.

    python -m benchmarks.gpu [--peer-python peers/bin/python]

Each round starts every contender anew, in turn. Without a GPU the same code runs on CPU ranks, as a rehearsal.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import describe_machine, print_table, run_job, spread
from benchmarks.training.train import FAST

RANK_SCRIPT = str(Path(__file__).with_name("gpu_rank.py"))
LEAN = {"recompute": "selective", "offload_activations": True, "optimizer_state": "int8"}
LLAMA = {"vocab_size": 49152, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
OFFLOAD = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": torch.cuda.is_available()}}
# The first of each table is what the others are compared with.
TRAINING = {
    "FSDP2": {"library": "fsdp2"},
    "shardwise 3": {"library": "shardwise", "zero": {"stage": 3}},
    "FSDP2, compiled": {"library": "fsdp2", "compile": True},
    "shardwise 3, compiled and fused": {"library": "shardwise", "zero": {"stage": 3}, "keys": FAST},
    "shardwise 3, and lean": {"library": "shardwise", "zero": {"stage": 3}, "keys": FAST | LEAN},
    "shardwise 2": {"library": "shardwise", "zero": {"stage": 2}},
    "shardwise 3, host offload": {"library": "shardwise", "zero": OFFLOAD},
    "DeepSpeed 3": {"library": "deepspeed", "zero": {"stage": 3}},
    "DeepSpeed 2": {"library": "deepspeed", "zero": {"stage": 2}},
    "DeepSpeed 3, host offload": {"library": "deepspeed", "zero": OFFLOAD},
}
DECODING = {
    "transformers": {"library": "transformers"},
    **{f"shardwise {dtype}": {"library": "shardwise", "dtype": dtype} for dtype in ("bf16", "int8", "int4")},
}
TOLERANCE = 0.02  # of a loss in bf16
PACKED_TOLERANCE = 0.25  # plain rounding to 4 bits costs a small model that much; a wrong kernel costs far more


def compare(task, contenders, ranks, options):
    names = [name for name, job in contenders.items() if options.peer_python or job["library"] != "deepspeed"]
    shared = {"task": task, "model": options.model, "tokens": options.tokens, "steps": options.steps}
    runs = {name: [] for name in names}
    for number in range(options.rounds):
        for name in reversed(names) if number % 2 else names:
            python = options.peer_python if contenders[name]["library"] == "deepspeed" else sys.executable
            runs[name].append(run_job(python, RANK_SCRIPT, shared | contenders[name], ranks))
            print(f"round {number + 1}, {name}: {runs[name][-1]['rate']:,.0f} tokens/s", flush=True)
    rows, first = [], runs[names[0]]
    for name, results in runs.items():
        losses, expected = results[0]["losses"], first[0]["losses"]
        allowed = PACKED_TOLERANCE if name.endswith("int4") else TOLERANCE
        if not all(abs(ours - theirs) <= allowed * theirs for ours, theirs in zip(losses, expected, strict=True)):
            sys.exit(
                f"The losses of {name} are {losses}, and those of {names[0]} are {expected}. No times are compared."
            )
        ratios = [ours["rate"] / theirs["rate"] for ours, theirs in zip(results, first, strict=True)]
        memory = statistics.median(result["device_bytes"] for result in results) / 1e6
        rows.append((name, spread([result["rate"] for result in results], 0), spread(ratios), f"{memory:,.0f}"))
    header = f"{task.capitalize()} on {ranks} rank(s)", "Tokens/s", f"Against {names[0]}", "Peak on rank 0's GPU, MB"
    print_table(header, rows)


def random_model(folder, layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(**LLAMA, num_key_value_heads=4, num_hidden_layers=layers, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", help="an interpreter that has deepspeed")
    parser.add_argument("--model", help="a model of the Llama family. Default: random weights, which need no network")
    parser.add_argument("--layers", type=int, default=28, help="of the random model")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2, help="for training")
    parser.add_argument("--tokens", type=int, default=2048, help="for each rank and training step")
    parser.add_argument("--steps", type=int, default=5, help="timed steps or generations; their median counts")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else describe_machine()
    print(options.model or f"A random Llama of {options.layers} layers", "on", device)
    with tempfile.TemporaryDirectory() as folder:
        options.model = options.model or random_model(folder, options.layers)
        compare("training", TRAINING, options.ranks, options)
        compare("decoding", DECODING, 1, options)


if __name__ == "__main__":
    main()
