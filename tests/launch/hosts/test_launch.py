"""Real launches of ranks that import no torch. The other hosts are addresses of this one, behind a stand-in for ssh."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from shardwise.launch.signals import ECHO_SECONDS
from tests.launch.namespaces import write_ssh
from tests.launch.running import LAUNCH, free_port, kill
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses all of 127.0.0.0/8")
RANK, ADDRESSES = Path(__file__).with_name("rank.py"), ["127.0.0.2", "127.0.0.3"]
AWKWARD = ["--help", "two words", "$$ ${local_rank} $(false) `false` ;'\"", "", "é"]


def start(commands, action, *flags, arguments=(), **variables):
    (commands.folder / ".deepspeed_env").write_text(f"ACTION={action}\n")
    return commands.start(*LAUNCH, "--json", *flags, RANK, *arguments, **variables)


def start_on_two_hosts(commands, action, *flags, reachable=ADDRESSES, **options):
    (commands.folder / "hosts").write_text(f"{ADDRESSES[0]} slots=1\n{ADDRESSES[1]} slots=2\n")
    path = write_ssh(commands.folder, dict.fromkeys(reachable, ()), "127.0.0.1")
    flags = "-H", "hosts", "--force_multi", "--master_port", free_port(), *flags
    return start(commands, action, *flags, PATH=path, **options)


def ranks_of(command, count):
    paths = [command.log.with_name(f"rank-{rank}") for rank in range(count)]
    command.wait_for(lambda: all(path.exists() for path in paths))
    return [json.loads(path.read_text()) for path in paths]


def test_ranks_on_two_hosts_get_their_arguments_and_one_ranks_status_comes_back(commands, tmp_path):
    command = start_on_two_hosts(commands, "7", arguments=AWKWARD)
    ranks = ranks_of(command, 3)
    assert [rank["arguments"] for rank in ranks] == [[f"--local_rank={local}", *AWKWARD] for local in (0, 0, 1)]
    names = "LOCAL_RANK", "LOCAL_SIZE", "WORLD_SIZE", "MASTER_ADDR"
    assert [ranks[2]["variables"][name] for name in names] == ["1", "2", "3", ADDRESSES[0]]
    (tmp_path / "go").touch()
    result = command.result()
    assert (command.process.returncode, result["status"], result["ranks"]) == (7, 7, [3])
    assert result["error"] == f"rank 2 on {ADDRESSES[1]} exited with status 7."
    assert "Traceback" not in command.output


def test_ctrl_c_gives_the_ranks_time_to_save(commands, tmp_path):
    command = start(commands, "save", "--num_gpus", "2")
    ranks_of(command, 2)
    command.process.send_signal(signal.SIGINT)
    assert command.finish() == 130
    assert len(list(tmp_path.glob("saved-*"))) == 2


@pytest.mark.parametrize(
    "end",
    ["all killed", *(pytest.param(end, marks=pytest.mark.exhaustive) for end in ("killed", "twice", "silent", "host"))],
)
def test_no_rank_outlives_its_launcher(commands, end):
    if end == "all killed":
        command = start(commands, "hang", "--num_gpus", "3")
    else:
        command = start_on_two_hosts(commands, "hang", SHARDWISE_HOST_TIMEOUT="3")
    ranks_of(command, 3)
    agents = [each for each in command.descendants() if each.ppid() == command.process.pid]
    if end == "twice":
        for _ in range(2):
            command.process.send_signal(signal.SIGINT)
            time.sleep(2 * ECHO_SECONDS)
    elif end == "silent":
        command.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not command.descendants())
        command.process.send_signal(signal.SIGCONT)
    else:
        kill(agents[-1:] if end in ("host", "all killed") else [])
        if end != "host":
            command.process.kill()
    assert command.finish() == {"twice": 130, "silent": 1, "host": 1}.get(end, -signal.SIGKILL)


def test_a_host_that_ssh_cannot_reach_is_named(commands):
    command = start_on_two_hosts(commands, "end", reachable=ADDRESSES[:1])
    assert f"cannot start the ranks on {ADDRESSES[1]}" in command.result()["error"]
    assert "No route to host" in command.output


@pytest.mark.exhaustive
def test_an_elastic_job_starts_without_it(commands, tmp_path):
    (tmp_path / "go").touch()
    result = start_on_two_hosts(commands, "end", "--elastic_training", reachable=ADDRESSES[1:]).result()
    assert (result["status"], result["ranks"], result["lost_hosts"]) == (0, [2], ADDRESSES[:1])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("status", "starts"), [(1, 3), (2, 1)])
def test_hosts_restart_together(commands, status, starts, tmp_path):
    (tmp_path / "go").touch()
    result = start_on_two_hosts(commands, status, "--elastic_training", "--max_restarts", "2").result()
    assert (result["status"], result["ranks"]) == (status, [3] * starts)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("action", "status"), [("end", 0), ("7", 7)])
def test_without_ssh_every_host_gets_the_status(commands, action, status, tmp_path):
    (tmp_path / "hosts").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    (tmp_path / "go").touch()
    flags = "-H", "hosts", "--no_ssh", "--master_port", free_port(), "--node_rank"
    launchers = [start(commands, action, *flags, number) for number in (1, 0)]
    assert [launcher.finish() for launcher in launchers] == [status] * 2


@pytest.mark.exhaustive
def test_bound_cores_and_a_log_for_each_rank(commands, tmp_path):
    core = max(os.sched_getaffinity(0))
    (tmp_path / "go").touch()
    flags = "--bind_cores_to_rank", "--bind_core_list", core, "--enable_each_rank_log", "logs", "--no_local_rank", "-q"
    command = start(commands, "end", *flags)
    (rank,) = ranks_of(command, 1)
    assert (command.finish(), rank["cores"], rank["arguments"]) == (0, [core], [])
    assert (tmp_path / "logs/rank0.log").read_text() == "rank 0 is up\n"
    assert len(command.output.strip().splitlines()) == 1


@pytest.mark.exhaustive
def test_a_port_in_use_is_a_mistake(commands):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = start(commands, "end", "--num_gpus", "1", "--master_port", taken.getsockname()[1]).result()
    assert result["status"] == 2
    assert "--master_port" in result["error"]
