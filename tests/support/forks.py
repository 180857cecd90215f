"""`python -m MODULE` in a process that has imported torch already, which is nearly all that a new one costs.

It is a real process with a session, signals and an exit status of its own, and so is each rank that it starts.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.reduction import recv_handle, send_handle

from shardwise.launch.agent import processes, starter
from tests.support.ranks import context


class Forked:
    """As much of `subprocess.Popen` as the tests and the launchers use."""

    def __init__(self, process, stdout=None, stderr=None):
        self._process, self.pid, self.stdout, self.stderr = process, process.pid, stdout, stderr

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("a forked command", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=None):
        with ThreadPoolExecutor(2) as readers:
            texts = readers.map(_read_all, (self.stdout, self.stderr))
            try:
                self.wait(timeout)
            finally:
                self.kill()
            return tuple(texts)


def fork_python(*arguments, ranks=0, setup=None, **environment):
    """The first `ranks` ranks that torchrun or our agent starts for it are forks too. Its output is piped.

    `setup`, a module-level function, is called in it first, and so for those ranks as well.
    """
    (out, out_end), (err, err_end) = context.Pipe(duplex=False), context.Pipe(duplex=False)
    job = [*map(str, arguments)], os.environ | environment, ranks, setup, out_end, err_end
    (process := context.Process(target=_be_the_command, args=job)).start()
    with out, out_end, err, err_end:
        return Forked(process, *(os.fdopen(os.dup(pipe.fileno()), encoding="utf-8") for pipe in (out, err)))


def run_python(*arguments, **options):
    process = fork_python(*arguments, **options)
    stdout, stderr = process.communicate(300)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def _read_all(stream):
    with stream:
        return stream.read()


def _be_the_command(arguments, environment, ranks, setup, stdout, stderr):
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    os.setsid()
    for number, pipe in enumerate((stdout, stderr), 1):
        with pipe:
            os.dup2(pipe.fileno(), number)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    if setup:
        setup()
    # Forked now, before the command has threads, locks or signal handlers that a new interpreter would not inherit.
    spares, popen = [], SubprocessHandler._popen
    for _ in range(ranks):
        ours, theirs = context.Pipe()
        others = [ours, *(pipe for pipe, _ in spares)]
        spare = multiprocessing.get_context("fork").Process(target=_be_a_rank, args=(theirs, others), daemon=True)
        spare.start()
        theirs.close()
        ours.recv()
        spares.append((ours, spare))

    def start_rank(usual, command, env, **options):
        if not spares:
            return usual(command, env=env, **options)
        pipe, spare = spares.pop(0)
        pipe.send((command[1:], env, "pass_fds" in options))
        for leash in options.get("pass_fds", ()):
            send_handle(pipe, leash, spare.pid)
        return Forked(spare)

    SubprocessHandler._popen = lambda handler, command, env: start_rank(partial(popen, handler), command, env)
    processes.Popen = partial(start_rank, subprocess.Popen)
    _run(arguments, environment)


def _be_a_rank(pipe, others):
    for other in others:  # or it would not notice the command's end
        other.close()
    os.setsid()
    pipe.send("ready")
    try:
        orders = pipe.recv()
    except EOFError:
        return
    arguments, environment, is_guarded = orders
    if is_guarded:
        starter.leave_guard(recv_handle(pipe), arguments[arguments.index(starter.__file__) + 2])
    _run(arguments, environment)


def _run(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv = [*arguments[arguments.index("-m") + 1 :]]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
