"""The scripts in `examples/`, on a tiny model and reused ranks. `compat/test_trainer.py` runs the Trainer's."""

import io
import json
import os
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.support.models import VOCABULARY, llama, save_word_tokenizer, seeded
from tests.support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[1] / "examples"


def write_text(path):
    """Of 12 rows."""
    path.write_text(" ".join(f"w{word}" for word in seeded(torch.randint, 3, VOCABULARY // 4, (12 * 64,))))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    seeded(llama, intermediate_size=64).save_pretrained(folder / "model")
    save_word_tokenizer(folder / "model")
    write_text(folder / "text.txt")
    return folder / "model", folder / "text.txt"


def run_here(name, *arguments):
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        mock.patch.dict(os.environ, WORLD_SIZE=str(dist.get_world_size())),
        redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue().splitlines()


def run(ranks, name, *arguments):
    return run_ranks(ranks, run_here, name, *arguments)[0]


def figures(lines):
    return [float(line.split()[-1]) for line in lines]


def test_the_plain_loop_fits_its_wave():
    errors = figures(run(2, "plain_loop.py"))
    assert errors[-1] < 0.02  # predicting zero gives 0.5


def test_a_run_resumed_on_another_topology_is_the_unbroken_one(inputs, tmp_path):
    unbroken = run(1, "resume.py", *inputs, tmp_path / "unbroken", "--steps", 5, "--stage", 0)
    first = run(2, "resume.py", *inputs, tmp_path / "broken", "--steps", 3, "--tp", 2)
    second = run(3, "resume.py", *inputs, tmp_path / "broken", "--steps", 5, "--stage", 2)
    assert figures(first + second) == pytest.approx(figures(unbroken), abs=2e-4)  # four digits are printed
    torch.testing.assert_close(
        *(load_file(tmp_path / run / "model/model.safetensors") for run in ("broken", "unbroken"))
    )


def test_moq_reaches_four_bits_and_exports_them(inputs, tmp_path):
    *steps, served = run(2, "moq.py", *inputs, tmp_path / "packed")
    assert [int(line.split()[-2]) for line in steps] == [6] * 2 + [5] * 4 + [4] * 6
    assert figures([served])[0] == pytest.approx(float(steps[-1].split()[3].rstrip(",")), abs=0.1)
    assert len(json.loads((tmp_path / "packed/quantized_config.json").read_text())["matrices"]) == 14


def test_the_custom_policy_trains_as_the_whole_model_does():
    whole, split = (figures(run(ranks, "custom_policy.py")) for ranks in (1, 2))
    assert split == pytest.approx(whole, abs=2e-4)
    assert split[-1] < split[0] / 4


@pytest.mark.exhaustive
def test_the_trainer_example_under_the_launcher(inputs, tmp_path):
    launch = [sys.executable, "-m", "shardwise", "launch", "--num_gpus", "2", "--as-deepspeed"]
    script = [EXAMPLES / "trainer_lora.py", *inputs, tmp_path, "--steps", "6"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(launch + script, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    check_trainer_example(tmp_path)


def check_trainer_example(folder):
    assert len(list(folder.glob("checkpoint-6/global_step6/rank-*.safetensors"))) == 2
    log = json.loads((folder / "checkpoint-6/trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in log]
    assert sum(losses[3:]) < sum(losses[:3])  # an epoch each
    adapter = load_file(folder / "adapter_model.safetensors")
    assert len(adapter) == 2 * 14
    assert all(weight.isfinite().all() and weight.any() for weight in adapter.values())
