"""MoQ with LoRA, against plain PyTorch that rounds the merged weight and passes the gradient straight through."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.func import functional_call

import shardwise as sw
from shardwise.quant.folder import MANIFEST
from shardwise.recipes.lora import LoraFlags
from tests.recipes.runs import make_request, run, with_flags
from tests.support.adapters import adapted
from tests.support.models import gpt2, llama, seeded
from tests.support.ranks import run_ranks
from tests.support.training import SGD, assert_equal, assert_identical
from tests.support.turns import extra
from tests.train.moq.support import computed_with, first, group, masters, rounded, run_of, second

wide_llama = partial(llama, hidden_size=64, intermediate_size=96)
STEPS = 3


def lora_run(make_base=wide_llama, tensor_size=1):
    """The attention's adapters stay in floats, and the pattern is anchored at the plain model's names."""
    config = second(group(r"^\w+\.\w+\.\d\.mlp\.\w+$", 4, 4, group_size=32))
    return run_of(config, partial(adapted, make_base), STEPS, make_optimizer=SGD, tensor_size=tensor_size)


def reference(run, make_base):
    model, plain = seeded(run.make_model), seeded(make_base)
    layers = {name: each for name, each in model.base_model.model.named_modules() if hasattr(each, "lora_A")}
    optimizer = SGD([param for param in model.parameters() if param.requires_grad])

    def weights():
        for name, layer in layers.items():
            update = layer.lora_B.default.weight @ layer.lora_A.default.weight * layer.scaling["default"]
            merged = layer.base_layer.weight + (update.T if layer.fan_in_fan_out else update)
            on_grid = rounded(merged.detach(), 4 if "mlp" in name else None, True, 1, 32, layer.fan_in_fan_out)
            yield f"{name}.weight", on_grid + (merged - merged.detach())

    for batch in run.batches:
        functional_call(plain, dict(weights()), kwargs=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    plain.load_state_dict(dict(weights()), strict=False)
    return {name: param.detach() for name, param in model.named_parameters()}, plain


def train_and_export(run, stage, folder):
    engine = run.engine(stage)
    for step in range(STEPS):
        run.step(engine, step)
    engine.export(folder)
    return masters(engine)


@pytest.mark.parametrize(
    ("ranks", "stage", "tensor_size", "make_base"),
    [(3, 3, 1, wide_llama), (2, 1, 2, gpt2), extra(1, 0, 1, gpt2), extra(4, 3, 2, wide_llama), extra(2, 2, 1, llama)],
)
def test_training_and_the_export_match_plain_pytorch(ranks, stage, tensor_size, make_base, tmp_path):
    run = lora_run(make_base, tensor_size)
    expected, plain = reference(run, make_base)
    for found in run_ranks(ranks, train_and_export, run, stage, tmp_path):
        assert_equal(found, expected)
    assert (tmp_path / MANIFEST).exists()
    assert_equal(dict(sw.init_inference(tmp_path, dtype=torch.float32).module.state_dict()), dict(plain.state_dict()))


def resumed(run, folder):
    engine = run.engine(3)
    run.step(engine, 0)
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    again = run.engine(1)
    again.load_checkpoint(folder)
    assert_identical(computed_with(again), computed_with(engine))


def test_a_resumed_run_folds_the_loaded_adapter(tmp_path):
    run_ranks(2, resumed, lora_run(), tmp_path)


def test_what_would_give_another_model_is_refused(tmp_path):
    run = lora_run()
    engine, batch = run.engine(0), run.batches[0]
    with engine.module.disable_adapter(), pytest.raises(sw.UsageError, match="cannot be disabled"):
        engine(**batch)
    engine.save_checkpoint(tmp_path)
    with pytest.raises(sw.ModelError, match="MoQ with LoRA"):
        sw.init_inference(seeded(run.make_model), checkpoint=tmp_path)


def test_a_written_adapter_counts_at_once_and_only_once_after_destroy():
    run = lora_run()
    engine, batch = run.engine(0), run.batches[0]
    before, up = (
        engine(**batch).logits,
        engine.module.get_parameter("base_model.model.model.layers.0.mlp.up_proj.lora_B.default.weight"),
    )
    sw.utils.safe_set_full_fp32_param(up, 5 * up.detach())
    after = engine(**batch).logits
    assert not torch.allclose(after, before)
    engine.destroy()
    assert_equal(engine.module.merge_and_unload()(**batch).logits, after)


def test_train_writes_the_merged_model_packed(tmp_path):
    config = first(6, 4, period=2, group_size=32, eigenvalue={"enabled": True, "measure": "fisher", "verbose": True})
    request = replace(make_request(tmp_path, "llama", config, {}, lora=LoraFlags(rank=2)), steps=4)
    with pytest.raises(sw.ConfigError, match="Add --merge"):
        run(request)
    result = run(with_flags(request, lora=LoraFlags(rank=2, merge=True)))
    assert "Fisher matrix's mean eigenvalues" in result["notes"]
    assert (tmp_path / "run" / "model" / MANIFEST).exists()
