"""`train --base-bits`, against PEFT on the dequantized base."""

from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import shardwise as sw
from shardwise.errors import ConfigError
from shardwise.formats import Format, dequantize, quantize
from shardwise.launch.events import ignore
from shardwise.policy import find_blocks
from shardwise.recipes.lora import LoraFlags
from tests.quant import mixtures
from tests.recipes.finetune.test_job import SGD, train_plainly
from tests.recipes.finetune.test_resume import make_request, run, unbroken, with_flags
from tests.recipes.runs import logged
from tests.support.adapters import adapted
from tests.support.ranks import run_ranks
from tests.support.turns import extra

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# Heads and an MLP that three ranks can cut between groups, with one rank left idle.
WIDE = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 768}


@torch.no_grad()
def rounded(folder, bits):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in (layer for block in find_blocks(model).values() for layer in block.modules()):
        if isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            weight.copy_(dequantize(quantize(weight, Format(bits))))
    return model


def assert_trained_like(model, job, result):
    assert not model.load_state_dict(untrained(job), strict=False).unexpected_keys
    _, losses, norms = train_plainly(job, partial(torch.optim.SGD, lr=0.05, momentum=0.5), model=model)
    assert result["losses"] == pytest.approx(losses, rel=1e-5)
    assert logged(job.out, "grad_norm") == pytest.approx(norms, rel=1e-5)
    merged = AutoModelForCausalLM.from_pretrained(job.out / "model")
    torch.testing.assert_close(merged.state_dict(), model.merge_and_unload().state_dict())


def untrained(job):
    engine = job.model.engine({"train_batch_size": 1}, lora=job.lora)
    return {name: value for name, value in engine.module.state_dict().items() if "lora_" in name}


@pytest.mark.parametrize(
    ("architecture", "changes", "ranks", "bits", "flags"),
    [
        ("llama", {}, 3, 4, {"stage": 3}),
        ("gpt2", {}, 2, 8, {"stage": 1}),
        ("gpt2", {"num_attention_heads": 1, "n_inner": 512}, 4, 3, {"stage": 3, "tp": 2}),
        extra("llama", WIDE, 3, 4, {"stage": 0, "tp": 3}),
    ],
    ids=str,
)
def test_training_follows_peft_on_the_dequantized_base(tmp_path, architecture, changes, ranks, bits, flags):
    lora = LoraFlags(3, merge=True, base_bits=bits)
    request = make_request(tmp_path, architecture, SGD, changes, lora=lora, lr=None, **flags)
    job = replace(request, steps=3, seed=0).prepare(ranks, tmp_path, ignore)
    result = run_ranks(ranks, job, ignore)[0]
    model = adapted(partial(rounded, job.model.source.origin, bits), lora_alpha=16)
    assert_trained_like(model, job, result)


MIXTURE = {"hidden_size": 40, "intermediate_size": 48}
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def rounded_mixture(folder, experts=True):
    model = AutoModelForCausalLM.from_pretrained(folder)
    exact = {name: param for name, param in model.named_parameters() if ".layers." not in name or param.dim() == 3}
    kept = {name: param for name, param in exact.items() if param.dim() == 2 or not experts}
    (model := mixtures.rounded(model, Format(4))).load_state_dict(kept, strict=False)
    return model


@pytest.mark.parametrize(
    ("architecture", "ranks", "targets", "flags"),
    [
        ("mixtral", 2, "experts", {"stage": 3, "ep": 2}),
        ("gpt_oss", 2, "experts", {"stage": 3}),
        ("mixtral", 1, "q_proj", {"stage": 0, "recompute": "full"}),
        extra("gpt_oss", 3, "q_proj", {"stage": 1, "ep": 3, "recompute": "selective"}),
    ],
    ids=str,
)
def test_experts_are_a_packed_base_too(tmp_path, architecture, ranks, targets, flags):
    lora = LoraFlags(3, targets=targets, merge=True, base_bits=4)
    request = make_request(tmp_path, architecture, SGD, MIXTURE, lora=lora, lr=None, **flags)
    job = replace(request, steps=3, seed=0).prepare(ranks, tmp_path, ignore)
    result = run_ranks(ranks, job, ignore)[0]
    options = STACKS if targets == "experts" else {"target_modules": [targets]}
    model = adapted(partial(rounded_mixture, job.model.source.origin), lora_alpha=16, **options)
    assert_trained_like(model, job, result)


def test_an_adapter_runs_on_the_experts_that_it_was_trained_on(tmp_path):
    """Version 0.1 left them in floats, and its record has only the bits."""
    run(request := make_request(tmp_path, "gpt_oss", SGD, MIXTURE, lora=LoraFlags(3, base_bits=4), lr=None))
    folder, tokens = tmp_path / "run/model", torch.tensor([[5, 9, 2, 7]])
    for experts in (True, False):
        expected = peft.PeftModel.from_pretrained(rounded_mixture(request.model, experts), folder)(tokens).logits
        torch.testing.assert_close(sw.init_inference(folder)(tokens).logits, expected, rtol=0, atol=1e-5)
        (folder / "base_quantization.json").write_text('{"bits": 4}')


def test_a_run_resumes_exactly_at_its_own_width_and_gives_an_adapter(tmp_path):
    lora = LoraFlags(3, base_bits=4)
    request = make_request(tmp_path, lora=lora, precision="bf16", recompute="full")
    run(request, 2, stop_at=2)
    for other, remedy in [(8, "Give --base-bits 4"), (None, "Give --base-bits 4")]:
        with pytest.raises(ConfigError, match=remedy):
            run(with_flags(request, lora=replace(lora, base_bits=other)))
    assert run(request, 2)["losses"] == unbroken(request, 2)["losses"]
    tuned = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert all(param.any() for name, param in tuned.named_parameters() if "lora_B" in name)


def bytes_held(job):
    engine = job.model.engine({"train_batch_size": 2, "zero_optimization": {"stage": 3}}, lora=job.lora)
    engine(torch.ones(1, 3, dtype=torch.long))
    params = [sharded for sharded in engine.zero.params.values() if sharded.name.endswith("base_layer.weight")]
    gathered = {whole.dtype for each in engine.zero.stage3.cache for s, whole in each.wholes.items() if s in params}
    assert gathered == {torch.uint8}
    return sum(sharded.working.nbytes for sharded in params), sum(
        torch.Size(sharded.plain_shape).numel() for sharded in params
    )


def test_the_base_stays_packed_while_sharded_and_gathered(tmp_path):
    job = make_request(tmp_path, lora=LoraFlags(3, base_bits=4)).prepare(2, tmp_path, ignore)
    for held, weights in run_ranks(2, bytes_held, job):
        assert 8 * held == 4.5 * weights / 2


def refuses_the_cut(job):
    with pytest.raises(ConfigError, match="inside its groups of 32"):
        job(ignore)


def test_what_cannot_be_packed_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="--base-bits is for a LoRA run"):
        LoraFlags(base_bits=4).checked()
    job = make_request(tmp_path, lora=LoraFlags(3, base_bits=4), tp=2).prepare(2, tmp_path, ignore)
    run_ranks(2, refuses_the_cut, job)
