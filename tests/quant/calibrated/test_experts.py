"""Each stacked expert is calibrated on its own tokens. transformers' own forward pass is the oracle."""

import pytest
import torch

import shardwise as sw
from shardwise.formats import Format, dequantize, quantize
from shardwise.quant.calibrated.batches import read_batches
from shardwise.quant.calibrated.damage import gradients
from shardwise.quant.targets import find_targets
from tests.quant.calibrated.support import kl, tokens
from tests.quant.mixtures import MIXTURES, mixture

exhaustive = pytest.mark.exhaustive
USUAL = ("granitemoe", "gpt_oss", "llama4_text")
FAMILIES = [name if name in USUAL else pytest.param(name, marks=exhaustive) for name in MIXTURES]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_experts_curvature_is_that_of_its_own_tokens(name, monkeypatch):
    """With the gradient at one token's logits alone, the squared gradients of the weights are the Fisher's diagonal."""
    model, ids = mixture(name, num_hidden_layers=1, mlp_only_layers=[], first_k_dense_replace=0).eval(), tokens(1, 6)
    stacks = [target for target in find_targets(model) if target.experts]
    for bias in (param for key, param in model.named_parameters() if key.endswith("proj_bias")):
        bias.data.normal_()
    logits = model(input_ids=ids).logits
    direction = torch.zeros_like(logits)
    direction[0, 3].normal_()
    expected = torch.autograd.grad(logits, [target.param for target in stacks], direction)

    def given(model, batch, output, generator):
        torch.testing.assert_close(output.logits, logits)
        return [output.logits], [direction], 1

    monkeypatch.setattr(gradients, "sampled_gradients", given)
    batches = read_batches(model, ids, "calibration", ids.device)
    felt, _ = gradients.measure_gradients(model, model.model.layers, stacks, batches, lambda: lambda: None)
    for target, gradient in zip(stacks, expected, strict=True):
        rows = target.as_matrix(gradient).square().sum(1)
        assert rows.view(target.experts, -1).any(1).sum() == 2
        torch.testing.assert_close(felt[target].rows, rows, rtol=1e-3, atol=1e-6 * float(rows.max()))


@pytest.mark.parametrize("name", [n if n == "llama4_text" else pytest.param(n, marks=exhaustive) for n in MIXTURES])
def test_calibrated_experts_beat_plain_rounding(name):
    reference, model, plain = (mixture(name).eval() for _ in range(3))
    report = sw.quantize(model, 3.5, tokens(48, 32).chunk(4), evaluation=(ids := tokens(24, seed=1)))
    sw.quantize(plain, 3.5, method="rtn")
    assert report.kl == pytest.approx(kl(reference, model, ids), rel=1e-2)
    assert report.kl < 0.7 * kl(reference, plain, ids)
    assert all(each.curvature > 0 for each in report.matrices if ".experts." in each.name)


@torch.no_grad()
def test_an_expert_that_gets_no_token_is_rounded_for_those_that_it_may_get():
    reference, model = (mixture("gpt_oss", num_hidden_layers=1).eval() for _ in range(2))
    for each in (reference, model):
        each.model.layers[0].mlp.router.bias[0] = -1e4
        each.model.layers[0].post_attention_layernorm.weight.copy_(1 / torch.arange(1, 65))
    seen, experts = [], reference.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: seen.append(args))
    reference(input_ids=tokens(seed=1))
    assert not (seen[0][1] == 0).any()
    report = sw.quantize(model, 4.5, tokens(24))
    (found,) = (each for each in report.matrices if each.name.endswith("gate_up_proj"))
    weight, inputs = experts.gate_up_proj[0].T, seen[0][0].flatten(0, -2)
    plain = dequantize(quantize(weight, Format(found.bits, found.group_size, found.symmetric)))
    ours = model.model.layers[0].mlp.experts.gate_up_proj.clone()[0].T
    assert ((ours - weight) @ inputs.T).square().sum() < 0.7 * ((plain - weight) @ inputs.T).square().sum()


@pytest.mark.parametrize("name", ["mixtral", pytest.param("llama4_text", marks=exhaustive)])
def test_padding_is_no_experts_token(name):
    ids, mask = tokens(), torch.arange(24) < torch.arange(24, 8, -2)[:, None]
    models = [mixture(name, num_hidden_layers=1) for _ in range(2)]
    for model, padding in zip(models, (0, tokens(seed=5)), strict=True):
        sw.quantize(model, 4, {"input_ids": ids.where(mask, padding), "attention_mask": mask.long()})
    for ours, theirs in zip(*(model.state_dict().values() for model in models), strict=True):
        assert (ours == theirs).float().mean() > 0.99
