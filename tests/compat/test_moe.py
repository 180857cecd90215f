"""`deepspeed.moe` and AutoEP's keys, against what DeepSpeed itself computed and saved."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.checkpoint.deepspeed import open_deepspeed
from shardwise.comm import get_mesh
from tests.compat import moe_runs
from tests.support.ranks import run_ranks
from tests.support.training import assert_equal
from tests.support.turns import extra

FIXTURES = Path(__file__).parents[1] / "fixtures" / "deepspeed-experts"


def test_the_layer_routes_drops_and_balances_as_deepspeeds_does():
    assert_equal(moe_runs.gate_results("shardwise"), load_file(FIXTURES / "gates.safetensors"))


def train(name, stage, resumes):
    mesh = get_mesh()
    engine = moe_runs.engine_of("shardwise", name, stage, mesh.world_size)
    assert engine.expert_size == min(2, mesh.world_size)
    if resumes:
        engine.load_checkpoint(FIXTURES / name)
    steps = range(engine.global_steps, 5)
    return torch.stack([moe_runs.step(engine, name, mesh.rank, mesh.world_size)[0] for _ in steps])


@pytest.mark.parametrize(("name", "ranks", "stage"), [("zero2", 4, 3), ("zero0", 2, 0), extra("autoep", 2, 2)])
def test_training_gives_deepspeeds_losses(name, ranks, stage):
    losses = run_ranks(ranks, train, name, stage, False)[0]
    assert_equal(losses, load_file(FIXTURES / name / "losses.safetensors")["losses"])


@pytest.mark.parametrize(
    ("name", "ranks", "stage"), [("zero2", 2, 3), ("zero2", 1, 0), ("zero0", 2, 1), ("autoep", 2, 3), ("autoep", 1, 0)]
)
def test_deepspeeds_checkpoint_resumes_with_its_optimizer(name, ranks, stage):
    losses = run_ranks(ranks, train, name, stage, True)[0]
    assert_equal(losses, load_file(FIXTURES / name / "losses.safetensors")["losses"][2:])


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("zero2", "layer_1_expert_2_mp_rank_00_model_states.pt"),
        *(("zero0", f"expp_rank_{rank}_mp_rank_00_optim_states.pt") for rank in (0, 1)),
    ],
)
def test_a_missing_file_is_named(name, lost, tmp_path):
    (shutil.copytree(FIXTURES / name, tmp_path / name) / "global_step2" / lost).unlink()
    with pytest.raises(sw.CheckpointError, match=f"lacks {lost}"):
        open_deepspeed(tmp_path / name)


def test_with_no_optimizer_file_only_the_weights_load(tmp_path):
    for path in shutil.copytree(FIXTURES / "zero0", tmp_path / "run").glob("*/expp_rank_*"):
        path.unlink()
    engine = moe_runs.engine_of("shardwise", "zero0", 0, 1)
    with pytest.raises(sw.CheckpointError, match="lacks expp_rank_0_mp_rank_00"):
        engine.load_checkpoint(tmp_path / "run")
    assert engine.load_checkpoint(tmp_path / "run", load_optimizer_states=False)[1] == {}


def test_an_earlier_release_is_known_by_its_layers_though_all_expert_files_are_lost(tmp_path):
    folder = shutil.copytree(FIXTURES / "zero2", tmp_path / "run") / "global_step2"
    states = torch.load(folder / "mp_rank_00_model_states.pt")
    del states["ds_autoep_layers"]
    torch.save(states, folder / "mp_rank_00_model_states.pt")
    assert open_deepspeed(folder.parent).run.client_state == {}
    for path in folder.glob("layer_*"):
        path.unlink()
    with pytest.raises(sw.CheckpointError, match="lacks layer_0_expert_0"):
        open_deepspeed(folder.parent)


@pytest.mark.parametrize("options", [{"k": 5}, {"ep_size": 5}, {"noisy_gate_policy": "Loud"}])
def test_a_bad_argument_is_refused(options):
    with pytest.raises(sw.ConfigError, match=next(iter(options))):
        moe_runs.layer("shardwise", **options)
