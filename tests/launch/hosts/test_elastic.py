"""Jobs on two hosts made of network namespaces, one of which is lost."""

import json
import os
import select
import socket
import sys
import threading
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardwise import ConfigError
from shardwise.comm.attempts import fresh_store
from shardwise.comm.network import Lifeline
from shardwise.recipes.finetune.output import lock
from tests.launch.hosts import script
from tests.launch.running import LAUNCH, free_port, kill
from tests.recipes.runs import logged
from tests.recipes.tiny import documents, save_tiny_model, write_records
from tests.support.models import MLP
from tests.support.training import Run, assert_equal
from tests.support.waiting import wait_until

TIMEOUT = {"SHARDWISE_HOST_TIMEOUT": "6"}


def launch(commands, hosts, slots, *words, **variables):
    (commands.folder / "hosts").write_text("".join(f"{address} slots={slots}\n" for address in hosts.addresses))
    flags = "-H", "hosts", "--elastic_training", "--json"
    path = hosts.ssh_path(commands.folder)
    return commands.start(*hosts.enter(0), *LAUNCH, *flags, *words, PATH=path, **TIMEOUT, **variables)


def lose(command, hosts, fault):
    if fault == "cut":
        return hosts.cut()
    namespace = os.stat(f"/run/netns/{hosts.names[fault == 'second killed']}").st_ino
    kill([each for each in command.descendants() if os.stat(f"/proc/{each.pid}/ns/net").st_ino == namespace])


def check_result(folder, began_at, ranks):
    result = json.loads((folder / "result").read_text())
    assert (result["began_at"], result["ranks"]) == (began_at, ranks)
    weights = {name: torch.tensor(values) for name, values in result["weights"].items()}
    assert_equal(weights, Run(MLP, script.BATCHES).reference()["weights"])


@pytest.mark.parametrize(
    ("fault", "slots"),
    [
        ("cut", 1),
        *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [("second killed", 2), ("first killed", 1)]),
    ],
)
def test_a_script_goes_on_with_the_same_global_batch(hosts, commands, fault, slots, tmp_path):
    (tmp_path / ".deepspeed_env").write_text(f"MICRO_BATCH={6 // slots}\nSHARD_SIZE={slots}\n")
    command = launch(commands, hosts, slots, *["--force_multi"] * (fault == "first killed"), script.__file__)
    command.wait_for((tmp_path / "paused").exists)
    lose(command, hosts, fault)
    (tmp_path / "go").touch()
    result = command.result()
    assert (result["status"], result["ranks"]) == (0, [2 * slots, slots]), command.output
    assert result["lost_hosts"] == [hosts.addresses[fault != "first killed"]]
    check_result(tmp_path, began_at=2, ranks=slots)


@pytest.mark.exhaustive
def test_the_train_command_goes_on_along_the_unbroken_loss_curve(hosts, commands, tmp_path):
    save_tiny_model(tmp_path / "model")
    write_records(tmp_path / "data.jsonl", documents(200))
    train = "shardwise train model --data data.jsonl --steps 60 --seq-len 16 --batch-size 6 --save-every 5 --out"
    command = launch(commands, hosts, 2, *train.split(), "broken")
    command.wait_for((tmp_path / "broken/checkpoints/latest").exists)
    hosts.cut()
    assert command.result()["ranks"] == [4, 2], command.output
    assert "Resuming from step" in command.output
    assert commands.start(sys.executable, "-m", *train.split(), "unbroken").finish() == 0
    assert logged(tmp_path / "broken", "loss") == pytest.approx(logged(tmp_path / "unbroken", "loss"), abs=1e-5)


@pytest.mark.exhaustive
def test_plain_torchrun_notices_a_silent_host_and_leaves_no_stale_key_in_the_way(hosts, commands, tmp_path):
    agents = []
    for host, address in enumerate(hosts.addresses):
        settings = f"is_host={int(not host)},last_call_timeout=10,keep_alive_interval=2"
        flags = f"--nnodes 1:2 --max-restarts 2 --rdzv-backend c10d --rdzv-conf {settings} --local-addr {address}"
        words = sys.executable, "-m", "torch.distributed.run", "--rdzv-endpoint", hosts.addresses[0], *flags.split()
        agents.append(commands.start(*hosts.enter(host), *words, script.__file__, MICRO_BATCH="6", **TIMEOUT))
    agents[0].wait_for((tmp_path / "paused").exists)
    hosts.cut()
    (tmp_path / "go").touch()
    assert agents[0].finish() == 0, agents[0].output
    assert "lost its connection, and rank 1 does not answer" in agents[0].output
    check_result(tmp_path, began_at=2, ranks=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", ["script", "train"])
def test_srun_needs_no_other_launcher(hosts, commands, program, tmp_path):
    """With the ranks dealt to the hosts in turn."""
    (tmp_path / "go").touch()
    words = [script.__file__]
    if program == "train":
        save_tiny_model(tmp_path / "model")
        write_records(tmp_path / "data.jsonl", documents(50))
        words = ["-m", "shardwise", "train", "model", "--data", "data.jsonl", "--steps=2", "--seq-len=16", "--out=run"]
    job = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_NODELIST": "192.0.2.[1-2]",
    }
    tasks = []
    for rank in range(3):
        place = {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank % 2), "SLURM_LOCALID": str(rank // 2)}
        tasks.append(commands.start(*hosts.enter(rank % 2), sys.executable, *words, MICRO_BATCH="4", **job, **place))
    assert [task.finish() for task in tasks] == [0] * 3, tasks[0].output
    if program == "train":
        assert "on 3 ranks" in tasks[0].output
    else:
        check_result(tmp_path, began_at=0, ranks=3)


def test_an_attempt_sees_no_key_of_an_earlier_one():
    server = dist.TCPStore("127.0.0.1", int(free_port()), is_master=True, wait_for_workers=False)
    found = []

    def attempt(rank, number):
        time.sleep(0.05 * rank)  # so that rank 0 reads the last attempt's tokens first
        store = fresh_store(rank, 3, 300)
        if rank == 2:
            store.set("address", str(number))
        found.append(int(store.get("address")))

    with patch.dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(server.port)):
        for number in range(2):
            threads = [threading.Thread(target=attempt, args=(rank, number)) for rank in range(3)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    assert found == [0, 0, 0, 1, 1, 1]


def test_a_lifeline_breaks_when_its_process_ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        line = Lifeline(*listener.getsockname(), 5)
        select.select([listener], [], [])  # it has connected
        assert not line.broken
    wait_until(lambda: line.broken)


def test_a_restart_waits_for_its_own_jobs_lock_and_for_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "ours")
    cut_off = lock.holding(tmp_path)
    cut_off.__enter__()
    with patch.dict(os.environ, TORCHELASTIC_RUN_ID="our"), pytest.raises(ConfigError, match="another"):
        lock.check_free(tmp_path)
    threading.Timer(0.3, cut_off.__exit__, (None, None, None)).start()
    lock.check_free(tmp_path)
