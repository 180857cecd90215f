import pytest
import torch
from transformers import AutoTokenizer

import shardwise as sw
from shardwise.cli.commands.demo import _summarize
from shardwise.launch.events import Note, ignore
from shardwise.recipes.demo import DemoRequest
from tests.cli.test_commands import invoke
from tests.recipes.tiny import save_tiny_model
from tests.support.ranks import run_ranks


def on_reused_ranks(job, ranks, scratch, report):
    assert ranks == 2
    return run_ranks(ranks, job, ignore)[0]


def test_the_whole_life(tmp_path):
    base, events = save_tiny_model(tmp_path / "base", intermediate_size=64, max_position_embeddings=128), []
    request = DemoRequest(
        on_reused_ranks, out=tmp_path / "kept", model=str(base), steps=(1, 2), calibration_tokens=1024
    )
    result = request.prepare(1, tmp_path, ignore)(events.append)
    assert (result["resumed_from"], len(result["losses"])) == (1, 2)
    assert any("stage 0 on 1 rank" in event.text for event in events if isinstance(event, Note))
    assert result["bits_per_weight"] <= 4.5
    assert 0 < result["kl"] < 1
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = torch.tensor([tokenizer.encode(result["prompt"])])
    ids = sw.init_inference(result["path"]).generate(prompt, max_new_tokens=48, repetition_penalty=1.2)
    assert result["prompt"] + result["text"] == tokenizer.decode(ids[0], skip_special_tokens=True)
    assert result["picture"] in _summarize(result)


@pytest.mark.parametrize("out", [".", "notes.txt"])
def test_a_place_that_is_taken(tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    result = invoke("demo", "--out", str(tmp_path / out))
    assert (result.exit_code, "not an empty folder" in result.output) == (2, True)
