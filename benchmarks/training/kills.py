"""Kills `shardwise train` at random moments, starts it again on another number of ranks, and compares the loss curves.

    python -m benchmarks.training.kills --data wikitext-2-valid.txt

Each kill is a SIGKILL, for one rank, the command's own process or all of them. Some fall within a save.
Memory is the largest rank's resident set less its mapped files, which other programs on the machine do not move.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import describe_machine, print_table

VOCABULARY, SAVE_EVERY, SETTLED = 1024, 3, 7  # the steps after which an attempt has saved twice
VICTIMS = ("a rank", "the command", "all")


def make_model(folder, data):
    import torch
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train([str(data)], vocab_size=VOCABULARY, special_tokens=["</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token="</s>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 250, "num_hidden_layers": 4, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(
        folder
    )


def megabytes(process):
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024 / 1e6


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Attempt:
    """One command, watched until it has logged a step or has ended."""

    def __init__(self, arguments, work, name, ranks):
        self.out, self.ranks, self.memory, self.step = work / name, ranks, {}, 0
        self._log, self._began = work / "log", time.time()
        words = [work / "model", "--data", arguments.data, "--out", self.out, "--ranks", ranks, "--json"]
        words += [
            "--steps",
            arguments.steps,
            "--save-every",
            SAVE_EVERY,
            "--seq-len=32",
            "--batch-size=12",
            "--lr=1e-3",
        ]
        with self._log.open("w") as log:
            self._command = psutil.Popen(
                [sys.executable, "-m", "shardwise", "train", *map(str, words)],
                env=os.environ | {"TMPDIR": str(work / "tmp"), "OMP_NUM_THREADS": "1"},
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def _last_step(self):
        """0 until this attempt has cut the last one's record back and written to it."""
        with suppress(OSError, ValueError, IndexError):
            if (path := self.out / "metrics.jsonl").stat().st_mtime > self._began:
                return json.loads(path.read_bytes().splitlines()[-1])["step"]
        return self.step

    def _rank_processes(self):
        return [self._command] if self.ranks == 1 else self._command.children()

    def watch(self, until):
        while self._command.poll() is None and self.step < until:
            time.sleep(0.02)
            if (step := self._last_step()) != self.step:
                self.step = step
                with suppress(psutil.NoSuchProcess, OSError, KeyError, ValueError):  # it has just ended
                    self.memory[step] = max(map(megabytes, self._rank_processes()))
        if self._command.poll():
            raise SystemExit(f"The command failed by itself:\n{self._log.read_text()}")

    def kill(self, victim, draw):
        """Returns the seconds until the last of its processes had gone."""
        family = [self._command, *self._command.children(recursive=True)]
        chosen = {"a rank": [draw.choice(self._rank_processes())], "the command": family[:1], "all": family}[victim]
        for process in chosen:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        began = time.monotonic()
        while any(map(is_alive, family)):
            time.sleep(0.01)
        self._command.communicate()
        self.step = self._last_step()
        return time.monotonic() - began

    def losses(self):
        self.watch(float("inf"))
        return json.loads(self._command.communicate()[0].splitlines()[-1])["losses"]

    def settled_memory(self):
        first = min(self.memory, default=0)
        values = [used for step, used in self.memory.items() if step >= first + SETTLED]
        return f"{statistics.median(values):.0f}" if values else ""


def folder_megabytes(folder):
    return f"{sum(path.stat().st_size for path in folder.rglob('*') if path.is_file()) / 1e6:.1f}"


def broken_run(arguments, work):
    draw, rows, ranks = random.Random(arguments.seed), [], 0
    share = arguments.steps // (arguments.kills + 1)  # one kill in each share of the run, so that they span it
    for number in range(arguments.kills + 1):
        ranks = draw.choice([count for count in range(1, arguments.max_ranks + 1) if count != ranks])
        attempt = Attempt(arguments, work, "broken", ranks)
        if number == arguments.kills:
            losses, ending = attempt.losses(), ["", "", ""]
        else:
            attempt.watch(number * share + draw.randrange(SAVE_EVERY * 2, share + 1))
            time.sleep(draw.uniform(0, 0.1))
            seconds = attempt.kill(victim := draw.choice(VICTIMS), draw)
            unfinished = not all((tag / "manifest.json").exists() for tag in attempt.out.glob("checkpoints/*/"))
            ending = [victim, "yes" if unfinished else "no", f"{seconds:.1f}"]
        kept = folder_megabytes(attempt.out / "checkpoints"), folder_megabytes(work / "tmp")
        rows.append([ranks, attempt.step, *ending, attempt.settled_memory(), *kept])
    header = ["Ranks", "Last step", "Killed", "In a save", "All gone, s", "Memory, MB", "Checkpoints, MB", "TMPDIR, MB"]
    print_table(header, rows)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    for name, default in {"--steps": 300, "--kills": 10, "--max-ranks": 4, "--seed": 0}.items():
        parser.add_argument(name, type=int, default=default)
    arguments = parser.parse_args()
    if arguments.max_ranks < 2 or arguments.steps < 2 * SAVE_EVERY * (arguments.kills + 1):
        parser.error(f"it takes 2 ranks or more, and {2 * SAVE_EVERY} steps for each attempt")
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        (work := Path(folder)).joinpath("tmp").mkdir()
        make_model(work / "model", arguments.data)
        broken, curves, rows = broken_run(arguments, work), {}, []
        for ranks in (2, 1):
            attempt = Attempt(arguments, work, f"unbroken-{ranks}", ranks)
            curves[ranks], fifth = attempt.losses(), arguments.steps / 5
            parts = [[used for step, used in attempt.memory.items() if (step - 1) // fifth == n] for n in range(5)]
            rows.append([ranks, *(f"{statistics.median(part):.1f}" if part else "" for part in parts)])
    print_table(["Unbroken, ranks", *(f"Memory in fifth {number + 1}, MB" for number in range(5))], rows)
    whole = curves[2]
    print(
        f"\nThe unbroken run on 2 ranks goes from a loss of {whole[0]:.3f} to {whole[-1]:.3f}. The most that differs:"
    )
    for name, losses in {"with the kills": broken, "unbroken on 1 rank": curves[1]}.items():
        gaps = [abs(ours - theirs) for ours, theirs in zip(losses, whole, strict=True)]
        print(f"  {name}: {float('nan') if sum(gaps) != sum(gaps) else max(gaps):.1e}")


if __name__ == "__main__":
    main()
