"""Training checkpoints, ours and DeepSpeed's, against the model that was trained."""

from functools import partial

import peft
import pytest
import torch

import shardwise as sw
from shardwise.errors import ModelError
from shardwise.loading import build_model, open_weights
from tests.checkpoint.deepspeed.synthetic import Net, Trained
from tests.loading.support import load, on_meta
from tests.materialize.support import assert_identical, scrambled, tiny
from tests.support.ranks import run_ranks


def save(build, folder, config=None, **options):
    torch.manual_seed(0)
    model = scrambled(build)
    values = {name: value.clone() for name, value in model.state_dict().items()}
    settings = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam"}, **(config or {})}
    sw.initialize(model=model, config=settings)[0].save_checkpoint(folder, "tag", **options)
    return values


def llama():
    model = tiny("llama")
    model.generation_config.eos_token_id = [2, 9]
    return model


def with_lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def partly_frozen():
    model = llama()
    model.model.norm.requires_grad_(False)
    return model


def assert_has(model, values):
    expected = {name: value.to(model.dtype) for name, value in values.items()}
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_our_checkpoint_gives_the_model_in_the_precision_that_it_trained_in(tmp_path):
    config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}}
    values = run_ranks(2, save, llama, tmp_path / "checkpoints", config)[0]
    for folder, dtype in ("checkpoints", None), ("checkpoints/tag", torch.float32), ("", None):
        model = load(build_model(tmp_path / folder, dtype), tmp_path / folder, ranks=3)
        assert model.dtype == (dtype or torch.bfloat16)
        assert model.generation_config.eos_token_id == [2, 9]
        assert_has(model, values)
    finished = scrambled(llama)
    finished.save_pretrained(tmp_path / "model")
    assert_identical(load(build_model(tmp_path, None), tmp_path), finished)


def test_stacked_experts_are_not_converted_again(tmp_path):
    values = run_ranks(2, save, partial(tiny, "mixtral"), tmp_path)[0]
    assert_has(load(build_model(tmp_path, None), tmp_path), values)


def test_another_models_checkpoint_is_refused_by_name_and_a_backbone_takes_its_part(tmp_path):
    values = run_ranks(2, save, llama, tmp_path)[0]
    for changes, message in [
        ({"num_hidden_layers": 3}, r"Missing from the weights: model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"Not in the model: model\.layers\.1\."),
        ({"intermediate_size": 40}, r"Of another shape: model\.layers\.0\.mlp"),
    ]:
        with pytest.raises(ModelError, match=message):
            open_weights(on_meta(tiny, "llama", **changes), tmp_path)
    with pytest.warns(UserWarning, match="Not used: lm_head"):
        backbone = load(on_meta(tiny, "llama", "LlamaModel"), tmp_path)
    assert_has(backbone, {name[6:]: value for name, value in values.items() if name.startswith("model.")})
    adapted = with_lora()
    adapter = {name: value.clone() for name, value in adapted.state_dict().items() if "lora_" in name}
    loaded = load(adapted, tmp_path).state_dict()
    assert all(torch.equal(loaded[name], value) for name, value in adapter.items())
    assert_has(adapted.unload(), values)


def test_a_peft_run_fills_a_peft_model_and_never_a_bare_one(tmp_path):
    values = run_ranks(2, save, with_lora, tmp_path)[0]
    assert_has(load(on_meta(with_lora), tmp_path), values)
    for attempt in partial(build_model, tmp_path, None), partial(open_weights, llama(), tmp_path):
        with pytest.raises(ModelError, match=r"lacks \S+lora_A.*load_adapter"):
            attempt()


def test_weights_that_the_save_left_out_are_an_error(tmp_path):
    run_ranks(2, save, partly_frozen, tmp_path, exclude_frozen_parameters=True)
    for attempt in partial(build_model, tmp_path, None), partial(open_weights, llama(), tmp_path):
        with pytest.raises(ModelError, match=r"exclude_frozen_parameters, so it lacks model\.norm\.weight"):
            attempt()


@pytest.mark.parametrize(("kind", "argument"), [("zero2", 3), ("zero3", 2), ("universal", 3)])
def test_deepspeeds_zero_checkpoints(tmp_path, kind, argument):
    trained = Trained()
    folder = getattr(trained, kind)(tmp_path, argument)
    assert_identical(load(on_meta(Net), folder), trained.model)
    with pytest.raises(ModelError, match=r"no config\.json"):
        build_model(folder, None)


def test_deepspeeds_checkpoint_is_built_from_a_config_beside_it(tmp_path):
    trained = Trained(partial(tiny, "llama", tie_word_embeddings=False))
    folder = trained.zero3(tmp_path, 2)
    trained.model.config.save_pretrained(tmp_path)
    assert_identical(load(build_model(folder, None), folder, ranks=2, exact_reads=True), trained.model)
