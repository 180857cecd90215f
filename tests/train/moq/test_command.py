import json
import math
from dataclasses import replace

import pytest
import torch

import shardwise as sw
from shardwise.comm import get_mesh
from shardwise.layout import TENSOR, Cut, Part
from shardwise.nn.fused_loss import LogitRule, head_cross_entropy
from shardwise.nn.parallel_layers import LayerSplit
from shardwise.quant.folder import MANIFEST
from tests.cli.test_commands import result_of
from tests.nn.test_fused_loss import WORDS, head, plain
from tests.recipes.finetune.test_resume import make_request, run
from tests.recipes.tiny import documents, encode_all, plain_loss, tiny_model, tiny_tokenizer
from tests.support.ranks import run_ranks
from tests.train.moq.support import first, group, second


def test_train_writes_a_packed_model_that_eval_and_generate_take(tmp_path):
    config = second(group("mlp", 6, 4, 2, group_size=32), group("attn", 10, 10))
    config["eigenvalue"] = {"enabled": True, "max_iter": 3}
    request = replace(make_request(tmp_path, "llama", config, {}), steps=3)
    run(request)
    model = tmp_path / "run" / "model"
    assert {entry["bits"] for entry in json.loads((model / MANIFEST).read_text())["matrices"].values()} <= {4, 5}
    oracle, tokenizer = tiny_model(), tiny_tokenizer()
    oracle.load_state_dict(sw.init_inference(model).module.state_dict())
    reply = tokenizer.decode(oracle(torch.tensor([tokenizer.encode("café")])).logits[0, -1].argmax())
    assert result_of("generate", str(model), "--raw", "--prompt", "café", "--max-new-tokens", "1")["text"] == reply
    assert run(replace(request, steps=20))["resumed_from"] == 3
    manifest = json.loads((model / MANIFEST).read_text())
    assert [{entry["bits"] for entry in manifest[kind].values()} for kind in ("matrices", "runs")] == [{4}, {10}]
    oracle.load_state_dict(sw.init_inference(model).module.state_dict())
    perplexity = result_of("eval", str(model), "--data", str(request.data))["perplexity"]
    assert perplexity == pytest.approx(math.exp(plain_loss(oracle, encode_all(documents(30))).item()), rel=0.01)


@pytest.mark.exhaustive
def test_train_measures_eigenvalues_under_tensor_parallelism(tmp_path):
    config = first(6, 4, period=2, eigenvalue={"enabled": True, "max_iter": 3, "verbose": True})
    result = run(replace(make_request(tmp_path, "llama", config, {}, tp=2), steps=2), 2)
    assert "the top eigenvalues are" in result["notes"]


def second_derivative(loss, hidden):
    (grad,) = torch.autograd.grad(loss, hidden, create_graph=True)
    return loss.float(), torch.autograd.grad(grad.square().sum(), hidden)


def twice_differentiate_the_loss():
    (hidden, weight, bias), targets = head(9)
    group, rule = get_mesh(tensor=get_mesh().world_size).group(TENSOR), LogitRule(90, 2.0, 1.5)
    expected, share = second_derivative(0.5 * plain((hidden, weight, bias), targets, rule), hidden), None
    if group.size > 1:
        share = LayerSplit(group, Cut(0, (Part(WORDS),), pad_to=8))
        weight, bias = (group.local_part(each.detach(), share.cut, 0) for each in (weight, bias))
    loss = head_cross_entropy(hidden, weight, bias, targets, rule, 0.5, share, second_order=True)
    torch.testing.assert_close(second_derivative(loss, hidden), expected)


def test_the_loss_of_a_measuring_step_has_a_second_derivative():
    twice_differentiate_the_loss()
    run_ranks(2, twice_differentiate_the_loss)
