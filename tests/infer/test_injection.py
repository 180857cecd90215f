"""What `init_inference` makes of a model, against the same model in plain transformers."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardwise as sw
from shardwise.materialize.source import Source
from tests.infer.serving import (
    assert_same_logits,
    assert_unchanged,
    build,
    logits,
    matrix_products,
    prompts,
    serve,
    snapshot,
)
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.tiny.architectures import ARCHITECTURES, logits_of
from tests.support.turns import extra


def matches_transformers(name):
    reference, inputs, engine = build(name), ARCHITECTURES[name].inputs(), serve(build(name))
    expected, output = reference(**inputs), engine(**inputs)
    real = slice(None) if name == "clip" else inputs["attention_mask"].bool()
    torch.testing.assert_close(logits_of(output)[real], logits_of(expected)[real], rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(output.loss, expected.loss)
    assert not output.loss.requires_grad
    assert [name for name, _ in engine.module.named_parameters()] == [name for name, _ in reference.named_parameters()]
    held, whole = (sum(param.numel() for param in model.parameters()) for model in (engine, reference))
    assert held < whole or dist.get_world_size() == 1


@pytest.mark.parametrize(
    ("name", "ranks"),
    [*((name, 2) for name in ARCHITECTURES), *((n, ranks) for n in ("llama", "gpt2", "gemma") for ranks in (1, 3))],
)
def test_logits_and_loss_match_transformers(name, ranks):
    run_ranks(ranks, matches_transformers, name)


@pytest.mark.parametrize("transport", ["gloo", "packed", "deferred"])
def test_every_transport(transport):
    run_ranks(2, matches_transformers, "llama", transport=transport)


def real_weights(name, auto):
    import transformers

    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)("Paris is the capital of", return_tensors="pt"))
    ours = logits(serve(name, dtype=torch.float32), inputs)
    if dist.get_rank() == 0:
        expected = logits(getattr(transformers, auto).from_pretrained(name, dtype=torch.float32), inputs)
        assert (ours - expected).abs().max() < 2e-5 * expected.abs().max()


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", [extra("HuggingFaceTB/SmolLM2-135M"), extra("openai-community/gpt2"), "EleutherAI/pythia-70m"]
)
def test_real_decoders(name):
    run_ranks(2, real_weights, name, "AutoModelForCausalLM")


@pytest.mark.hub
def test_real_bert():
    run_ranks(2, real_weights, "google-bert/bert-base-uncased", "AutoModelForMaskedLM")


def fuses():
    model = build()
    whole, attention = StorageWeakRef(model.lm_head.weight.untyped_storage()), model.model.layers[0].self_attn
    old_keys, keys = StorageWeakRef(attention.k_proj.weight.untyped_storage()), attention.k_proj.weight
    engine = serve(model)
    gc.collect()
    assert old_keys.expired()
    assert whole.expired() == (dist.get_world_size() > 1)
    assert engine.module is model
    assert attention.k_proj.weight is keys
    assert model.lm_head.weight is model.model.embed_tokens.weight
    weights = [layer.weight for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    assert {weight.untyped_storage().nbytes() for weight in weights} == {sum(weight.nbytes for weight in weights)}
    with matrix_products() as products:
        engine(**prompts())
    assert len(products) == 4 * len(model.model.layers) + 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_separate_matrices_become_one_allocation_and_one_product(ranks):
    run_ranks(ranks, fuses)


def test_a_fused_layer_that_is_called_alone_gives_no_stale_output():
    plain, fused = (model.model.layers[0].self_attn for model in (build(), sw.init_inference(build())))
    hidden = torch.randn(2, 3, 36)
    fused.q_proj(hidden)
    torch.testing.assert_close(fused.v_proj(hidden.add_(1)), plain.v_proj(hidden))
    torch.testing.assert_close(fused.k_proj(hidden * 2).view(-1), plain.k_proj(hidden * 2).view(-1))


def test_an_unsplit_model_can_still_be_cast_copied_and_saved(tmp_path):
    engine = sw.init_inference(build())
    engine.save_pretrained(tmp_path)
    assert_unchanged(type(engine.module).from_pretrained(tmp_path), snapshot(build()))
    assert_same_logits(copy.deepcopy(engine.module), build())
    assert_same_logits(engine.double(), build().double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [0, 1, 300])
def test_few_rows_and_many_round_once(dtype, rows):
    plain, fused = (
        m.model.layers[0].mlp for m in (build().to(dtype).double(), sw.init_inference(build(), dtype=dtype))
    )
    for name, width in {"gate_proj": 36, "up_proj": 36, "down_proj": 37}.items():
        hidden = torch.randn(width, rows).to(dtype).T
        torch.testing.assert_close(getattr(fused, name)(hidden), getattr(plain, name)(hidden.double()).to(dtype))
    with torch.autocast("cpu"):
        assert fused.down_proj(hidden).dtype == torch.bfloat16


def test_a_fused_weight_that_is_unfrozen_gets_its_gradient():
    gradients = []
    for model in (build().requires_grad_(False), sw.init_inference(build()).module):
        keys = model.model.layers[0].self_attn.k_proj.weight.requires_grad_()
        gradients += torch.autograd.grad(model(**ARCHITECTURES["llama"].inputs()).loss, keys)
    torch.testing.assert_close(*gradients)


def input_gradients():
    gradients = []
    for model in (build(), serve(build())):
        embeddings = torch.linspace(-1, 1, 180).view(1, 5, 36).requires_grad_()
        model(inputs_embeds=embeddings).logits[0, -1, 7].backward()
        gradients.append(embeddings.grad)
    torch.testing.assert_close(*gradients)


def test_gradients_still_reach_the_inputs():
    run_ranks(2, input_gradients)


def takes_the_first_ranks_values():
    model = build()
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor += dist.get_rank()
    assert_same_logits(serve(model), build())
    with pytest.raises(sw.ConfigError, match="Rank 1 has another model"):
        serve(build(intermediate_size=37 + dist.get_rank()))
    with pytest.raises(sw.ConfigError, match="Rank 1 has another tp_size"):
        sw.init_inference(build(), mp_size=1 + dist.get_rank())


def test_ranks_get_rank_0s_values_or_are_told():
    run_ranks(2, takes_the_first_ranks_values)


def in_inference_mode():
    with torch.inference_mode():
        engine = serve(build(), dtype=torch.float64)
        assert_same_logits(engine, build().double())
    assert_same_logits(engine, build().double())


def test_a_model_that_was_made_in_inference_mode():
    run_ranks(2, in_inference_mode)


def streams(folder):
    reference = build()
    assert_same_logits(serve(folder / "pretrained"), reference)
    with sw.OnDevice(dtype=torch.float32, device="meta"):
        empty = type(reference)(reference.config)
    with pytest.raises(sw.ModelError, match="embed_tokens"):
        serve(empty)
    assert_same_logits(serve(empty, checkpoint=folder / "pretrained"), reference)
    assert_same_logits(serve(type(reference)(reference.config), checkpoint=folder / "pretrained"), reference)
    trainer = sw.initialize(model=build(), config={"train_batch_size": 2, "zero_optimization": {"stage": 3}})[0]
    trainer.save_checkpoint(folder / "run")
    assert_same_logits(serve(folder / "run"), reference)


def test_weights_stream_from_a_folder_or_a_training_checkpoint(tmp_path):
    build().save_pretrained(tmp_path / "pretrained")
    run_ranks(2, streams, tmp_path)


def fails_and_changes_nothing(folder):
    model = build()
    before = snapshot(model)
    with pytest.raises(sw.ModelError):
        serve(model, checkpoint=folder / "absent" if dist.get_rank() else folder)
    assert_unchanged(model, before)
    assert_same_logits(serve(model), build())

    def fill(self, name, pieces, out):
        if dist.get_rank() == 1 and "layers.1" in name:
            raise OSError("the disk is gone")

    with sw.OnDevice(dtype=torch.float32, device="meta"):
        empty = type(model)(model.config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Source, "fill", fill)
        with pytest.raises(sw.ShardwiseError, match="the disk is gone"):
            serve(empty, checkpoint=folder)
    assert_same_logits(serve(empty, checkpoint=folder), build())


def test_a_failure_on_one_rank_leaves_the_model_as_it_was(tmp_path):
    build().save_pretrained(tmp_path)
    run_ranks(2, fails_and_changes_nothing, tmp_path)


def unknown_layout():
    model = nn.Sequential(nn.MultiheadAttention(8, 2), nn.Linear(8, 24))
    with pytest.raises(sw.ShardwiseError, match="policy"):
        serve(model)


def test_a_layout_with_no_policy_is_not_guessed():
    run_ranks(2, unknown_layout)


def injection_policy():
    model = build("gpt2")
    engine = serve(model, injection_policy={type(model.transformer.h[0]): ("attn.c_proj", "mlp.c_proj")})
    assert_same_logits(engine, build("gpt2"))


def test_deepspeeds_injection_policy():
    run_ranks(2, injection_policy)


def test_any_model_runs_on_one_rank():
    model, batch = models.seeded(models.ResNet), models.image_batch(3)
    expected = copy.deepcopy(model).eval()(**batch)
    engine = sw.init_inference(model)
    assert torch.equal(engine(**batch), expected)
    assert engine.stem is model.stem
    with pytest.raises(sw.UsageError, match="has no generate"):
        engine.generate()
    with pytest.raises(sw.UsageError, match="does not train"):
        engine.train()


def test_the_dtype_is_the_models_own_or_what_transformers_would_cast_to(tmp_path):
    assert sw.init_inference(build().double()).dtype == torch.float64
    for name in ("llama", "t5"):
        build(name).save_pretrained(tmp_path / name)
        engine = sw.init_inference(build(name), dtype=torch.float16)
        expected = type(engine.module).from_pretrained(tmp_path / name, dtype=torch.float16)
        torch.testing.assert_close(snapshot(engine.module), snapshot(expected), rtol=0, atol=0)
        torch.testing.assert_close(list(engine.buffers()), list(expected.buffers()), rtol=0, atol=0)


def test_a_model_that_has_an_engine_is_refused():
    engine = sw.init_inference(build())
    for again in (engine, engine.module, engine.module.model):
        with pytest.raises(sw.UsageError, match="already"):
            sw.init_inference(again)
        with pytest.raises(sw.UsageError, match="cannot train"):
            sw.initialize(model=again, config={"train_batch_size": 1})
    trainer = sw.initialize(model=build(), config={"train_batch_size": 1})[0]
    for trained in (trainer, trainer.module):
        with pytest.raises(sw.UsageError, match="training engine"):
            sw.init_inference(trained)
    trainer.destroy()
    assert_same_logits(sw.init_inference(trainer.module), build())
