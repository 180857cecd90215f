"""The wheel builds, installs, trains and runs int8 with and without a C compiler, and needs no tool at run time."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardwise as sw
from tests.support import models
from tests.support.training import Run, assert_equal

ROOT = Path(__file__).parents[1]
SCRIPT = """
import json, shardwise
from shardwise.kernels import native
from tests.test_install import RUN, int8_outputs

weights = {name: weight.tolist() for name, weight in RUN.train(3)["weights"].items()}
print(json.dumps([shardwise.__file__, native.library() is not None, weights, int8_outputs()]))
"""
RUN = Run(models.MLP, models.batches(models.vector_batch), clipping=0.1)


def int8_outputs():
    torch.manual_seed(0)
    layers = torch.nn.Embedding(9, 40), torch.nn.Linear(40, 70), torch.nn.Tanh(), torch.nn.Linear(70, 5)
    engine = sw.init_inference(torch.nn.Sequential(*layers), dtype=torch.int8)
    return engine(torch.arange(9, device=engine.device)).tolist()


def call(*command, **options):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def source_archive(tmp_path_factory):
    """Wheels are built from it, so that a file missing from either shows."""
    checkout = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src", checkout / "src", ignore=shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    call(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=checkout)
    (archive,) = (checkout / "dist").iterdir()
    return archive


@pytest.mark.parametrize("compiler", [True, False], ids=["compiler", "no compiler"])
def test_the_wheel_installs_and_trains(compiler, source_archive, tmp_path):
    if compiler and not shutil.which("cc"):
        pytest.skip("this machine has no C compiler")
    site, pip = tmp_path / "site", (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
    no_tools = {
        name: value for name, value in os.environ.items() if name not in ("CC", "CUDA_HOME", "SHARDWISE_KERNELS")
    }
    no_tools |= {"PATH": str(tmp_path), "CC": "absent-cc", "CUDA_VISIBLE_DEVICES": ""}
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    call(*pip, "wheel", *offline, source_archive, cwd=tmp_path, env=os.environ if compiler else no_tools)
    (wheel,) = tmp_path.glob(f"shardwise-{sw.__version__}-cp311-abi3-*.whl")  # for every later Python too
    call(*pip, "install", *offline, "--no-compile", "--target", site, wheel, env=no_tools)
    assert modules_in(site) == modules_in(source_archive.parents[1] / "src")
    assert (site / "shardwise/py.typed").exists()
    assert os.access(site / "shardwise/compat/switch/site/deepspeed", os.X_OK)

    no_tools["PYTHONPATH"] = os.pathsep.join(map(str, (site, ROOT)))
    assert call(site / "bin/shardwise", "--version", env=no_tools) == f"shardwise {sw.__version__}\n"
    location, has_native, weights, outputs = json.loads(call(sys.executable, "-c", SCRIPT, env=no_tools, cwd=tmp_path))
    assert Path(location).is_relative_to(site)
    assert has_native == compiler
    torch.testing.assert_close(torch.tensor(outputs), torch.tensor(int8_outputs()), rtol=0, atol=1e-4)
    assert_equal({name: torch.tensor(weight) for name, weight in weights.items()}, RUN.reference()["weights"])


def modules_in(folder):
    return {path.relative_to(folder) for path in folder.glob("shardwise/**/*.py")}
