"""`generate` under a training engine gives the plain model's text, from the weights as they are now."""

import copy
from functools import partial
from unittest import mock

import peft
import pytest
import torch

import shardwise as sw
from shardwise.train import generation
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.training import SGD, Run

PROMPTS = {"input_ids": torch.tensor([[0, 0, 5, 6], [3, 4, 5, 9], [0, 7, 7, 8]])}
PROMPTS["attention_mask"] = PROMPTS["input_ids"].ne(0).long()
SAMPLING = {
    "do_sample": True,
    "top_k": 0,
    "top_p": 0.95,
    "temperature": 1.3,
    "eos_token_id": [2, 11],
    "pad_token_id": 0,
}


def with_lora():
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(models.llama(), config)


def sample(model, seed, **options):
    torch.manual_seed(seed)
    return model.generate(**PROMPTS, max_new_tokens=6 + seed, **SAMPLING | options), torch.rand(1)


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def between_steps(run, stage, change=None, **options):
    engine, plain, paths = run.engine(stage), models.seeded(run.make_model), []
    for model in (engine.module, plain) if change else ():
        change(model)
    optimizer = SGD(trainable(plain))
    for step, batch in enumerate(run.batches):
        if step or engine.global_rank == 0:  # the first time, one rank generates alone
            ours = sample(engine, engine.global_rank, **options)
            torch.testing.assert_close(ours, sample(plain, engine.global_rank, **options), rtol=0, atol=0)
            paths.append(engine.generation and engine.generation.last_path)
        engine.barrier()
        assert not any(map(engine.zero.mirrors.of, engine.zero.weights.values()))
        run.step(engine, step)
        run.compute_loss(plain, batch, step, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    return paths


def run_of(make=models.llama, **config):
    return Run(make, models.batches(models.token_batch), SGD, trainable, config=config)


@pytest.mark.parametrize("make", [models.llama, with_lora, models.gpt2], ids=["llama", "lora", "gpt2"])
@pytest.mark.parametrize(("stage", "config"), [(3, {}), (2, {"hybrid_engine": {"enabled": True}})])
def test_the_fused_decoder_samples_what_the_plain_model_would(make, stage, config):
    for paths in run_ranks(2, between_steps, run_of(make, **config), stage):
        assert set(paths) == {("fused", None)}


def add_hook(model):
    model.model.norm.register_forward_hook(lambda module, inputs, output: -output)


def replace_forward(model):
    plain = model.model.norm.forward
    model.model.norm.forward = lambda hidden: -plain(hidden)


def add_dropout(model):
    model.model.layers[0].self_attn.attention_dropout = 1e-9


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (add_hook, {}, "has a forward hook"),
        (replace_forward, {}, "was replaced"),
        (add_dropout, {}, "has dropout"),
        (None, {"num_beams": 2}, "num_beams is set"),
    ],
)
def test_what_the_decoder_would_not_do_runs_in_the_model(change, options, reason):
    for paths in run_ranks(2, partial(between_steps, **options), run_of(), 3, change):
        assert all(path.name == "model" and reason in path.reason for path in paths)


def count_gathers(config, free):
    engine = run_of(**config).engine(3)
    add_hook(engine.module)
    with (
        mock.patch.object(generation, "free_host_memory", return_value=free),
        mock.patch.object(engine.zero.stage3.cache, "get", wraps=engine.zero.stage3.cache.get) as gathers,
    ):
        engine.generate(**PROMPTS, max_new_tokens=8, min_new_tokens=8)
    return gathers.call_count / len(list(engine.parameters()))


@pytest.mark.parametrize(
    ("enabled", "free", "gathers_once"), [(None, 1e9, True), (None, 10, False), (True, 10, True), (False, 1e9, False)]
)
def test_the_weights_are_gathered_once_where_they_fit_or_the_config_asks(enabled, free, gathers_once):
    (passes, _) = run_ranks(2, count_gathers, {"hybrid_engine": {"enabled": enabled}}, free)
    assert (passes <= 1) if gathers_once else (passes >= 8)


def inside_gathered_parameters():
    engine = run_of().engine(3)
    plain = copy.deepcopy(engine.module)
    with sw.zero.GatheredParameters(engine.parameters(), modifier_rank=0):
        for model in (engine.module, plain):
            model.model.norm.weight.data.neg_()
        if engine.global_rank == 0:
            torch.testing.assert_close(sample(engine, 0), sample(plain, 0), rtol=0, atol=0)
            return engine.generation.last_path.name


def test_one_rank_generates_on_gathered_weights_with_its_edits():
    assert run_ranks(2, inside_gathered_parameters) == ["fused", None]
