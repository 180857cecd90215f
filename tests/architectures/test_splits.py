"""Every architecture gives plain gradients with its rows and its experts split, or is refused."""

import re

import pytest
import torch

import shardwise as sw
from shardwise.policy.stacks import is_stacked
from tests.architectures.shrinking import tiny_model
from tests.architectures.sweep import cases
from tests.support.ranks import run_ranks

TOKENS = torch.randint(5, 60, (2, 21), generator=torch.Generator().manual_seed(0))


def loss_of(model):
    output = model(input_ids=TOKENS, use_cache=False)
    loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten())
    return loss if not torch.is_tensor(balance := getattr(output, "aux_loss", None)) else loss + balance


def split(model_type, sequence):
    try:
        loss_of(plain := tiny_model(model_type).train()).backward()
    except Exception:
        return  # transformers cannot build it, or train it on text alone
    model = tiny_model(model_type).train()
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}, "optimizer": {"type": "SGD"}}
    experts = any(map(is_stacked, model.modules()))
    if not sequence and not experts:
        return
    config |= {"sequence_parallel_size": 1 + sequence, "expert_parallel": {"enabled": experts, "autoep_size": 2}}
    try:
        engine = sw.initialize(model=model, config=config)[0]
    except (sw.ModelError, sw.ConfigError) as error:
        assert re.search(r"AttentionInterface|has 1 expert", str(error)), error  # noqa: PT017
        if sequence:
            split(model_type, False)
        return
    engine.backward(loss_of(engine))
    scale = max(param.grad.abs().max() for param in plain.parameters() if param.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            torch.testing.assert_close(
                sw.utils.safe_get_full_grad(ours), theirs.grad, rtol=1e-4, atol=1e-4 * scale, msg=name
            )


@pytest.mark.parametrize("model_type", cases("a", "z"))
def test_split_rows_and_experts_give_plain_gradients_or_a_refusal(model_type):
    run_ranks(2, split, model_type, True)
