"""Quantized generation beside llama.cpp: our 8 and 4 bits against its Q8_0 and Q4_0, with the same threads.

    python -m benchmarks.inference.generate --peer-python peers/bin/python --folder gguf-files

Each contender loads a model once, and then they take turns. llama.cpp runs each case with flash attention on and off,
and a batch with one cache and with one for each sequence; the setting with the best median counts. Decoding is timed
from the first new token to the last, and a prompt from the call to the first new token.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from benchmarks.harness import describe_machine, print_table, spread
from benchmarks.inference.llama_cpp_files import llama_cpp_files

WORKER = str(Path(__file__).with_name("generate_worker.py"))
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
LARGEST_KL = {8: 0.03, 4: 0.7}  # both sides round, each in its own way; a wrong model is off by several nats
SHORT, BATCH = 16, 8


@contextmanager
def worker(python, job):
    environment = os.environ | {"OMP_NUM_THREADS": str(job["threads"])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, WORKER, json.dumps(job)], env=environment, **pipes) as process:

        def ask(method, **arguments):
            time.sleep(0.03)  # the other's threads stop spinning
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{job} failed."))

        try:
            yield ask
        finally:
            process.kill()


def make_cases(model, options):
    """The long prompt is computed once: later runs of it resume from its cache."""
    text = Tokenizer.from_pretrained(model).encode(topics["compound"], add_special_tokens=False).ids
    batch = [text[101 * row :][:SHORT] for row in range(BATCH)]
    cases = {
        f"Decoding after {options.context:,} tokens": ([text[: options.context]], options.steps, True),
        f"Decoding after {SHORT} tokens": (batch[:1], options.steps, False),
        "A prompt of 128 tokens": ([text[:128]], 0, False),
        f"Decoding at batch {BATCH}": (batch, max(1, options.steps // 2), False),
    }
    return {name: dict(zip(("prompts", "steps", "resumes"), case, strict=True)) for name, case in cases.items()}


def peer_settings(case):
    caches = (False, True) if len(case["prompts"]) > 1 else (False,)
    return [{"flash": flash, "unified": unified} for flash in (0, 1) for unified in caches]


def describe(setting):
    return f"flash attention {'on' if setting['flash'] else 'off'}{', one cache' * setting['unified']}"


def divergence(ours, theirs):
    logs = [np.array(rows) - np.logaddexp.reduce(rows, 1, keepdims=True) for rows in (theirs, ours)]
    return (np.exp(logs[0]) * (logs[0] - logs[1])).sum(1)


def check_agreement(ours, peer, cases, bits):
    """It warms both up too. Returns the mean KL between their next tokens, and our memory after the first case."""
    gaps, memory = [], None
    for name, case in cases.items():
        case = case | {"steps": 1}
        if memory is None:
            ours("run", **case, setting=None)
            memory = ours("memory")
        logits = ours("logits", **case, setting=None)
        for setting in peer_settings(case):
            gaps += [*(found := divergence(logits, peer("logits", **case, setting=setting)))]
            if not found.mean() <= 4 * LARGEST_KL[bits]:
                sys.exit(f"{name}: the contenders differ by a KL of {found}, so their times cannot be compared.")
    if not np.mean(gaps) <= LARGEST_KL[bits]:
        sys.exit(f"The contenders differ by a KL of {np.mean(gaps):.3f}, so their times cannot be compared.")
    return np.mean(gaps), memory


def speed(ask, case, setting):
    called, first, *later = ask("run", **case, setting=setting)
    rows, length = np.shape(case["prompts"])
    return rows * len(later) / (later[-1] - first) if later else rows * length / (first - called)


def race(ours, peer, case, rounds):
    """Our speed in each round, and the peer's with its best setting."""
    contenders = [(ours, None, []), *((peer, setting, []) for setting in peer_settings(case))]
    for number in range(rounds):
        for ask, setting, speeds in reversed(contenders) if number % 2 else contenders:
            speeds.append(speed(ask, case, setting))
    _, setting, theirs = max(contenders[1:], key=lambda contender: statistics.median(contender[2]))
    return contenders[0][2], theirs, setting


def compare(model, bits, file, options):
    cases, label = make_cases(model, options), f"{model.rpartition('/')[2]}, {bits} bits"
    job, rows = {"model": model, "bits": bits, "head_bits": options.head_bits, "threads": options.threads}, []
    with ExitStack() as stack:
        peer = stack.enter_context(worker(options.peer_python, job | {"file": str(file)}))
        ours = stack.enter_context(worker(sys.executable, job))
        gap, memory = check_agreement(ours, peer, cases, bits)
        bandwidth = ours("bandwidth")
        print(f"{label}: KL between the contenders {gap:.4f}; memory reads {bandwidth / 1e9:.1f} GB/s", flush=True)
        for name, case in cases.items():
            mine, theirs, setting = race(ours, peer, case, options.rounds)
            count, length = np.shape(case["prompts"])
            cache = count * (length + case["steps"] / 2) * memory["cache"] / memory["cached_tokens"]
            idle = memory["experts"] * (1 - memory["chosen_share"]) ** count  # if they are chosen evenly
            read = statistics.median(mine) / count * (memory["weights"] - idle + cache)
            ratio = spread([a / b for a, b in zip(mine, theirs, strict=True)])
            share = f"{read / 1e9:.1f} ({read / bandwidth:.0%})" if case["steps"] else ""
            rows.append((label, name, spread(mine, 0), spread(theirs, 0), describe(setting), ratio, share))
    needed = memory["weights"] + memory["cache"]
    used = [f"{memory[key] / 1e6:.0f} ({memory[key] / needed:.2f})" for key in ("now", "data", "peak")]
    sizes = (memory["bare"], memory["weights"], memory["cache"])
    return rows, (label, *(f"{size / 1e6:.0f}" for size in sizes), *used, f"{file.stat().st_size / 1e6:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has llama-cpp-python")
    parser.add_argument("--folder", type=Path, required=True, help="keeps llama.cpp's files between runs")
    parser.add_argument("--models", nargs="+", default=MODELS, help="hub ids")
    parser.add_argument("--bits", type=int, nargs="+", choices=LARGEST_KL, default=[*LARGEST_KL])
    parser.add_argument("--head-bits", type=int, default=8, help="of our output layer; a Q4_0 file keeps it at 8")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--context", type=int, default=1000, help="tokens before the long case")
    parser.add_argument("--steps", type=int, default=32, choices=range(1, 256), metavar="N", help="tokens to decode")
    options, began = parser.parse_args(), time.monotonic()
    print(f"{options.threads} threads, {describe_machine()}")
    kinds, results = {bits: f"Q{bits}_0" for bits in options.bits}, []
    for model in options.models:
        files = llama_cpp_files(model, options.folder, options.peer_python, kinds.values())
        results += [compare(model, bits, files[kind], options) for bits, kind in kinds.items()]
    header = ("shardwise, tokens/s", "llama.cpp, tokens/s", "Its setting", "Ratio", "We read, GB/s (of the bandwidth)")
    print_table(("Model", "Case", *header), [row for rows, _ in results for row in rows])
    print(f"\nResident memory at {options.context:,} tokens. The bare interpreter has imported torch, transformers'")
    print("Llama and shardwise. In brackets: against the packed weights plus the cache. The peak includes loading.")
    header = ("Bare", "Packed weights", "KV cache", "Above bare", "Without libraries' code", "Peak", "llama.cpp's file")
    print_table(("MB", *header), [memory for _, memory in results])
    print(f"\nThis took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
