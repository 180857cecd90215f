"""Scripts that know nothing of us, through their own launchers, under `shardwise as-deepspeed`."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.recipes.tiny import prose, save_tiny_model
from tests.support.turns import extra

SCRIPTS = Path(__file__).parents[2] / "examples/front_ends"
COMMON = ["base", "text.txt", "out", "--tokens", "16", "--lr", "0.01"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "SHARDWISE_TIMEOUT": "120"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    save_tiny_model(tmp_path / "base")
    (tmp_path / "text.txt").write_text(prose(2000), "utf-8")


def switched(*command, status=0):
    words = [sys.executable, "-m", "shardwise", "as-deepspeed", *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stderr[-5000:]
    return done.stdout + done.stderr


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def losses():
    return [json.loads(line)["loss"] for line in Path("out/losses.jsonl").read_text().splitlines()]


def plain_losses():
    model, curve = AutoModelForCausalLM.from_pretrained("base"), []
    ids = AutoTokenizer.from_pretrained("base")(Path("text.txt").read_text("utf-8")).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)
    for rows in torch.tensor(ids[: 4 * 4 * 16]).view(4, 4, 16):
        (loss := model(rows, labels=rows).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        curve.append(pytest.approx(loss.item(), rel=1e-5))
    return curve


def accelerate(stage, ranks, *flags, script=()):
    plugin = ["--use_deepspeed", "--zero_stage", stage, "--gradient_clipping", 1, "--num_processes", ranks]
    port = [] if "--main_process_port" in flags else ["--main_process_port", free_port()]
    return switched("accelerate", "launch", *plugin, *port, *flags, SCRIPTS / "with_accelerate.py", *COMMON, *script)


@pytest.mark.parametrize(("stage", "resumes"), [(3, False), extra(3, True), extra(2, True)])
def test_accelerate_launch(stage, resumes):
    accelerate(stage, 2)
    assert (Path("out/state/pytorch_model/manifest.json").exists(), losses()) == (True, plain_losses())
    if resumes:
        accelerate(stage, 1, script=["--resume", 2])
        assert losses()[4:] == plain_losses()[2:]


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["standard", "nossh"])
def test_accelerate_launch_on_two_hosts(launcher):
    Path("hosts").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    where = [
        "--num_machines",
        2,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
        "--same_network",
    ]
    where += ["--deepspeed_multinode_launcher", launcher, "--deepspeed_hostfile", "hosts"]
    with ThreadPoolExecutor(2) as hosts:
        list(hosts.map(lambda number: accelerate(3, 2, *where, "--machine_rank", number), range(2)))
    assert losses() == plain_losses()


@pytest.mark.parametrize("stage", [3, extra(2)])
def test_lightnings_trainer_and_fabric(tmp_path, stage):
    script, where = Path(__file__).with_name("lightning_jobs.py"), ["--master_port", free_port(), "--no_local_rank"]
    assert "leave out the hyperparameters activation" in switched(
        "deepspeed", "--num_gpus", 2, *where, script, tmp_path, stage
    )
    assert (tmp_path / "last.ckpt/checkpoint/manifest.json").exists()


@pytest.mark.exhaustive
def test_lightning_starts_its_own_ranks_and_resumes_on_one():
    switched("python", SCRIPTS / "with_lightning.py", *COMMON)
    switched("python", SCRIPTS / "with_lightning.py", *COMMON, "--ranks", 1, "--resume", 2)
    assert losses() == plain_losses() + plain_losses()[2:]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--lora", 2]], ids=str)
def test_grpo_on_one_rank_is_the_plain_script_and_resumes_from_two(flags):
    script = [SCRIPTS / "with_trl.py", *COMMON, *flags]
    subprocess.run([sys.executable, *map(str, script), "--stage", "-1"], check=True, capture_output=True)
    switched("python", *script)
    assert losses()[4:] == pytest.approx(losses()[:4], abs=1e-5)
    switched("deepspeed", "--num_gpus", 2, *script)
    switched("python", *script, "--resume", 2)
    assert len(losses()) == 14


def test_the_switch_reaches_children_and_only_they_lose_the_installed_deepspeed(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/deepspeed.py").write_text("__version__ = 'theirs'")
    (tmp_path / "lib/sitecustomize.py").write_text("import builtins; builtins.customized = 'yes'")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "lib"), os.environ.get("PYTHONPATH", "")]))
    ask = "python -c 'import sys, deepspeed; print(deepspeed.__version__, customized, \"torch\" in sys.modules)'"
    assert switched("sh", "-c", ask) == "0.20.3 yes False\n"
    in_shell = subprocess.check_output(
        f'{ask}; eval "$(python -m shardwise as-deepspeed)"; {ask}', shell=True, text=True
    )
    assert in_shell == "theirs yes False\n0.20.3 yes False\n"
    doctor = "from shardwise.recipes.doctor import _deepspeed; print(next(_deepspeed()).detail)"
    assert "gets shardwise" in switched("python", "-c", doctor)
    assert "Put `python` before" in switched("train.py", status=2)
