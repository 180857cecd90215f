"""Checks this installation and this machine, by trying them. Each check imports torch itself, as that may fail."""

import copy
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

from shardwise.launch.events import Job, Progress, Report, ignore
from shardwise.train.host_memory import host_memory

_SHOWN_PACKAGES = ("torch", "transformers", "peft", "triton", "accelerate", "trl")
_VARIABLES = ("SHARDWISE_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HF_HUB_OFFLINE")
_LITTLE_DISK = 2e9
_REINSTALL = "Install shardwise again, with pip's --force-reinstall and --no-cache-dir."
_RANKS_FIX = (
    "Ranks must reach each other over the loopback interface: check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. On "
    "GPUs, NCCL_DEBUG=INFO says more."
)
_SECONDS_TO_CONNECT = "120"
_TOLERANCE = 0.02  # of the largest output; the kernels round their activations


@dataclass(frozen=True)
class Finding:
    """A warning costs speed or room. An error keeps something from working."""

    name: str
    detail: str
    status: Literal["ok", "warning", "error"] = "ok"
    fix: str | None = None


class DoctorRequest:
    def prepare(self, ranks: int, scratch: Path, report: Report) -> Job:
        return lambda report: self._examine(scratch, report)

    def _examine(self, scratch: Path, report: Report) -> dict[str, Any]:
        checks: list[tuple[str, Callable[[], Iterator[Finding]], str]] = [
            ("versions", _versions, _REINSTALL),
            ("processor", _processor, _REINSTALL),
            ("devices", _devices, "Install a build of torch that suits this machine and its driver."),
            ("kernels", _kernels, _REINSTALL),
            ("transport", lambda: _training(scratch), _RANKS_FIX),
            ("disk", _disks, "Set TMPDIR and HF_HOME to folders that you can write."),
            ("deepspeed", _deepspeed, _REINSTALL),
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
    machine = f"{platform.system()} on {platform.machine()}"
    yield Finding("processor", f"{machine}, {cores} usable core(s), {host_memory() / 1e9:.1f} GB of memory")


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


def _kernels() -> Iterator[Finding]:
    import torch

    from shardwise.formats import Format, dequantize
    from shardwise.kernels import native, product, quantize

    generator = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(rows, 96, generator=generator) for rows in (40, 3))
    packed = quantize(weight, Format(8))
    expected = inputs @ dequantize(packed).T

    def is_right(output: torch.Tensor) -> bool:
        return bool((output.cpu() - expected).abs().max() <= _TOLERANCE * expected.abs().max())

    if not is_right(product(inputs, packed)):
        yield Finding("kernels", "an int8 product is wrong", "error", "Set SHARDWISE_KERNELS=torch, and report this.")
    elif (library := native.library()) is not None:
        forced = os.environ.get("SHARDWISE_KERNELS")
        # The library took the first that this processor has, so selecting that again changes nothing.
        usable = (name for name in native.INSTRUCTION_SETS if library.sw_select(name.encode()))
        chosen = forced if forced in native.INSTRUCTION_SETS else next(usable)
        yield Finding("kernels", f"native, {chosen}; an int8 product is right")
    elif os.environ.get("SHARDWISE_KERNELS") == "torch":
        yield Finding("kernels", "PyTorch's operators, which are slower", "warning", "Unset SHARDWISE_KERNELS.")
    else:
        first = "" if shutil.which("cc") else "Install a C compiler (gcc or clang). "
        detail = "PyTorch's operators, which are slower: the native library was not built"
        yield Finding("kernels", detail, "warning", first + _REINSTALL)
    if not torch.cuda.is_available():
        return
    from shardwise.kernels.gpu.products import triton_product

    try:
        right = is_right(triton_product(inputs.cuda(), packed.map(torch.Tensor.cuda)))
        fault = None if right else "its int8 product is wrong"
    except Exception as error:  # Triton raises many kinds
        fault = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    if fault is None:
        yield Finding("kernels", "Triton on the GPU; an int8 product is right")
    else:
        fix = "Install a C compiler, which Triton needs." if not shutil.which("cc") else None
        fix = fix if find_spec("triton") else "Install the version of triton that your torch asks for."
        yield Finding("kernels", f"quantized weights run slowly on the GPU, without Triton ({fault})", "warning", fix)


def _training(scratch: Path) -> Iterator[Finding]:
    """On new ranks: one for each GPU, or two."""
    import torch

    from shardwise.launch.local import launch

    ranks = torch.cuda.device_count() if torch.cuda.is_available() else 2
    with patch.dict(os.environ, SHARDWISE_TIMEOUT=os.environ.get("SHARDWISE_TIMEOUT") or _SECONDS_TO_CONNECT):
        result = launch(train_a_step, ranks, scratch, ignore)
    transport = result["transport"]
    detail = f"{transport}; a stage-3 step on {ranks} rank(s)"
    if not result["equal"]:
        yield Finding("transport", f"{detail} differs from plain PyTorch's", "error", "Do not train here. Report this.")
    elif transport != "gloo":
        yield Finding("transport", f"{detail} equals plain PyTorch's")
    else:
        fix = "Shared memory is quicker. It needs Linux, the native kernels, and /proc."
        fix = "Unset SHARDWISE_TRANSPORT." if os.environ.get("SHARDWISE_TRANSPORT") == "torch" else fix
        yield Finding("transport", f"{detail} equals plain PyTorch's", "warning", fix)


def train_a_step(report: Report) -> dict[str, Any]:
    """A rank's job."""
    import torch
    from torch import nn

    from shardwise.comm import get_mesh
    from shardwise.train import initialize

    torch.manual_seed(0)
    mesh, plain = get_mesh(), nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 3))
    model, rows = copy.deepcopy(plain), torch.randn(mesh.world_size, 5, 7)
    config = {"train_micro_batch_size_per_gpu": 5, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
    engine = initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.5), config=config)[0]
    engine.backward(engine(rows[mesh.rank].to(engine.device)).square().mean())
    engine.step()
    plain(rows).square().mean().backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    with torch.no_grad():
        equal = torch.allclose(engine(rows.to(engine.device)).cpu(), plain(rows), atol=2e-3)  # a GPU may use TF32
    return {"transport": mesh.everyone.name, "equal": all(mesh.share(equal))}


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


def _deepspeed() -> Iterator[Finding]:
    """What `import deepspeed` gives a script that is started as this command was."""
    switch = "`shardwise as-deepspeed COMMAND` gives it shardwise"
    if (version := _version("deepspeed")) is None:
        yield Finding("deepspeed", f"a script finds none; {switch}")
    elif metadata.metadata("deepspeed")["Summary"] == "shardwise":
        yield Finding("deepspeed", f"a script gets shardwise, as version {version}")
    else:
        yield Finding("deepspeed", f"a script gets the installed DeepSpeed {version}; {switch}")


def _environment() -> Iterator[Finding]:
    given = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)]
    yield Finding("environment", " ".join(given) or "no variable changes a default")
