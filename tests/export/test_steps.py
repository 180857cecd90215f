"""A checkpoint records enough to write, with no model, what `engine.export` writes."""

import json
from dataclasses import replace

import pytest
import safetensors.torch

from shardwise.checkpoint.contents import Key
from shardwise.checkpoint.opening import open_checkpoint
from shardwise.export.sources.steps import run_step
from tests.checkpoint.support import LLAMA
from tests.support import models
from tests.support.training import assert_identical


@pytest.mark.parametrize("make_model", [models.llama, models.mixtral, models.bert, models.t5])
def test_the_recorded_mapping_gives_the_engines_export(make_model, tmp_path):
    engine = replace(LLAMA, make_model=make_model).engine(3)
    engine.export(tmp_path / "model")
    engine.save_checkpoint(tmp_path / "run")
    exported = {}
    with open_checkpoint(tmp_path / "run") as checkpoint:
        ties, recorded = checkpoint.run.ties, checkpoint.run.huggingface
        for step in recorded.export:
            exported |= run_step(
                step, recorded.config, lambda name: checkpoint.read(Key("weight", ties.get(name, name)))
            )
    assert_identical(exported, safetensors.torch.load_file(tmp_path / "model" / "model.safetensors"))
    assert any(step.converter for step in recorded.export) == (make_model is models.mixtral)
    assert recorded.config | {"dtype": "float32"} == json.loads((tmp_path / "model" / "config.json").read_text())
    generation = tmp_path / "model" / "generation_config.json"
    assert recorded.generation_config == (json.loads(generation.read_text()) if generation.exists() else None)
