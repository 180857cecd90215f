"""MoQ beside the engine's other features, and with the allocation of `quantize` as its target."""

from functools import partial

import pytest
import torch

import shardwise as sw
from tests.quant.calibrated.support import tokens
from tests.quant.support import packed_weights
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical
from tests.train.moq.support import computed_with, first, group, masters, rounded, run_of, second
from tests.train.moq.test_eigenvalues import bowls, drops, expected
from tests.train.moq.test_export import values_of, wide_gpt2, wide_llama

exhaustive = partial(pytest.param, marks=pytest.mark.exhaustive)


def placed(stage, folder, optimizer="none", param="none", groups=-1):
    offload = {"offload_optimizer": {"device": optimizer}, "offload_param": {"device": param}}
    for block in offload.values():
        block |= {"nvme_path": str(folder)} if block["device"] == "nvme" else {}
    return {"zero_optimization": {"stage": stage, "mics_shard_size": groups, **offload}}


def train_resume_and_export(run, folder):
    engine = run.engine(0)
    run.step(engine, 0)
    engine.save_checkpoint(folder / "run", asynchronous=True)
    run.step(engine, 1)
    engine.wait_for_checkpoint()
    unbroken, engine = computed_with(engine), run.engine(0, seed=5)
    engine.load_checkpoint(folder / "run")
    run.step(engine, 1)
    assert_identical(computed_with(engine), unbroken)
    engine.export(folder / "model")
    return masters(engine), unbroken


@pytest.mark.parametrize(
    ("world", "tensor_size", "stage", "place", "dtype"),
    [
        (2, 1, 3, {"optimizer": "nvme", "param": "nvme"}, torch.float32),
        (2, 2, 1, {"optimizer": "cpu"}, torch.bfloat16),
        exhaustive(2, 1, 2, {"optimizer": "nvme"}, torch.bfloat16),
        exhaustive(1, 1, 0, {"optimizer": "nvme"}, torch.float32),
        exhaustive(2, 2, 3, {"optimizer": "cpu", "param": "cpu"}, torch.bfloat16),
        exhaustive(2, 1, 3, {"param": "nvme"}, torch.float32),
        exhaustive(4, 1, 3, {"groups": 2, "optimizer": "nvme", "param": "nvme"}, torch.float32),
        exhaustive(4, 2, 2, {"groups": 1}, torch.float32),
    ],
)
def test_conv1d_trains_resumes_and_exports_wherever_its_state_lies(world, tensor_size, stage, place, dtype, tmp_path):
    """GPT-2 stores [inputs, outputs], so the cuts of ZeRO and of tensor parallelism both split its groups."""
    config = second(group(r"\.h\.", 5, 3, group_size=64)) | placed(stage, tmp_path, **place)
    run = run_of(config | {"bf16": {"enabled": dtype == torch.bfloat16}}, wide_gpt2, 2, tensor_size=tensor_size)
    unrounded, used = run_ranks(world, train_resume_and_export, run, tmp_path)[-1]
    served = sw.init_inference(tmp_path / "model").module
    packed = packed_weights(served)
    assert len(packed) == 8
    for name in packed:
        assert torch.equal(used[name], rounded(unrounded[name], 3, group_size=64, transposed=True).to(dtype)), name
        assert not torch.equal(unrounded[name], seeded(wide_gpt2).get_parameter(name))
    assert_identical({name: weight.to(dtype) for name, weight in values_of(served).items()}, used)


@pytest.mark.parametrize(
    ("world", "stage", "place"),
    [
        (2, 3, {"optimizer": "nvme", "param": "nvme"}),
        (2, 3, {"groups": 1}),
        exhaustive(2, 2, {"optimizer": "cpu"}),
        exhaustive(4, 3, {"groups": 2, "optimizer": "cpu", "param": "cpu"}),
    ],
)
def test_eigenvalues_set_the_same_periods_wherever_the_state_lies(world, stage, place, tmp_path):
    run = bowls(accumulation=1)
    run.config |= placed(stage, tmp_path, **place)
    assert run_ranks(world, drops, run, stage) == [expected([5, 3, 2, 1, 5, 1])] * world


@pytest.mark.parametrize(("make_model", "bits"), [(wide_llama, 4.3), (wide_gpt2, 3.2)])
def test_training_ends_in_the_formats_that_quantize_chose(make_model, bits, tmp_path):
    model = seeded(make_model)
    report = sw.quantize(model, bits, [tokens(seed=seed) for seed in range(2)], out=tmp_path / "calibrated")
    chosen = {name: packed.format for name, packed in packed_weights(model).items()}
    assert len(set(chosen.values())) > 2
    config = second()
    config["compression_training"]["weight_quantization"]["different_groups"] = report.moq_groups(5, period=1)
    run = run_of(config, make_model, 3)
    engine = run.engine(3)
    for step in range(3):
        run.step(engine, step)
    engine.export(tmp_path / "trained")
    served = sw.init_inference(tmp_path / "trained").module
    assert_identical(values_of(served), computed_with(engine))
    assert {name: packed.format for name, packed in packed_weights(served).items()} == chosen


def test_a_forward_pass_that_bypasses_the_engine_is_named_on_a_step_that_measures():
    run = run_of(first(8, 4, period=2, eigenvalue={"enabled": True}), steps=1)
    engine = run.engine(0)
    engine.backward(engine.module(**run.batches[0]).loss)
    with pytest.raises(sw.ShardwiseError, match=r"engine\(\.\.\.\)"):
        engine.step()
