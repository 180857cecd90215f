"""Files hold what `state_dict()` gives: its hooks have their say, and extra state comes along."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.recipes import checkpoint as offline
from tests.checkpoint.support import LLAMA, MLP, trained
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal, assert_identical


class Hooked(models.MLP):
    def __init__(self):
        super().__init__()
        self.gain = torch.tensor([1.0, 2.0])
        self.register_buffer("scratch", torch.ones(3))
        self.register_state_dict_post_hook(remove_scratch)

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state


def remove_scratch(module, state, prefix, metadata):
    del state["scratch"]


def rename(module, state, prefix, metadata):
    state["first.bias"] = state.pop("layers.0.bias")


def compute(module, state, prefix, metadata):
    state["twice"] = next(module.parameters()).detach() * 2


def with_hooks(model, hooks):
    model.gain = torch.tensor([3.0, 5.0])
    for hook in hooks:
        model.register_state_dict_post_hook(hook)
    return model


def save_and_export(folder, stage, hooks):
    engine = trained(stage, steps=0, model=with_hooks(models.seeded(Hooked), hooks))
    engine.save_checkpoint(folder / "run")
    engine.export(folder / "out")


@pytest.mark.parametrize(("stage", "hooks"), [(2, []), (3, [rename]), (3, [compute])])
def test_an_export_is_the_state_dict(stage, hooks, tmp_path):
    expected = dict(with_hooks(models.seeded(Hooked), hooks).state_dict())
    run_ranks(2, save_and_export, tmp_path, stage, hooks)
    assert_identical(load_file(tmp_path / "out/model.safetensors"), expected)
    if compute in hooks:
        with pytest.raises(sw.CheckpointError, match=r"computes twice.*engine\.export"):
            offline.export(tmp_path / "run", tmp_path / "offline")
    else:
        offline.export(tmp_path / "run", tmp_path / "offline")
        assert_identical(load_file(tmp_path / "offline/model.safetensors"), expected)


@pytest.mark.parametrize("source", ["run", "out"])
def test_inference_gets_the_extra_state(source, tmp_path):
    save_and_export(tmp_path, 2, [])
    served = sw.init_inference(Hooked(), checkpoint=tmp_path / source, dtype=torch.float32)
    assert_identical(dict(served.module.state_dict()), dict(with_hooks(models.seeded(Hooked), []).state_dict()))


def test_state_that_is_no_tensor_is_refused_and_has_another_way_out(tmp_path):
    engine = trained(3, steps=0, model=Hooked())
    engine.module.gain = {"calls": 3}
    with pytest.raises(sw.ModelError, match=r"_extra_state .* is a dict.*save_16bit_model"):
        engine.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    engine.save_16bit_model(tmp_path)
    assert torch.load(tmp_path / "pytorch_model.bin")["_extra_state"] == {"calls": 3}


def export_computed_in_parts(folder):
    engine = trained(1, 0, replace(LLAMA, tensor_size=2), model=with_hooks(LLAMA.make_model(), [compute]))
    with pytest.raises(sw.ModelError, match="computes twice"):
        engine.export(folder)


def test_a_hook_that_would_compute_from_a_part_is_refused(tmp_path):
    run_ranks(2, export_computed_in_parts, tmp_path)


def save_16bit(folder):
    return trained(3, steps=4).save_16bit_model(folder)


def test_save_16bit_model_saves_at_stage_3_with_the_default_config(tmp_path):
    assert run_ranks(2, save_16bit, tmp_path) == [True, True]
    assert_equal(torch.load(tmp_path / "pytorch_model.bin"), MLP.reference()["weights"])
