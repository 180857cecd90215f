"""What would hang or go silently wrong on a split model raises instead."""

import io

import pytest
import torch

import shardwise as sw
from tests.parallel.test_tensor_parallel import BATCHES, run
from tests.support import models
from tests.support.models import seeded
from tests.support.ranks import run_ranks
from tests.support.training import assert_identical, rows_of

BATCH = BATCHES[0]


def engine_at(stage):
    return run(models.llama).engine(stage)


def batches_differ(stage):
    engine = engine_at(stage)
    with pytest.raises(sw.UsageError, match="same batch"):
        engine(**rows_of(BATCH, engine.global_rank, engine.world_size))
    run(None).step(engine, 0)


def one_rank_evaluates(stage):
    engine = engine_at(stage)
    with pytest.raises(sw.RankError, match="rank 0 is in a pass through a split model"):
        engine(**BATCH) if engine.global_rank == 0 else engine.barrier()
    run(None).step(engine, 0)


def one_rank_reads_logits(stage):
    engine = engine_at(stage)
    output = engine(**BATCH)
    engine.backward(output.loss)
    with pytest.raises(sw.RankError, match="reads its logits"):
        output.logits.argmax(-1) if engine.global_rank == 2 else engine.step()


def one_rank_reads_logits_before_backward(stage):
    engine = run(models.llama, tensor_size=4).engine(stage)
    output = engine(**BATCH)
    with pytest.raises(sw.RankError, match="different paths"):
        output.logits.argmax(-1) if engine.global_rank == 0 else engine.backward(output.loss)


def cuts_are_not_saved(stage, folder):
    engine = engine_at(stage)
    for save in (lambda: torch.save(engine.state_dict(), io.BytesIO()), lambda: engine.module.save_pretrained(folder)):
        with pytest.raises(sw.UsageError, match=r"engine\.export"):
            save()
    with pytest.raises((sw.UsageError, AttributeError, TypeError)):
        torch.save(engine.module, io.BytesIO())
    with sw.zero.GatheredParameters(engine.parameters(), 0):
        assert_identical(engine.module.state_dict(), seeded(models.llama).state_dict())
    with pytest.raises(sw.UsageError, match="output_attentions"):
        engine(**BATCH, output_attentions=True)
    with pytest.raises(sw.UsageError, match="already split"):
        run(None, tensor_size=1).engine(stage, engine.module)


def unknown_tokens_raise(stage):
    engine = engine_at(stage)
    for token in (-1, models.VOCABULARY):  # the second is a row of the padding
        bad = torch.full_like(BATCH["input_ids"], token)
        for batch in ({"input_ids": bad}, {**BATCH, "labels": bad}):
            with pytest.raises(IndexError, match=f"Token {token} is outside"):
                engine(**batch)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    "misuse",
    [
        batches_differ,
        one_rank_evaluates,
        one_rank_reads_logits,
        one_rank_reads_logits_before_backward,
        unknown_tokens_raise,
    ],
)
def test_misuse_raises_on_all_ranks(misuse, stage):
    run_ranks(4, misuse, stage)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_cut_never_passes_for_the_whole(stage, tmp_path):
    run_ranks(2, cuts_are_not_saved, stage, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def refused_set_ups():
    rank, model = torch.distributed.get_rank(), seeded(models.llama)
    with pytest.raises(sw.ConfigError, match="does not divide 4"):
        run(None, tensor_size=3).engine(0, model)
    for sizes in [(2, 2, 4, 4), (1, 2, 2, 2)]:
        with pytest.raises(sw.ShardwiseError, match=r"different calls|another tensor-parallel size"):
            run(None, tensor_size=sizes[rank]).engine(0, model)
    with pytest.raises(sw.ConfigError, match="tensor parallelism"):
        run(None, make_optimizer=torch.optim.Adafactor).engine(0, model)
    with pytest.raises(sw.ShardwiseError, match=r"[Pp]olicy"):
        run(models.MLP).engine(0)
    assert_identical(model.state_dict(), seeded(models.llama).state_dict())
    run(None).step(run(None).engine(0, model), 0)


def test_a_refused_set_up_leaves_the_model_as_it_was():
    run_ranks(4, refused_set_ups)


def losses_over_parts(stage, through_engine):
    model = seeded(models.llama)
    engine, inner = run(None).engine(stage, model), []
    backward = engine.backward if through_engine else torch.Tensor.backward
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *call: inner.append(call[-1]))
    for _ in range(6):  # the last come after the thorough passes
        with pytest.raises(sw.UsageError, match=r"reads what .*gate_proj\.weight puts out"):
            backward(model(**BATCH).loss + 1e-9 * inner.pop().abs().mean())
    with pytest.raises(sw.UsageError, match="different losses"):
        backward(model(**BATCH).loss * inner.pop().detach().abs().sum())
    backward(model(**BATCH).loss + model.model.norm.weight.norm())


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("through_engine", [True, False])
def test_a_loss_that_takes_a_part_for_the_whole_is_refused(stage, through_engine):
    run_ranks(2, losses_over_parts, stage, through_engine)


def around_the_models_call():
    engine = engine_at(1)
    embed, tokens = engine.get_input_embeddings(), BATCH["input_ids"]
    mine = tokens.roll(engine.global_rank, 0)
    with pytest.raises(sw.UsageError, match="same batch"):
        embed(mine)
    with pytest.raises(sw.UsageError, match="different targets"):
        torch.nn.functional.cross_entropy(engine(tokens).logits.flatten(0, 1), mine.flatten())
    with pytest.raises(sw.UsageError, match="cannot be resized"):
        engine.resize_token_embeddings(models.VOCABULARY + 3)
    engine(tokens, kv_cache=[torch.zeros(1 + engine.global_rank)])
    torch.manual_seed(engine.global_rank)
    embeddings = embed(tokens)
    return (embeddings + torch.randn_like(embeddings)).detach()


def test_code_around_the_models_call_stays_in_step():
    assert_identical(*run_ranks(2, around_the_models_call))


def two_sizes(sizes):
    first, second = (run(models.llama, tensor_size=size).engine(3) for size in sizes)
    for engine in (first, second):
        with pytest.raises(sw.RankError, match="different calls"):
            engine(**BATCH) if engine.global_rank == 0 else engine.barrier()
    with pytest.raises(sw.RankError, match="different calls"):
        (first if first.global_rank % 2 else second)(**BATCH)
    norms = [run(None).step(engine, 0) for engine in (first, second)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


@pytest.mark.parametrize("sizes", [(2, 4), (4, 2)])
def test_an_engine_of_another_size_does_not_turn_an_error_into_a_hang(sizes):
    run_ranks(4, two_sizes, sizes)
