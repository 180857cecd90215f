"""From the meta device into shards, and out again as a folder."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise import train
from shardwise.materialize import Source
from shardwise.train.optim.elementwise import check_shardable
from tests.support import models
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import Run, assert_equal, assert_identical, describe_engine
from tests.support.turns import extra

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])
TOKENS = models.batches(models.token_batch)


def on_meta(make_model):
    with sw.OnDevice(torch.float32):
        return make_model()


def initialize(model, stage, config=(), **options):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}, **dict(config)}
    return sw.initialize(model=model, config=config, **options)[0]


def train_from_folder(run, stage, folder):
    model = on_meta(run.make_model)
    objects = list(model.parameters())
    objects[0].note = "mine"
    engine = run.engine(stage, model, weights=folder / "start")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert (
        list(map(id, model.parameters()))
        == list(map(id, objects))
        == list(map(id, engine.optimizer.param_groups[0]["params"]))
    )
    assert objects[0].note == "mine"
    normal = seeded(run.make_model)
    assert_identical(dict(model.named_buffers()), dict(normal.named_buffers()))
    assert_equal(engine(**TOKENS[0]).logits, normal(**TOKENS[0]).logits)
    result = describe_engine(engine, [run.step(engine, step) for step in range(3)])
    engine.export(folder / "end")
    return result


@every_stage
def test_a_tied_model_goes_from_meta_through_training_to_transformers(stage, tmp_path):
    run = Run(models.llama, TOKENS, clipping=0.5)
    model = seeded(run.make_model)
    model.save_pretrained(tmp_path / "start")
    results = run_ranks(2, train_from_folder, run, stage, tmp_path, transport="deferred")
    assert_equal(results, [run.reference()] * 2)
    exported = type(model).from_pretrained(tmp_path / "end")
    assert_identical(dict(exported.named_parameters()), results[0]["weights"])


def two_layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))


def seeded_weights(make_model, stage, seed):
    engine = initialize(on_meta(make_model), stage, seed=seed)
    return {name: sw.utils.safe_get_full_fp32_param(param) for name, param in engine.module.named_parameters()}


def test_shards_do_not_repeat_random_values():
    weights = run_ranks(2, seeded_weights, two_layers, 3, 7)[0]
    assert not torch.equal(weights["0.weight"][:8], weights["0.weight"][8:])
    assert not torch.equal(weights["0.weight"], weights["1.weight"])
    assert not torch.equal(weights["0.weight"], run_ranks(2, seeded_weights, two_layers, 3, 8)[0]["0.weight"])


@pytest.mark.parametrize("make_model", [two_layers, models.ResNet, models.llama, models.mixtral])
def test_one_seed_gives_the_same_weights_on_any_mesh(make_model):
    [expected] = run_ranks(1, seeded_weights, make_model, 0, 7)
    for world, stage in [(2, 1), (2, 3), (3, 0), (3, 3)]:
        assert_identical(run_ranks(world, seeded_weights, make_model, stage, 7), [expected] * world)


def start_from_different_values(stage):
    model = seeded(models.ResNet, seed=torch.distributed.get_rank())
    model.stages[0].norm1.running_mean += torch.distributed.get_rank()
    engine = initialize(model.to(memory_format=torch.channels_last), stage)
    return {name: value.clone().numpy() for name, value in engine.module.state_dict().items()}


@every_stage
def test_a_real_model_takes_the_values_of_rank_0(stage):
    expected = {name: value.numpy() for name, value in seeded(models.ResNet).state_dict().items()}
    assert_identical(run_ranks(3, start_from_different_values, stage), [expected] * 3)


def bad_setups(folder):
    rank = torch.distributed.get_rank()
    with pytest.raises(sw.ConfigError, match="Rank 1 has another model"):
        initialize(nn.Linear(3, 3 + rank), 3)
    with pytest.raises(sw.ConfigError, match="Rank 1 has another config"):
        initialize(nn.Linear(3, 3), rank)
    with pytest.raises(sw.ConfigError, match="Rank 1 has another seed"):
        initialize(on_meta(two_layers), 3, seed=rank)
    with pytest.raises(sw.ConfigError, match=r"(?s)On rank 1: .*gradient_cliping.*gradient_clipping"):
        initialize(nn.Linear(3, 3), 3, {"gradient_cliping": 1} if rank else {})
    with pytest.raises(sw.ModelError, match="absent"):
        initialize(on_meta(two_layers), 3, weights=folder / "absent")
    with pytest.raises(sw.ConfigError, match="no parameter of the model"):
        initialize(nn.Linear(3, 3), 3, optimizer=torch.optim.SGD(nn.Linear(3, 3).parameters()))
    with pytest.raises(sw.ModelError, match="no shape yet"):
        initialize(nn.LazyLinear(3), 3)
    aliased = two_layers()
    aliased[1].weight.data = aliased[0].weight.data
    with pytest.raises(sw.ModelError, match=r"1\.weight and 0\.weight .* same memory"):
        initialize(aliased, 3)
    with pytest.raises(sw.UsageError, match="already sharded"):
        initialize(initialize(two_layers(), 3).module, 3)
    with pytest.raises(sw.ShardwiseError, match="taken"):
        initialize(two_layers(), 3).export(folder / "taken" / "model")


def test_bad_setups_are_refused_on_every_rank(tmp_path):
    (tmp_path / "taken").write_text("a file")
    run_ranks(2, bad_setups, tmp_path)


def real_logits(name, tokens):
    from transformers import AutoConfig, AutoModelForCausalLM

    with sw.OnDevice(torch.float32):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    with torch.no_grad():
        return initialize(model.eval(), 3, weights=name)(tokens).logits


@pytest.mark.hub
@pytest.mark.parametrize("name", [extra("HuggingFaceTB/SmolLM2-135M"), "EleutherAI/pythia-70m"])
def test_a_real_model_streams_into_shards(name):
    from transformers import AutoModelForCausalLM

    tokens = TOKENS[0]["input_ids"][:2]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(tokens).logits
    torch.testing.assert_close(run_ranks(3, real_logits, name, tokens), [expected] * 3, rtol=1e-4, atol=1e-4)


def test_an_optimizer_that_packs_each_ranks_shard_is_refused():
    packing = type("Adam8bit", (torch.optim.SGD,), {"__module__": "bitsandbytes.optim.adam"})
    (optimizer := packing([torch.ones(1, requires_grad=True)])).args = SimpleNamespace(optim_bits=8)
    with pytest.raises(sw.ConfigError, match='"optimizer_state": "int8"'):
        check_shardable(optimizer, sharded=True, allow_untested=True)


def test_a_model_that_a_checkpoint_will_fill_computes_no_weight():
    with sw.OnDevice(torch.float32):
        model = torch.nn.Linear(3, 5)
    with patch.object(Source, "fill", side_effect=AssertionError):
        engine = train.initialize(model, {"train_batch_size": 1}, blank=True)[0]
    assert not engine.weight.any()
