"""`released/` holds two runs of two steps, as commit bfaaf35 wrote them. The losses are those with which it went on."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from shardwise.errors import ConfigError
from shardwise.launch.events import ignore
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


def test_a_released_run_whose_data_now_gives_other_tokens_says_so_once(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("released"), tmp_path / "copy")
    with (folder / "a.jsonl").open("a") as file:  # stands in for a row that is now read otherwise
        file.write('{"text": "a box"}\n')
    request = TrainRequest(str(folder / "base"), folder / "a.jsonl", folder / "full", Flags(), 3)
    with pytest.raises(ConfigError, match="other tokens"):
        run(replace(request, data=Path(shutil.copy(request.data, folder / "b.jsonl"))))
    job = replace(request, steps=None).prepare(1, tmp_path, ignore)
    assert (job.terms.seq_len, job.terms.batch_size, job.terms.config["optimizer.params.lr"]) == (16, 2, 0.01)
    notes = [run(replace(request, steps=steps))["notes"] for steps in (3, 4)]
    assert ["reads the data into other tokens" in each for each in notes] == [True, False]
