"""The checks that compute something, and compare it with plain PyTorch. Each imports torch itself, which may fail."""

from __future__ import annotations

import copy
import os
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from shardwise.launch.events import Report, ignore
from shardwise.recipes.doctor.job import REINSTALL, Finding, Launch

RANKS_FIX = (
    "Ranks must reach each other over the loopback interface: check GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. On "
    "GPUs, NCCL_DEBUG=INFO says more."
)
_SECONDS_TO_MEET = "120"
_TOLERANCE = 0.02  # of the largest output; the kernels round their activations


def kernels() -> Iterator[Finding]:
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
        yield Finding("kernels", detail, "warning", first + REINSTALL)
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


def training(launch: Launch, scratch: Path) -> Iterator[Finding]:
    """On new ranks: one for each GPU, or two."""
    import torch

    ranks = torch.cuda.device_count() if torch.cuda.is_available() else 2
    with patch.dict(os.environ, SHARDWISE_TIMEOUT=os.environ.get("SHARDWISE_TIMEOUT") or _SECONDS_TO_MEET):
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
