"""`released/` holds two runs of two steps, as commit bfaaf35 wrote them. The losses are those with which it went on."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shardwise.recipes.finetune.request import TrainRequest
from shardwise.recipes.finetune.settings import Flags
from shardwise.recipes.lora import LoraFlags
from tests.recipes.runs import run, saved_steps


@pytest.mark.parametrize(
    ("name", "rank", "losses"),
    [("full", None, [5.782369, 5.776399, 5.642895, 5.737007]), ("lora", 2, [5.782369, 5.792703, 5.717828, 5.791722])],
)
def test_a_released_run_goes_on(tmp_path, name, rank, losses):
    folder = shutil.copytree(Path(__file__).with_name("released"), tmp_path / "copy")
    flags = Flags(batch_size=2, lr=0.01, lora=LoraFlags(rank))
    request = TrainRequest(str(folder / "base"), folder / "a.jsonl", folder / name, flags, 4, 16)
    result = run(replace(request, saving=replace(request.saving, keep=1)))
    assert (result["resumed_from"], result["losses"]) == (2, pytest.approx(losses, rel=1e-5))
    assert saved_steps(request.out) == [4]
    assert len(list(request.out.glob("model/*.safetensors"))) == 1
