"""From flags, files and Slurm's variables to a job, with nothing started."""

import itertools
import os
import shlex
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from shardwise import ConfigError
from shardwise.cli.app import app
from shardwise.config.slurm import expand_nodes
from shardwise.launch.hosts.flags import LaunchFlags
from shardwise.launch.hosts.link import split_reports, ssh_command
from shardwise.launch.hosts.plan import plan_launch

HOSTFILE = "# the cluster\n\na slots=2\n  b\tslots=3  # new\nc slots=1\n"
SRUN = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_NODEID": "1"}
SRUN |= {"SLURM_STEP_NODELIST": "gpu[09-10]", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardwise.launch.hosts.plan.is_this_host", lambda name: name == "localhost")
    monkeypatch.setattr("shardwise.launch.hosts.supervisor.AgentLink", None)
    for name, text in {"train.py": "", "hosts": HOSTFILE, "home/keep": ""}.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    with patch.dict(os.environ, HOME=str(tmp_path / "home")):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


def job(**flags):
    return plan_launch(LaunchFlags(**{"script": "train.py", "hostfile": Path("hosts")} | flags))


@pytest.mark.parametrize(
    ("flags", "slots"),
    [
        ({}, {"a": [0, 1], "b": [0, 1, 2], "c": [0]}),
        ({"include": "b:2,0@a"}, {"a": [0, 1], "b": [0, 2]}),
        ({"exclude": "a@b:1@c:0"}, {"b": [0, 2]}),
        ({"num_nodes": 2, "num_gpus": 1}, {"a": [0], "b": [0]}),
        ({"hostfile": None, "include": "localhost:1,3"}, {"localhost": [1, 3]}),
        ({"hostfile": None, "num_gpus": 2}, {"localhost": [0, 1]}),
    ],
)
def test_which_slots_get_a_rank(flags, slots):
    assert list(job(**flags).slots.items()) == list(slots.items())


def test_chosen_slots_are_the_visible_devices():
    orders = job(include="a@b:2,0").orders("b", ["a", "b"], "a")
    assert (orders.ranks, orders.host_number, orders.variables["CUDA_VISIBLE_DEVICES"]) == (2, 1, "0,2")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hostfile_from_windows_reads_like_a_clean_one(encoding):
    Path("windows").write_text(HOSTFILE, encoding, newline="\r\n")
    assert job(hostfile=Path("windows")).slots == job().slots


@pytest.mark.parametrize(
    ("words", "hostfile", "message"),
    [
        ("", "a slots=1\na slots=2", "line 2: a is listed twice"),
        ("", "a", "line 1: cannot read 'a'"),
        ("", "# none", "no host with a slot"),
        ("", "-oProxyCommand=x slots=1", "is not a host's name"),
        ("", "a;b slots=1", "is not a host's name"),
        ("", "a slots=99999999", "at most 1,024 slots"),
        ("-H missing", None, "Cannot read the hostfile 'missing'"),
        ("-i d", None, "'d' is not among the hosts"),
        ("-i a:2", None, "a has 2 slot(s)"),
        ("-i a:x", None, "cannot read 'a:x'"),
        ("-e a@b@c", None, "leaves no slot"),
        ("-i a -e b", None, "--include and --exclude do not go together"),
        ("-i a --num-gpus 1", None, "--include and --num_gpus"),
        ("--num_nodes 4", None, "but there are 3"),
        ("--num_gpus 0", None, "Give 1 or more"),
        ("--no_ssh", None, "--node_rank 0 to 2"),
        ("--node_rank 1", None, "no effect without --no_ssh"),
        ("--min_elastic_nodes 2", None, "no effect without --elastic_training"),
        ("--elastic_training --min_elastic_nodes 4", None, "there are 3 host(s)"),
        ("--no_python --as-deepspeed", None, "--no_python and --as-deepspeed"),
        (
            "--bind_cores_to_rank --bind_core_list 3-1",
            None,
            "cannot read '3-1'" if sys.platform == "linux" else "Linux",
        ),
        ("--launcher OpenMPI", None, "--launcher OpenMPI is not supported"),
        ("--launcher_args=-x", None, "--launcher_args is not supported"),
        ("--autotuning run", None, "--autotuning is not supported"),
        ("--no_python", "localhost slots=1", "train.py is not a program"),
        ("absent.py", "localhost slots=1", "there is no script absent.py"),
    ],
)
def test_a_mistake_is_one_message(words, hostfile, message):
    Path("hosts").write_text(hostfile or HOSTFILE)
    result = CliRunner().invoke(app, ["launch", "-H", "hosts", *words.split(), "train.py"])
    assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
    assert message in result.output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({}, "-u train.py \0 x"),
        ({"no_local_rank": True, "module": True}, "-u -m train.py x"),
        ({"as_deepspeed": True, "module": True}, "-u -m shardwise.compat.run -m train.py \0 x"),
        ({"script": "shardwise"}, "-u -P -m shardwise x"),
    ],
)
def test_what_a_rank_runs(flags, words):
    assert job(arguments=["x"], **flags).command == [sys.executable, *words.split()]


def test_the_variables_that_go_to_every_host():
    os.environ.update(NCCL_DEBUG="INFO", NCCL_ALGO="Ring", PRIVATE="x")
    Path("home/.deepspeed_env").write_text("A=home\nB=home\nNCCL_ALGO=Tree\n")
    Path(".deepspeed_env").write_bytes(b'\xef\xbb\xbf# note\r\n\r\nexport B="x y"\r\nC=a=$b;\r\nD=\r\n')
    expected = {"A": "home", "B": "x y", "C": "a=$b;", "D": "", "NCCL_DEBUG": "INFO", "NCCL_ALGO": "Tree"}
    assert {name: job().variables.get(name) for name in [*expected, "PRIVATE"]} == expected | {"PRIVATE": None}
    Path(".deepspeed_env").write_text("A=1\nsecret\n")
    with pytest.raises(ConfigError, match="line 2 is not of the form NAME=value"):
        job()


def test_ssh_gets_everything_quoted_and_no_secret():
    variables = {"PYTHONPATH": "a b;'$(c)", "HF_TOKEN": "secret"}
    *options, host, line = ssh_command("a", LaunchFlags("train.py", ssh_port=2222), variables, 60)
    assert (options[-3:], host) == (["-p", "2222", "--"], "a")
    assert "PYTHONPATH=a b;'$(c)" in shlex.split(line)
    assert "secret" not in line


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 60)))
def test_reports_are_told_from_output_however_the_stream_is_cut(cuts):
    stream, bounds = b'50%\r\0x\0shardwise:["round", 1]\nend\0\0shardwise:["a", 2]\n.', [0, *sorted(cuts), None]
    output, reports, rest = b"", [], b""
    for start, stop in itertools.pairwise(bounds):
        text, found, rest = split_reports(rest + stream[start:stop])
        output, reports = output + text, reports + found
    assert (output, reports) == (b"50%\r\0xend\0.", [("round", 1), ("a", 2)])


def test_slurms_node_lists():
    expected = ["gpu09", "gpu10", "gpu7", "r1-n1.ib", "r1-n2.ib", "r3-n1.ib", "r3-n2.ib", "login"]
    assert expand_nodes("gpu[09-10,7],r[1,3]-n[1-2].ib,login") == expected
    for text in ("", "a[1-", "a[2-1]", "a,,b", "a[0-999999999]"):
        with pytest.raises(ConfigError, match="node list"):
            expand_nodes(text)


def test_under_srun_each_launcher_starts_its_own_node():
    os.environ.update(SRUN)
    made = job(hostfile=None, num_gpus=2)
    assert (made.slots, made.remote, made.flags.node_rank) == ({"gpu09": [0, 1], "gpu10": [0, 1]}, set(), 1)
    os.environ["SLURM_STEP_NUM_TASKS"] = "4"
    with pytest.raises(ConfigError, match="ntasks-per-node=1"):
        job(hostfile=None, num_gpus=2)


def test_mpi_does_not_start_a_job_for_each_of_its_processes():
    os.environ.update(SRUN, PMI_RANK="0", PMI_SIZE="1", MPI_LOCALRANKID="0")
    assert job(hostfile=None, num_gpus=2).slots == {"localhost": [0, 1]}
    os.environ["PMI_SIZE"] = "2"
    with pytest.raises(ConfigError, match="MPI started 2 launchers"):
        job(hostfile=None, num_gpus=2)
