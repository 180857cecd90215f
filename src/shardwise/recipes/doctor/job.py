"""Checks this installation and this machine, by trying them."""

import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from shardwise.launch.events import Progress, Report
from shardwise.recipes.requests import Job

Launch = Callable[[Job, int, Path, Report], dict[str, Any]]

_SHOWN_PACKAGES = ("torch", "transformers", "peft", "triton", "accelerate", "trl")
_VARIABLES = ("SHARDWISE_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HF_HUB_OFFLINE")
_LITTLE_DISK = 2e9
REINSTALL = "Install shardwise again, with pip's --force-reinstall and --no-cache-dir."


@dataclass(frozen=True)
class Finding:
    """A warning costs speed or room. An error keeps something from working."""

    name: str
    detail: str
    status: Literal["ok", "warning", "error"] = "ok"
    fix: str | None = None


@dataclass(frozen=True)
class DoctorRequest:
    launch: Launch

    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        return lambda report: self._examine(scratch, report)

    def _examine(self, scratch: Path, report: Report) -> dict[str, Any]:
        from shardwise.recipes.doctor import trials

        checks: list[tuple[str, Callable[[], Iterator[Finding]], str]] = [
            ("versions", _versions, REINSTALL),
            ("processor", _processor, REINSTALL),
            ("devices", _devices, "Install a build of torch that suits this machine and its driver."),
            ("kernels", trials.kernels, REINSTALL),
            ("transport", lambda: trials.training(self.launch, scratch), trials.RANKS_FIX),
            ("disk", _disks, "Set TMPDIR and HF_HOME to folders that you can write."),
            ("environment", _environment, ""),
        ]
        findings: list[Finding] = []
        for name, check, fix in checks:
            report(Progress(f"Checking the {name}"))
            try:
                findings.extend(check())
            except Exception as error:  # a broken installation raises anything, and the other checks still tell
                cause = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
                is_setting = "SHARDWISE_" in cause  # such an error has its own remedy
                findings.append(Finding(name, " ".join(cause.split()), "error", None if is_setting else fix))
        return {"ok": all(each.status != "error" for each in findings), "checks": list(map(asdict, findings))}


def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _versions() -> Iterator[Finding]:
    from packaging.requirements import Requirement

    shown = [f"{name} {version}" for name in _SHOWN_PACKAGES if (version := _version(name))]
    own = _version("shardwise") or "(not installed)"
    yield Finding("versions", ", ".join([f"shardwise {own}", f"Python {platform.python_version()}", *shown]))
    for needed in map(Requirement, (_version("shardwise") and metadata.requires("shardwise")) or ()):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            version, wanted = _version(needed.name), f"{needed.name}{needed.specifier}"
            if version is None or not needed.specifier.contains(version, prereleases=True):
                detail = f"{needed.name} is {version or 'missing'}, and shardwise needs {wanted}"
                yield Finding("versions", detail, "error", f"Run: pip install '{wanted}'")


def _processor() -> Iterator[Finding]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    machine = f"{platform.system()} on {platform.machine()}"
    yield Finding("processor", f"{machine}, {cores} usable core(s), {memory / 1e9:.1f} GB of memory")


def _drivers_gpus() -> int:
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, errors="replace", timeout=20)
        return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())
    return 0


def _devices() -> Iterator[Finding]:
    import torch

    if torch.cuda.is_available():
        for index in range(torch.cuda.device_count()):
            card, (free, total) = torch.cuda.get_device_properties(index), torch.cuda.mem_get_info(index)
            torch.ones(8, 8, device=index).matrix_power(2).sum().item()  # fails where torch has no code for the card
            detail = (
                f"GPU {index}: {card.name}, sm_{card.major}{card.minor}, {free / 1e9:.1f} of {total / 1e9:.1f} GB free"
            )
            if card.major < 8 and not torch.version.hip:
                yield Finding("devices", f"{detail}; it has no fast bf16", "warning", "Train with --precision fp16.")
            else:
                yield Finding("devices", detail)
    elif not (count := _drivers_gpus()):
        yield Finding("devices", "no GPU, so ranks run on the CPU")
    else:
        if torch.version.cuda is None:
            fix = f"torch {torch.__version__} is a CPU build. Install a CUDA build: see pytorch.org/get-started."
        elif "CUDA_VISIBLE_DEVICES" in os.environ:
            fix = "Unset CUDA_VISIBLE_DEVICES, unless you mean to use the CPU."
        else:
            fix = f"Update the driver to one for CUDA {torch.version.cuda}, or install a torch for an older CUDA."
        yield Finding("devices", f"the driver shows {count} GPU(s), but torch can use none", "warning", fix)


def _disks() -> Iterator[Finding]:
    from huggingface_hub.constants import HF_HUB_CACHE

    for use, folder, variable in (
        ("scratch files", tempfile.gettempdir(), "TMPDIR"),
        ("models", HF_HUB_CACHE, "HF_HOME"),
    ):
        nearest = next(path for path in (Path(folder), *Path(folder).absolute().parents) if path.exists())
        free, fix = shutil.disk_usage(nearest).free, f"Set {variable} to another folder."
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            yield Finding("disk", f"{use} go to {folder}, which cannot be written", "warning", fix)
        else:
            detail = f"{use} go to {folder}, with {free / 1e9:,.1f} GB free"
            yield Finding("disk", detail, "warning", fix) if free < _LITTLE_DISK else Finding("disk", detail)


def _environment() -> Iterator[Finding]:
    given = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)]
    yield Finding("environment", " ".join(given) or "no variable changes a default")
