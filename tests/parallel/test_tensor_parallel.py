"""Training on a data x tensor mesh, against one process."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests.support import models
from tests.support.models import loss_of, seeded
from tests.support.ranks import TRANSPORTS, run_ranks
from tests.support.tiny.architectures import ARCHITECTURES
from tests.support.training import Run, assert_equal, assert_identical, describe_engine, rows_of
from tests.support.turns import in_turns
from tests.train.zero.test_memory import language_loss, plain_product, sharded_product

BATCHES = models.batches(models.token_batch)
three_heads = partial(models.llama, hidden_size=48, num_attention_heads=3, num_key_value_heads=3)
one_kv_head = partial(models.llama, num_key_value_heads=1, attention_bias=True, tie_word_embeddings=False)
MODELS = {
    "three heads": three_heads,
    "one KV head": one_kv_head,
    "gpt2": models.gpt2,
    "bert": models.bert,
    "large vocabulary": models.large_vocabulary,
}


def run(make_model, tensor_size=2, **options):
    return Run(make_model, BATCHES, clipping=0.1, tensor_size=tensor_size, **options)


@pytest.mark.parametrize(("name", "stage"), list(in_turns(MODELS, [3, 2, 1, 0])))
def test_two_by_two_matches_pytorch(name, stage):
    run(MODELS[name], accumulation=1 + stage % 2).check(4, stage)


@pytest.mark.parametrize(("name", "stage"), list(in_turns(["one KV head", "gpt2", "large vocabulary"], [3, 0])))
def test_more_ranks_than_heads_or_kv_heads(name, stage):
    run(MODELS[name], tensor_size=3).check(3, stage)


def test_a_rank_with_only_padding_and_no_head():
    small = partial(models.llama, vocab_size=models.VOCABULARY + 1, num_attention_heads=2, intermediate_size=3)
    run(small, tensor_size=4).check(4, 3)
    batches = [{key: value % 11 for key, value in batch.items()} for batch in BATCHES]
    Run(partial(models.llama, vocab_size=11), batches, tensor_size=4).check(4, 1)


@pytest.mark.parametrize("transport", TRANSPORTS[1:])
def test_on_other_transports(transport):
    run(three_heads).check(4, 3, transport)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [1, 3])
def test_on_gpus(stage):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    run(one_kv_head).check(2, stage, device="cuda")


def checkpointed(reentrant, **changes):
    model = one_kv_head(**changes).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    run(partial(checkpointed, reentrant)).check(4, 3)


def uneven_work(model, batch, step, rank):
    return sum(loss_of(model(**batch)) for _ in range(1 + 2 * rank))


def test_groups_may_do_unequal_work_at_stage_3():
    run(three_heads, compute_loss=uneven_work, in_turn=True).check(4, 3)


def replicas_after_each_step(make_model, config):
    torch.manual_seed(torch.distributed.get_rank())
    training = run(make_model, config=config)
    engine, history = training.engine(1, make_model().train()), []
    for step in range(len(BATCHES)):
        training.step(engine, step)
        whole = (sharded for sharded in engine.zero.params.values() if sharded.shape == sharded.layout.shape)
        history.append({sharded.name: sharded.param.detach().clone() for sharded in whole})
    return history


@pytest.mark.parametrize("config", [{}, {"bf16": {"enabled": True}}, {"torch_autocast": {"enabled": True}}])
@pytest.mark.parametrize(
    ("make_model", "replica"),
    [
        (partial(one_kv_head, attention_dropout=0.3), "model.layers.0.self_attn.k_proj.weight"),
        (partial(models.gpt2, dropout=0.3), "transformer.wpe.weight"),
    ],
)
def test_copies_stay_identical_under_dropout_and_unlike_seeds(make_model, replica, config):
    first, second = run_ranks(2, replicas_after_each_step, make_model, config)
    assert_identical(first, second)
    assert not torch.equal(first[0][replica], first[-1][replica])


def dropout_masks():
    model = seeded(models.gpt2, dropout=0.5)
    model.set_attn_implementation("eager")
    engine, masks = run(None).engine(0, model.train()), {"attention": [], "residual": []}
    for block in model.transformer.h:
        block.attn.register_forward_hook(lambda _, __, output: masks["attention"].append(output[1] == 0))
        block.attn.resid_dropout.register_forward_hook(lambda _, __, output: masks["residual"].append(output == 0))
    for _ in range(2):
        engine(**BATCHES[0])
    return masks


def test_heads_get_dropout_masks_of_their_own():
    first, second = run_ranks(2, dropout_masks)
    assert_identical(first["residual"], second["residual"])
    for masks in first["attention"] + second["attention"], first["residual"]:
        assert len({mask.numpy().tobytes() for mask in masks}) == len(masks)


def with_and_without_recomputing():
    results = []
    for recompute in (None, False, True):
        model = seeded(models.gpt2, dropout=0.3).train()
        if recompute is not None:
            model.activation_checkpointing_enable({"use_reentrant": recompute})
        training = run(None)
        engine = training.engine(3, model)
        results.append(describe_engine(engine, [training.step(engine, step) for step in range(2)]))
    return results


def test_recomputing_draws_the_same_masks():
    for plain, *recomputed in run_ranks(2, with_and_without_recomputing):
        assert_equal(recomputed, [plain, plain])


def initial_weights(make_model, tensor_size, stage):
    with sw.OnDevice(torch.float32):
        model = make_model()
    return describe_engine(run(None, tensor_size).engine(stage, model, seed=5))["weights"]


@pytest.mark.parametrize("make_model", [one_kv_head, models.gpt2])
def test_a_seed_gives_the_same_weights_on_every_mesh(make_model):
    (expected,) = run_ranks(1, initial_weights, make_model, 1, 0)
    for world, tensor_size, stage in [(2, 2, 0), (3, 3, 3), (4, 2, 1), (4, 2, 3)]:
        for weights in run_ranks(world, initial_weights, make_model, tensor_size, stage):
            assert_identical(weights, expected)


def load_train_and_export(folder, stage):
    with sw.OnDevice(torch.float32):
        model = one_kv_head()
    training = run(None, config={"zero_optimization": {"stage": stage, "gather_16bit_weights_on_model_save": True}})
    engine = training.engine(stage, model, weights=folder / "start")
    for step in range(len(BATCHES)):
        training.step(engine, step)
    engine.export(folder / "end")
    engine.save_16bit_model(folder)


@pytest.mark.parametrize("stage", [1, 3])
def test_from_a_folder_to_a_folder(tmp_path, stage):
    model = seeded(one_kv_head)
    model.save_pretrained(tmp_path / "start")
    run_ranks(4, load_train_and_export, tmp_path, stage)
    expected = run(one_kv_head).reference()["weights"]
    assert_equal(type(model).from_pretrained(tmp_path / "end").state_dict(), expected)
    assert_equal(torch.load(tmp_path / "pytorch_model.bin"), expected)


def read_and_write(stage):
    training = run(one_kv_head)
    engine = training.engine(stage)
    training.step(engine, 0)
    engine.backward(engine(**rows_of(BATCHES[1], engine.data_rank, engine.data_size)).loss)
    squares = 0.0
    for number, param in enumerate(engine.parameters()):
        value = seeded(torch.rand, sw.utils.safe_get_full_fp32_param(param).shape, seed=number)
        sw.utils.safe_set_full_fp32_param(param, value)
        sw.utils.safe_set_full_grad(param, 2 * value)
        sw.utils.safe_set_full_optimizer_state(param, 3 * value, "exp_avg")
        assert_identical(sw.utils.safe_get_full_fp32_param(param), value)
        assert_identical(sw.utils.safe_get_full_grad(param), 2 * value)
        assert_identical(sw.utils.safe_get_full_optimizer_state(param, "exp_avg"), 3 * value)
        squares += (2 * value).double().square().sum().item()
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(squares**0.5)


@pytest.mark.parametrize("stage", [0, 3])
def test_whole_tensors_are_the_logical_ones(stage):
    run_ranks(4, read_and_write, stage)


def test_optimizer_state_from_before_initialize_is_cut():
    run(one_kv_head, make_optimizer=partial(torch.optim.Adagrad, initial_accumulator_value=0.1)).check(4, 2)


@pytest.mark.parametrize("make_model", [one_kv_head, models.gpt2])
def test_second_derivatives(make_model):
    expected = plain_product(make_model, language_loss, BATCHES[0])
    for product in run_ranks(4, sharded_product, make_model, language_loss, BATCHES[0], tensor_size=2):
        for actual, right in zip(product, expected, strict=True):
            scale = right.abs().max().clamp(min=1)
            assert_equal(actual / scale, right / scale)


def generate_at_stage_3():
    engine = run(three_heads).engine(3).eval()
    prompt = BATCHES[0]["input_ids"][engine.data_rank :][:1]
    greedy = engine.generate(prompt, min_new_tokens=2 + 3 * engine.data_rank, max_new_tokens=2 + 3 * engine.data_rank)
    torch.manual_seed(engine.global_rank)
    return greedy, engine.generate(prompt, max_new_tokens=6, do_sample=True)


def test_generate():
    results, model = run_ranks(4, generate_at_stage_3), seeded(three_heads).eval()
    for group, length in enumerate((2, 5)):
        expected = model.generate(BATCHES[0]["input_ids"][group:][:1], min_new_tokens=length, max_new_tokens=length)
        assert_identical(results[2 * group][0], expected)
        assert_identical(results[2 * group], results[2 * group + 1])


def skips_together():
    training = run(one_kv_head)
    engine = training.engine(2)
    before = describe_engine(engine)
    if engine.data_rank == 1:  # the last row is in rank 3's cut
        engine.module.lm_head.weight.register_hook(lambda grad: torch.cat([grad[:-1], grad[-1:] * torch.inf]))
    training.step(engine, 0)
    assert engine.skipped_steps == 1
    assert_identical(describe_engine(engine), before)


def test_a_non_finite_gradient_in_one_cut_skips_the_step_everywhere():
    run_ranks(4, skips_together)


def copy_computes_alike():
    engine = run(one_kv_head).engine(1)
    twin = copy.deepcopy(engine.module)
    before = engine(**BATCHES[0]).loss
    run(None).step(engine, 0)
    assert_identical(checkpoint(lambda: twin(**BATCHES[0]).loss, use_reentrant=False), before)


def test_a_deep_copy_is_a_split_model_of_its_own():
    run_ranks(2, copy_computes_alike)


def generate_in_chunks(model):
    options = {"cache_implementation": "static", "prefill_chunk_size": 2, "min_new_tokens": 3, "max_new_tokens": 3}
    return model.eval().generate(BATCHES[0]["input_ids"], **options)


def generate_in_chunks_when_split():
    return generate_in_chunks(run(three_heads).engine(1))


def test_a_static_cache_gets_this_ranks_heads():
    assert_identical(run_ranks(2, generate_in_chunks_when_split), [generate_in_chunks(seeded(three_heads))] * 2)


def shared_between_blocks():
    model = ARCHITECTURES["qwen3"].make()
    first, second = model.model.layers
    second.mlp, second.self_attn.q_norm = first.mlp, first.self_attn.q_norm
    second.self_attn.v_proj.weight = first.self_attn.v_proj.weight
    return model


def test_blocks_may_share_modules_and_weights():
    run(shared_between_blocks).check(2, 3)
