import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from shardwise.quant.folder import MANIFEST, WEIGHTS, QuantizedFolder
from tests.cli.test_commands import invoke
from tests.quant.support import packed_weights
from tests.support.models import ResNet, gpt2, image_batch, llama, seeded
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical
from tests.train.moq.support import computed_with, first, group, run_of, second

FIXTURE = Path(__file__).parents[2] / "fixtures" / "quantized-v1"
wide_llama = partial(llama, hidden_size=64, intermediate_size=100)


def wide_gpt2():
    return transformers.GPT2LMHeadModel(gpt2().config.__class__(**gpt2().config.to_dict() | {"n_embd": 64}))


def export(run, stage, folder, steps=2):
    engine = run.engine(stage)
    for step in range(steps):
        run.step(engine, step)
    engine.export(folder)
    return computed_with(engine)


def kinds(folder):
    manifest = json.loads((folder / MANIFEST).read_text())
    return len(manifest["matrices"]), len(manifest.get("runs", ()))


def values_of(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


@pytest.mark.parametrize(
    ("make_model", "config", "tensor_size", "expected"),
    [
        (wide_llama, first(5, 4, group_size=32, quantize_algo={"rounding": "stochastic"}), 2, (15, 0)),
        (wide_llama, first(8, 8, quantize_groups=4, quantize_type="asymmetric"), 1, (14, 1)),
        (wide_llama, second(group("mlp", 2, 2), group("q_proj", 1, 1), group("embed", 12, 12)), 1, (6, 3)),
        (wide_gpt2, first(3, 3, group_size=32), 1, (10, 0)),
        (wide_gpt2, first(6, 6, quantize_groups=8), 2, (2, 8)),
    ],
)
def test_inference_gets_the_weights_that_training_had(tmp_path, make_model, config, tensor_size, expected):
    run = run_of(config, make_model, tensor_size=tensor_size)
    trained = run_ranks(2, export, run, 3, tmp_path)[0]
    assert kinds(tmp_path) == expected
    served, plain = sw.init_inference(tmp_path), make_model().eval()
    assert_identical(values_of(served.module), trained)
    assert len(packed_weights(served.module)) == expected[0]
    plain.load_state_dict(trained, strict=False)
    ids = run.batches[0]["input_ids"]
    logits = plain(ids).logits
    assert (served(ids).logits - logits).norm() < 0.02 * logits.norm()  # the kernels round their inputs
    assert served.generate(ids[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 5)


def four_linears():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))


def test_an_int8_export_of_a_plain_module_shrinks_and_reloads(tmp_path):
    config, x = {"train_batch_size": 1, "optimizer": {"type": "Adam"}}, torch.randn(3, 256)
    sw.initialize(model=seeded(four_linears), config=config)[0].export(tmp_path / "floats")
    engine = sw.initialize(model=seeded(four_linears), config=config | first(8, 8))[0]
    engine.backward(engine(x).square().mean())
    engine.step()
    engine.export(tmp_path / "int8")
    floats, int8 = (sum(path.stat().st_size for path in (tmp_path / name).iterdir()) for name in ("floats", "int8"))
    assert int8 <= 0.3 * floats
    served = sw.init_inference(four_linears(), checkpoint=tmp_path / "int8")
    assert_identical(values_of(served.module), computed_with(engine))
    assert (served(x) - engine(x)).norm() < 0.02 * engine(x).norm()


def test_convolutions_buffers_and_zero_points_out_of_range(tmp_path):
    engine = run_of(first(4, 4, quantize_type="asymmetric"), ResNet, make_batch=image_batch).engine(3)
    engine.export(tmp_path / "convolutions")
    served = sw.init_inference(ResNet(), checkpoint=tmp_path / "convolutions")
    assert_identical(values_of(served.module), computed_with(engine))
    engine = run_of(first(4, 4, quantize_type="asymmetric"), four_linears).engine(1)
    engine.module[0].weight.data += 1  # an edit, which the export rounds first
    engine.export(tmp_path / "positive")
    served = sw.init_inference(four_linears(), checkpoint=tmp_path / "positive")
    assert_identical(values_of(served.module), computed_with(engine))
    assert kinds(tmp_path / "positive") == (3, 1)
    assert served.module[0].weight.min() > 0.9


def test_in_bf16_the_export_has_the_weights_before_their_cast(tmp_path):
    trained = export(run_of(first(5, 5) | {"bf16": {"enabled": True}}), 2, tmp_path)
    assert_identical(
        {name: each.bfloat16() for name, each in values_of(sw.init_inference(tmp_path)).items()},
        {f"module.{name}": each for name, each in trained.items()},
    )


def test_floats_before_the_offset_and_in_a_blend_and_each_export_replaces_the_last(tmp_path, caplog):
    blend = {"enabled": True, "quantize_change_ratio": 0.5}
    run = run_of(second(group("mlp", 5, 4, 4), group("attn", 4, 4), schedule_offset=1, fp16_mixed_quantize=blend))
    engine = run.engine(1)
    (tmp_path / "tokenizer.json").write_text("{}")
    stages = [("MoQ begins after update 1", 0), ("after 1 more update", 0), ("", 14), ("", 14), ("after 2 more", 8)]
    for step, (warning, packed) in enumerate(stages):
        caplog.clear()
        engine.export(tmp_path)
        assert warning in caplog.text
        assert bool(warning) == ("in floats" in caplog.text)
        assert ("not reached target_bits for model.layers.0.mlp" in caplog.text) == (0 < step < 4)
        assert (tmp_path / "model.safetensors").exists() != (tmp_path / WEIGHTS).exists() == bool(packed)
        served = sw.init_inference(tmp_path).module
        assert_identical(values_of(served), computed_with(engine))
        assert len(packed_weights(served)) == packed
        run.step(engine, step)
    assert (tmp_path / "tokenizer.json").exists()
    run_of({}).engine(0).export(tmp_path, overwrite=True)
    assert not list(tmp_path.glob("quantized*"))


def fail_to_export(folder):
    engine = run_of(first()).engine(3)
    with pytest.raises(sw.ShardwiseError, match=r"pytorch_model\.bin exists"):
        engine.export(folder)
    weight = engine.module.lm_head.weight
    sw.utils.safe_set_full_fp32_param(weight, torch.zeros(weight.shape).index_fill(0, torch.tensor(66), torch.nan))
    with pytest.raises(sw.ShardwiseError, match=r"embed_tokens\.weight hold NaN"):
        engine.export(folder / "new")


def test_a_failure_reaches_every_rank_and_writes_nothing(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    run_ranks(2, fail_to_export, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["pytorch_model.bin"]


@pytest.mark.parametrize(
    "config",
    [
        first(5, 4, group_size=32, quantize_algo={"rounding": "stochastic"}),
        first(4, 4, quantize_type="asymmetric", fp16_mixed_quantize={"enabled": True, "quantize_change_ratio": 0.2}),
    ],
)
def test_a_checkpoint_gives_the_weights_that_training_had(tmp_path, config):
    run = run_of(config, wide_gpt2)
    run.step(engine := run.engine(0), 0)
    engine.save_checkpoint(tmp_path / "run")
    assert invoke("checkpoint", "export", str(tmp_path / "run"), "--out", str(tmp_path / "model")).exit_code == 0
    for folder in "model", "run":
        assert_identical(values_of(sw.init_inference(tmp_path / folder).module), computed_with(engine))


def test_runs_of_version_1_stay_readable():
    expected = load_file(FIXTURE / "runs-expected.safetensors")
    with QuantizedFolder(FIXTURE / "runs").verified() as folder:
        assert_identical({name: folder.read(name) for name in folder.specs}, expected)


@pytest.mark.parametrize(
    "change",
    [{"bits": 17}, {"bits": 5}, {"line": 7}, {"group_size": 0}, {"shape": [2**61, 4]}, {"shape": 3}, {"more": 1}],
)
def test_a_damaged_entry_is_refused(tmp_path, change):
    manifest = json.loads((shutil.copytree(FIXTURE / "runs", tmp_path / "runs") / MANIFEST).read_text())
    manifest["runs"]["binary"] |= change
    (tmp_path / "runs" / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(sw.ModelError, match="binary"):
        QuantizedFolder(tmp_path / "runs")
