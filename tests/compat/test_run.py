"""`python -m shardwise.compat.run`."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import importlib.metadata, multiprocessing, sys
import deepspeed, neighbour

def facts():
    return deepspeed.__version__, importlib.metadata.version("deepspeed"), deepspeed.add_config_arguments.__module__

if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(facts) == facts() == ("0.20.3", "0.20.3", "shardwise.compat.api.arguments")
    assert "torch" not in sys.modules
    for statement in ("import deepspeed.sequence", "from deepspeed.runtime import theirs", "import deepspeed.theirs"):
        try:
            exec(statement)
        except ImportError as error:
            print(error)
    print(sys.argv[1:])
    sys.exit(7)
"""


def run(folder, *arguments, **environment):
    command = [sys.executable, "-m", "shardwise.compat.run", *arguments]
    return subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=100
    )


@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_and_its_workers_get_us_in_place_of_an_installed_deepspeed(tmp_path, as_module):
    files = {
        "site/deepspeed/__init__.py": "raise SystemExit('the installed one')",
        "site/deepspeed/theirs.py": "",
        "site/deepspeed-0.1.dist-info/METADATA": "Name: deepspeed\nVersion: 0.1\n",
        "my code/script.py": SCRIPT,
        "my code/neighbour.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    folder, target = (tmp_path / "my code", ["-m", "script"]) if as_module else (tmp_path, ["my code/script.py"])
    done = run(folder, *target, "-m", "a b", "--help", PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 7, done.stderr
    refused, inner, outer, arguments = done.stdout.splitlines()
    assert "deepspeed.sequence needs an attention layer" in refused
    assert "no deepspeed.runtime.theirs" in inner
    assert "no deepspeed.theirs" in outer
    assert arguments == "['-m', 'a b', '--help']"


@pytest.mark.parametrize("arguments", [[], ["-m"], ["absent.py"], ["-m", "absent.inner"], ["-m", ".relative"]])
def test_a_mistake_gets_one_message(tmp_path, arguments):
    done = run(tmp_path, *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr


SRUN = {"SLURM_JOB_ID": "5", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "localhost", "SLURM_NODEID": "0"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "0 0 1"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}, "3 1 4"),
        pytest.param(SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, "0 0 1", marks=pytest.mark.exhaustive),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, "1 1 2"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "Error: MPI started these ranks"),
    ],
)
def test_the_script_finds_its_rank_where_accelerate_looks(tmp_path, variables, expected):
    (tmp_path / "script.py").write_text("import os; print(*map(os.getenv, ('RANK', 'LOCAL_RANK', 'WORLD_SIZE')))")
    done = run(tmp_path, "script.py", **variables)
    assert (done.stdout + done.stderr).startswith(expected)
