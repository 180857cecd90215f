import json
import os
import sys

import pytest
import torch
from typer.testing import CliRunner

from shardwise.cli.app import app
from shardwise.kernels import native
from shardwise.launch import local as launcher
from shardwise.launch.events import ignore
from shardwise.launch.failure import JobFailed
from shardwise.recipes import doctor
from shardwise.train.optim.update import Updater
from tests.support.ranks import run_ranks


@pytest.fixture
def in_process(monkeypatch):
    """The training step runs here, and not on new ranks."""
    monkeypatch.setattr(launcher, "launch", lambda job, *_: job(ignore))


def examine(status=0):
    done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    checks = json.loads(done.stdout)["checks"]
    return {check["name"]: check for check in sorted(checks, key=lambda check: check["status"] != "ok")}


@pytest.mark.parametrize(
    "where", [pytest.param("here", marks=mark) for mark in (pytest.mark.exhaustive, pytest.mark.gpu)]
)
def test_new_ranks_train(where):
    assert examine()["transport"]["detail"].endswith("equals plain PyTorch's")


@pytest.mark.parametrize(("transport", "status"), [("shm", "ok"), ("gloo", "warning")])
def test_the_transport_in_use_is_named(transport, status, monkeypatch):
    monkeypatch.setattr(launcher, "launch", lambda job, *_: run_ranks(2, job, ignore, transport=transport)[0])
    checks = examine()
    assert checks["transport"]["status"] == status
    assert checks["transport"]["detail"].startswith({"shm": "shared memory;", "gloo": "gloo;"}[transport])
    assert f"torch {torch.__version__}" in checks["versions"]["detail"]


def test_a_wrong_step_is_an_error(in_process, monkeypatch):
    monkeypatch.setattr(Updater, "step", lambda *_: None)
    assert "differs" in examine(status=1)["transport"]["detail"]


def test_ranks_that_fail_are_an_error_and_the_other_checks_go_on(monkeypatch):
    def launch(*_):
        raise JobFailed("rank 1 was killed by SIGSEGV.")

    monkeypatch.setattr(launcher, "launch", launch)
    checks = examine(status=1)
    assert checks["transport"]["detail"] == "rank 1 was killed by SIGSEGV."
    assert checks["disk"]["detail"]


def test_missing_kernels_and_an_old_package_get_their_fixes(in_process, monkeypatch):
    monkeypatch.setattr(native, "library", lambda: None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("SHARDWISE_KERNELS", raising=False)
    monkeypatch.setattr(doctor, "_version", lambda name, real=doctor._version: "0.1" if name == "peft" else real(name))
    text = CliRunner().invoke(app, ["doctor"]).stdout
    assert "Fix: Install a C compiler" in text
    assert "Fix: Run: pip install 'peft>=" in text


def test_a_gpu_that_torch_cannot_use_is_noticed(in_process, monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!{sys.executable} -S\nprint('GPU 0: A card (UUID: GPU-0)')")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "is a CPU build" in examine()["devices"]["fix"]
