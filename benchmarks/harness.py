"""What the benchmarks share: starting ranks, counting their memory, and printing ratios with their spread."""

import json
import os
import platform
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Workers are started as files, some by a peer's interpreter, and import from this package.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))


def report(**facts):
    """Called by a rank, to tell the process that started it."""
    if os.environ["RANK"] == "0":
        with open(os.environ["BENCHMARK_REPORT"], "a") as file:
            file.write(json.dumps(facts) + "\n")


def _kilobytes(path, *keys):
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines() if ":" in line)
    return [1024 * int(fields[key].split()[0]) for key in keys]


def shared_memory_bytes():
    return _kilobytes("/proc/meminfo", "Shmem")[0]


def memory_bytes(pids, shared_before):
    """The ranks' summed proportional set size, plus any new shared memory that none of them has mapped."""
    sizes = [_kilobytes(f"/proc/{pid}/smaps_rollup", "Pss", "Pss_Shmem") for pid in pids]
    unmapped = shared_memory_bytes() - shared_before - sum(shared for _, shared in sizes)
    return sum(total for total, _ in sizes) + max(0, unmapped)


def run_job(python, script, arguments, ranks, environment=None):
    """Runs `script` on local ranks, and returns what rank 0 reported, with `peak_bytes`.

    Reading the memory takes processor time, so it is done only while rank 0 reports `sampling=True`.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    shared_before = shared_memory_bytes()
    with tempfile.NamedTemporaryFile("r") as reports, tempfile.TemporaryFile("w+") as log:
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_SIZE": ranks}
        common |= {"OMP_NUM_THREADS": threads, "BENCHMARK_REPORT": reports.name, **(environment or {})}
        common["PATH"] = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"  # DeepSpeed looks for ninja
        processes = []
        for rank in range(ranks):
            variables = {name: str(value) for name, value in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            command = [python, script, json.dumps(arguments)]
            processes.append(subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log))
        facts = {"peak_bytes": 0}
        try:
            while True:
                codes = [process.poll() for process in processes]
                for line in reports.readlines():
                    facts |= json.loads(line)
                if any(codes):
                    log.seek(0)
                    raise RuntimeError(f"{arguments} failed:\n{log.read()[-4000:]}")
                if None not in codes:
                    return facts
                if facts.get("sampling"):
                    try:
                        used = memory_bytes([process.pid for process in processes], shared_before)
                    except (OSError, KeyError):  # a rank has just ended
                        continue
                    facts["peak_bytes"] = max(facts["peak_bytes"], used)
                time.sleep(0.005 if facts.get("sampling") else 0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def made(path, make):
    """`make` writes a draft, so that a run that was stopped leaves nothing under the name."""
    if not path.exists():
        make(draft := path.with_name(f"draft-{path.name}"))
        draft.replace(path)
    return path


def remembered(path, compute):
    return json.loads(made(path, lambda draft: draft.write_text(json.dumps(compute()))).read_text())


def spread(values, digits=2):
    middle, low, high = (f"{value:,.{digits}f}" for value in (statistics.median(values), min(values), max(values)))
    return middle if len(values) == 1 else f"{middle} ({low} to {high})"


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def describe_machine():
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return f"{len(os.sched_getaffinity(0))} cores of {names[0].split(': ')[1] if names else platform.machine()}"
