"""Commands that a test starts in its own folder, with all that they start in turn."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
LAUNCH = [sys.executable, "-m", "shardwise", "launch"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Command:
    def __init__(self, words, folder, log, variables):
        self.log, self.family = log, {}
        temporary = folder / "tmp"
        temporary.mkdir(exist_ok=True)
        usual = {"TMPDIR": str(temporary), "HOME": str(folder), "CUDA_VISIBLE_DEVICES": ""}
        usual["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, words)),
                cwd=folder,
                env=os.environ | usual | variables,
                stdout=file,
                stderr=file,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
            )

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self):
        """Also those seen earlier, which may since have lost their parents."""
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self.family |= {each.pid: each for each in psutil.Process(self.process.pid).children(recursive=True)}
        return [each for each in self.family.values() if not is_gone(each)]

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, 240)
        assert condition(), self.output
        self.descendants()

    def finish(self):
        """Its exit status, once nothing that it started is left."""
        try:
            status = self.process.wait(240)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it hangs:\n{self.output}") from None
        wait_until(lambda: not self.descendants())
        return status

    def result(self):
        self.finish()
        return json.loads([line for line in self.output.splitlines() if line.startswith('{"status"')][-1])


class Commands:
    def __init__(self, folder):
        self.folder, self.started = folder, []

    def start(self, *words, **variables):
        self.started.append(Command(words, self.folder, self.folder / f"output-{len(self.started)}", variables))
        return self.started[-1]

    def kill_all(self):
        for command in self.started:
            kill(command.descendants())
            command.process.kill()
            command.process.wait()


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
