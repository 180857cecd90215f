import copy
import threading
from dataclasses import replace

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.comm.threads import run_as_threads
from shardwise.policy import policy_for
from tests.policy.support import INPUTS, OWN_POLICY, OwnModel, with_attention
from tests.support.tiny.architectures import ARCHITECTURES


@pytest.mark.parametrize("name", ["llama", "gpt2", "bloom", "bert", "t5", "clip"])
def test_a_right_policy_passes_and_the_model_stays_as_it_was(name):
    model = ARCHITECTURES[name].make().train()
    model.get_parameter(next(model.named_parameters())[0]).requires_grad_(False)
    before, random_state, threads = copy.deepcopy(model), torch.get_rng_state(), threading.active_count()
    with torch.inference_mode():
        sw.check_policy(model, ARCHITECTURES[name].inputs(), tensor_size=3)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [(type(m), m.training, len(m._forward_hooks)) for m in model.modules()] == [
        (type(m), True, 0) for m in before.modules()
    ]
    assert [(p.grad, p.requires_grad) for p in model.parameters()] == [
        (None, p.requires_grad) for p in before.parameters()
    ]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert threading.active_count() == threads


def test_inputs_in_any_form_and_weights_in_any_precision():
    tokens = INPUTS["input_ids"]
    sw.check_policy(OwnModel().bfloat16(), (tokens, tokens), OWN_POLICY)
    sw.check_policy(ARCHITECTURES["llama"].make(), tokens)
    # In float64, eager attention turns a row that is all padding into NaN.
    sw.check_policy(ARCHITECTURES["llama"].make(attn_implementation="eager"), INPUTS)


@pytest.mark.parametrize(
    ("name", "layout", "layer"),
    [
        ("gpt2", "interleaved", "transformer.h.0.attn.c_proj"),
        ("gpt_neox", "concatenated", "gpt_neox.layers.0.attention.dense"),
        ("codegen", "concatenated", "transformer.h.0.attn.out_proj"),
    ],
)
@pytest.mark.parametrize("fresh", [False, True], ids=["scrambled", "as initialized"])
def test_a_wrong_layout_is_found_in_its_first_layer(name, layout, layer, fresh):
    model = ARCHITECTURES[name].make()
    model = type(model)(model.config) if fresh else model
    with pytest.raises(sw.ConfigError, match=f"The first layer that differs is '{layer}'.* Check the layout"):
        sw.check_policy(model, INPUTS, with_attention(policy_for(name), layout=layout))


def test_a_weight_that_the_policy_forgets_is_found_by_its_gradient():
    model = OwnModel()
    for block in model.stack:
        block.attention.k_norm = nn.Linear(4, 4)
    with pytest.raises(sw.ConfigError, match=r"in backward the first layer that differs is 'stack.1.attention.k_norm'"):
        sw.check_policy(model, INPUTS, with_attention(OWN_POLICY, head_norms=["attention.q_norm"]))


def test_a_forgotten_attribute_is_found_where_the_model_fails():
    with pytest.raises(sw.ConfigError, match=r"fails in 'stack.0.attention'.* policy's attributes"):
        sw.check_policy(OwnModel(), INPUTS, with_attention(OWN_POLICY, attributes={}))


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(sw.ConfigError, match=r"even when it is not split.*labels"):
        sw.check_policy(OwnModel(), INPUTS["input_ids"], OWN_POLICY)
    with pytest.raises(sw.ConfigError, match="nothing to check"):
        sw.check_policy(OwnModel(), INPUTS, OWN_POLICY, tensor_size=1)
    with pytest.raises(sw.UsageError, match="real weights"):
        sw.check_policy(OwnModel().to("meta"), INPUTS, OWN_POLICY)
    broken = OwnModel()
    nn.init.constant_(broken.logits.bias, torch.nan)
    with pytest.raises(sw.ConfigError, match="gives NaN"):
        sw.check_policy(broken, INPUTS, OWN_POLICY)


def test_layers_that_the_inputs_do_not_reach_are_not_passed_as_checked():
    model = nn.Sequential(OwnModel().stack[0])
    model[0].spare = OwnModel().stack[1]
    policy = replace(OWN_POLICY, blocks="spare", embedding=None, head=None)
    with pytest.raises(sw.ConfigError, match=r"never call '0.spare.attention.out'"):
        sw.check_policy(model, torch.ones(1, 3, 24), policy)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("odd_one", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: None, sw.RankError)])
def test_no_thread_waits_for_one_that_has_failed_or_left(odd_one, error):
    with pytest.raises(error):
        run_as_threads(3, lambda group: odd_one() if group.rank == 1 else group.all_reduce(torch.ones(1)))
