"""A long packed or windowed row gives what transformers' dense mask gives, in memory that is linear in its length."""

import copy
import itertools
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings, strategies
from torch.nn.functional import scaled_dot_product_attention

import shardwise as sw
from shardwise.nn import documents, masks
from tests.support import models
from tests.support.training import SGD, assert_equal
from tests.train.passes.support import SIZES, watching


def attend(mask, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    inputs = [torch.randn(len(mask), 3, mask.shape[-1], 8).to(device, dtype).requires_grad_() for _ in range(3)]
    output = scaled_dot_product_attention(*inputs, attn_mask=mask, scale=0.7)
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


def by_the_rule(starts, window):
    places, numbers = torch.arange(starts.shape[1]), starts.cumsum(1)
    distance = places[:, None] - places
    return ((numbers[:, :, None] == numbers[:, None]) & (distance >= 0) & (distance < (window or 1e9)))[:, None]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    strategies.integers(1, 3),
    strategies.integers(1, 40),
    strategies.none() | strategies.integers(1, 12),
    strategies.integers(0, 99),
)
def test_any_documents_and_window(rows, length, window, seed):
    starts = models.seeded(torch.rand, rows, length, seed=seed) < seed % 3 * 0.1
    starts[:, 0] = True
    mask, expected = masks.DocumentMask.of(starts, window), by_the_rule(starts, window)
    assert mask.clone().equal(expected)
    with patch.object(documents, "TILE", 5), patch.object(masks.DocumentMask, "dense", side_effect=AssertionError):
        assert_equal(attend(mask), attend(expected))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 37])
def test_on_a_gpu(window):
    starts = torch.arange(600).view(2, 300) % 150 == 0
    found = attend(masks.DocumentMask.of(starts.cuda(), window), torch.bfloat16, "cuda")
    expected = attend(by_the_rule(starts, window).cuda(), torch.bfloat16, "cuda")
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)


def packed(*lengths):
    ids = models.seeded(torch.randint, 3, models.VOCABULARY, (1, sum(lengths)))
    positions = torch.cat(list(map(torch.arange, lengths)))[None]
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}


def mistral():
    return models._transformer("MistralForCausalLM", "MistralConfig", **SIZES, sliding_window=40)


def llama4():
    sizes = {
        "intermediate_size_mlp": 9,
        "num_local_experts": 2,
        "attention_chunk_size": 70,
        "attn_temperature_tuning": False,
    }
    return models._transformer("Llama4ForCausalLM", "Llama4TextConfig", **SIZES, **sizes, pad_token_id=0)


def engine_of(model, **keys):
    config = {"train_batch_size": 1, "zero_optimization": {"stage": 3}, "shardwise": keys}
    return sw.initialize(model=model, optimizer=SGD(model.parameters()), config=config)[0]


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (models.llama, {}),
        (mistral, {"recompute": "selective"}),
        (llama4, {"recompute": "full"}),
        (models.llama, {"compile": True, "recompute": "selective"}),
    ],
)
def test_models(make, keys):
    plain = models.seeded(make)
    with watching() as (said, graphs), patch.object(masks.DocumentMask, "dense", side_effect=AssertionError):
        engine = engine_of(copy.deepcopy(plain), **keys)
        for batch in packed(100, 1, 199), packed(150, 150), packed(7, 8, 9, 276), packed(1, 2, 3, 4, 290):
            engine.backward(engine(**batch).loss)
            plain(**batch).loss.backward()
    assert_equal(*([param.grad.clone() for param in model.parameters()] for model in (engine, plain)))
    assert (said, plain.config._attn_implementation) == ([], "sdpa")
    assert len(graphs) <= 2


def test_a_mask_that_is_more_than_documents_stays_dense():
    from transformers.masking_utils import create_causal_mask

    config, blocks = models.llama().config, torch.arange(300)[None] // 10
    given = config, torch.zeros(1, 300, 1), None, None, packed(100, 200)["position_ids"]
    with masks.document_masks():
        assert isinstance(create_causal_mask(*given), masks.DocumentMask)
        assert type(create_causal_mask(*given, block_sequence_ids=blocks)) is torch.Tensor
    assert type(create_causal_mask(*given)) is torch.Tensor


def peak(length):
    engine, batch = engine_of(models.seeded(mistral)), packed(*[length // 4] * 4)
    with torch.profiler.profile(profile_memory=True) as profile:
        engine.backward(engine(**batch).loss)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def test_memory_is_linear_in_the_row():
    assert peak(4096) <= 4.1 * peak(1024)
