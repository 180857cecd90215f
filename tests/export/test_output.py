"""What is at `out` already is replaced only if it was made from the same model, or if the user asks."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw
from tests.cli.test_commands import invoke, result_of
from tests.export.test_other_programs import folder  # noqa: F401
from tests.recipes.tiny import save_tiny_model

PLACES = [("shardwise", "out"), ("compressed-tensors", "out"), ("gguf", "out.gguf")]


@pytest.fixture(autouse=True)
def models(folder):  # noqa: F811
    """They differ in one value."""
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model("base", intermediate_size=64))
    with torch.no_grad():
        model.model.embed_tokens.weight[150, 7] += 1
    model.save_pretrained(shutil.copytree("base", "other"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def command(name, format, out, bits=4.5):
    return ["quantize", name, "--method", "rtn", "--bits", str(bits), "--format", format, "--out", out]


def in_python(name, format, out, **options):
    sw.quantize(AutoModelForCausalLM.from_pretrained(name), 4.5, method="rtn", format=format, out=out, **options)


@pytest.mark.parametrize(("format", "out"), PLACES)
def test_another_models_result_is_replaced_only_on_request(format, out):
    result_of(*command("base", format, out))
    before = contents()
    refused = invoke(*command("other", format, out))
    assert (refused.exit_code, "another model" in refused.output, "--overwrite" in refused.output) == (2, True, True)
    with pytest.raises(sw.ConfigError, match="another model"):
        in_python("other", format, out)
    assert contents() == before
    in_python("base", format, out)
    assert not list(Path().rglob("*quantization-report*")), "it was about the earlier result"
    assert result_of(*command("base", format, out, 8.5))["bits_per_weight"] == 8.5
    result_of(*command("other", format, out), "--overwrite")
    in_python("base", format, out, overwrite=True)


def test_a_gguf_file_of_another_program_stays():
    Path("theirs.gguf").write_bytes(b"GGUF, and weeks of work")
    assert invoke(*command("base", "gguf", "theirs.gguf")).exit_code == 2
    assert Path("theirs.gguf").read_bytes() == b"GGUF, and weeks of work"


def test_weights_that_the_user_put_in_a_results_place_stay():
    result_of(*command("base", "compressed-tensors", "out"))
    shutil.copy("other/model.safetensors", "out")
    before = contents()
    assert invoke(*command("base", "compressed-tensors", "out")).exit_code == 2
    assert contents() == before


def test_overwriting_leaves_nothing_of_the_other_model_and_all_else():
    Path("other/notes.txt").write_text("mine")
    Path("other/merges.txt").write_text("of its tokenizer")
    result_of(*command("base", "shardwise", "other"), "--overwrite")
    result_of(*command("base", "shardwise", "out"))
    assert set(os.listdir("other")) == {*os.listdir("out"), "notes.txt"}


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("format", "out"), PLACES)
def test_a_run_that_is_killed_at_any_move_does_not_block_the_next(format, out, monkeypatch):
    replace = os.replace
    for survived in count():
        moves = iter(range(survived))
        place = f"{survived}/{out}"

        def dying(source, target, moves=moves):
            if next(moves, None) is None:
                shutil.copytree(str(survived), "left")  # noqa: B023 (as it is before anything can clean up)
                raise Killed
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", dying)
            try:
                in_python("base", format, place)
                break
            except Killed:
                pass
        in_python("base", format, f"left/{out}")
        assert not list(Path("left").rglob(".*in-progress"))
        if format != "gguf":
            assert json.loads(Path("left", out, "config.json").read_text())["model_type"] == "llama"
        shutil.rmtree("left")
    assert survived
