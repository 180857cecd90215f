"""How preparing the data grows with it: time, peak memory of all processes, and the time when it is cached.

    python -m benchmarks.finetuning.preparing --data chats.jsonl --megabytes 100 1000

The rows of `--data` are repeated up to each size. Nothing remembers a row, so that is no easier than new ones.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import describe_machine, memory_bytes, print_table, shared_memory_bytes
from shardwise.data.census import Census
from shardwise.data.corpus import Corpus


def run(command, cache, until=None):
    """The seconds and the peak memory, up to the end or to the first line that holds `until`."""
    began, peak, shared = time.perf_counter(), 0, shared_memory_bytes()
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as sink:
        process = psutil.Popen(command, env=os.environ | {"SHARDWISE_CACHE": cache}, stdout=sink, stderr=sink)
        text = ""
        while process.poll() is None and not (until and until in (text := text + log.read())):
            with suppress(OSError, KeyError, psutil.Error):
                peak = max(peak, memory_bytes([each.pid for each in (process, *process.children(True))], shared))
            time.sleep(0.2)
        seconds, text = time.perf_counter() - began, text + log.read()
        if process.poll():
            raise subprocess.SubprocessError(text)
        with suppress(psutil.NoSuchProcess):
            process.kill()
        return seconds, peak, text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="conversations or instructions")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    options = parser.parse_args()
    chats = Corpus.find(options.data).documents(Census())
    lines, rows = "".join(json.dumps({"messages": chat.messages}) + "\n" for chat in chats), []
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            with open(path := Path(folder, "chats.jsonl"), "w") as file:
                file.writelines([lines] * round(megabytes * 1e6 / len(lines)))
            train = [sys.executable, "-m", "shardwise", "train", options.model, "--data", path, "--seq-len", "1024"]
            seconds, peak, text = run([*train, "--preview", "--json"], folder)
            first = run([*train, "--batch-size", "1", "--out", f"{folder}/run"], folder, until="Training")[0]
            counts = json.loads(text.splitlines()[-1])
            rows.append(
                (megabytes, counts["tokens"], f"{seconds:.0f}", f"{peak / 1e6:.0f}", f"{counts['padding']:.2%}")
            )
            rows[-1] += (f"{first:.1f}",)
            print(rows[-1], flush=True)
    print(f"{options.model}, {describe_machine()}")
    print_table(("MB", "Tokens", "Seconds", "Peak, MB", "Padding", "Seconds to the first step, cached"), rows)


if __name__ == "__main__":
    main()
