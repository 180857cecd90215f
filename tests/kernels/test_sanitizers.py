"""Runs each C file in drivers/ against the native library, built with AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardwise import kernels

SOURCES = Path(kernels.__file__).parent / "csrc"
DRIVERS = sorted((Path(__file__).parent / "drivers").glob("*.c"))
CPU = Path("/proc/cpuinfo")
COMPILE = [
    os.environ.get("CC", "cc"),
    *("-std=gnu11", "-O1", "-g1", "-ffp-contract=off", "-pthread", f"-I{SOURCES}"),
    *("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"),
    *("-DINLINE=static inline", "-DUNROLLED="),  # instrumenting the unrolled kernels would take minutes
    *([] if CPU.exists() and "avx512_vnni" in CPU.read_text() else ["-DEMULATE_VNNI"]),
]
RUN = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # the leak checker needs ptrace, which containers often forbid


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, env=RUN, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    (folder / "empty.c").write_text("int main(void) { return 0; }")
    probe = [*COMPILE, folder / "empty.c", "-o", folder / "empty"]
    if not shutil.which(COMPILE[0]) or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("there is no C compiler with sanitizers")
    built = {source: folder / f"{source.stem}.o" for source in sorted(SOURCES.rglob("*.c"))}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: run(*COMPILE, "-c", source, "-o", built[source]), built))
    return list(built.values())


@pytest.mark.parametrize("driver", DRIVERS, ids=lambda driver: driver.stem)
def test_native_code_stays_in_bounds(driver, objects, tmp_path):
    run(*COMPILE, driver, *objects, "-lm", "-o", tmp_path / "driver")
    run(tmp_path / "driver")
