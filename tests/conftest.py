import gc
import multiprocessing.forkserver
import os
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import pytest

from tests.support.s3 import bucket, s3_server  # noqa: F401

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ["SHARDWISE_CACHE"] = os.path.join(tempfile.gettempdir(), f"tokens-of-tests-{os.getpid()}")
# Tests and their ranks share the cores, where threads that spin while they wait slow everyone down.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OMP_NUM_THREADS"] = "1"  # as on the ranks: torch rounds differently on another number of threads


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked exhaustive")


def pytest_collection_finish():
    gc.freeze()  # the imports are most of the objects, and none of them is garbage


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    """Started by a test, it would hand that test's variables and folder to all ranks."""
    if "tests.support.ranks" in sys.modules:
        with chdir(Path(__file__).parents[1]):
            multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session", autouse=True)
def token_cache():
    yield
    shutil.rmtree(os.environ["SHARDWISE_CACHE"], ignore_errors=True)


@pytest.fixture(scope="module", autouse=True)
def resting_pools():
    yield
    if ranks := sys.modules.get("tests.support.ranks"):
        ranks.rest_pools()


@pytest.fixture(autouse=True)
def isolation():
    from tests.support.isolation import isolated  # which imports torch, and must follow the variables above

    with isolated(seed=0):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("runs with --exhaustive")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
