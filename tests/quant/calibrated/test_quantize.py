import copy
import itertools
import logging
import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise as sw
from shardwise.formats import Format
from shardwise.nn.quantized_weight import QuantizedWeight
from shardwise.quant.calibrated import QuantizeSettings, batches, run
from shardwise.quant.targets import find_targets
from tests.infer.serving import serve
from tests.quant.calibrated import support
from tests.quant.calibrated.support import Block, Chain, correlated, kl, tokens
from tests.quant.support import assert_computes_like, assert_same_values, assert_steps_like, dequantized, wide
from tests.support.models import seeded
from tests.support.ranks import run_ranks

exhaustive = pytest.mark.exhaustive


def packed_of(model):
    return {target: target.packed for target in find_targets(model) if target.packed is not None}


def in_floats(model, quantized):
    model.load_state_dict(quantized.state_dict())
    return model


def small_llama(**changes):
    return wide("llama", hidden_size=64, head_dim=16, num_attention_heads=4, num_key_value_heads=2, **changes)


@pytest.fixture(scope="module")
def llama():
    model = small_llama(intermediate_size=96)
    return model, sw.quantize(model, 4.5, tokens(24).chunk(2), evaluation=tokens(seed=1))


def test_it_beats_plain_rounding_in_no_more_bytes_and_reports_what_it_did(llama):
    (model, report), ids = llama, tokens(seed=1)
    reference, plain = (small_llama(intermediate_size=96) for _ in range(2))
    assert sw.quantize(plain, 4.5, method="rtn").bits_per_weight == 4.5
    assert_same_values(plain, dequantized(reference, 4, widths={"embed_tokens": 8}))
    assert report.kl == pytest.approx(kl(reference, model, ids), rel=1e-3)
    assert report.kl < 0.5 * kl(reference, plain, ids)
    before, after = (each(input_ids=ids).logits[:, :-1].argmax(-1) for each in (reference, model))
    assert 0 < report.top_token_agreement == pytest.approx(float((before == after).float().mean())) != 1
    for perplexity, each in ((report.perplexity_before, reference), (report.perplexity_after, model)):
        assert perplexity == pytest.approx(each(input_ids=ids, labels=ids).loss.exp().item(), rel=1e-3)
    packed = {target.name: each for target, each in packed_of(model).items()}
    inner = [matrix for matrix in report.matrices if matrix.block]
    bits = 8 * sum(packed[each.name].nbytes for each in inner) / sum(each.shape[0] * each.shape[1] for each in inner)
    assert 4.45 < bits == report.bits_per_weight <= 4.5
    assert {each.name: Format(each.bits, each.group_size, each.symmetric) for each in report.matrices} == {
        name: each.format for name, each in packed.items()
    }
    assert 0.5 < sum(each.predicted_damage for each in inner) / report.kl < 2
    floats = [param for param in model.parameters() if not isinstance(param, QuantizedWeight)]
    assert all(param.dim() == 1 for param in floats)
    assert report.bytes_after == sum(each.nbytes for each in (*floats, *packed.values()))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def served(state):
    model = small_llama(intermediate_size=96)
    reference = in_floats(copy.deepcopy(model), state)
    if torch.distributed.get_rank():  # every rank computes with the first one's weights
        for weight in packed_of(state).values():
            weight.scales.zero_()
    engine = serve(state)
    assert_computes_like(engine, reference, 4)
    assert_steps_like(engine, reference, 4)


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=exhaustive)])
def test_tensor_parallel_ranks_take_the_packed_weights(llama, world):
    run_ranks(world, served, llama[0])


def test_the_fused_decoder_runs_mixed_widths_without_rounding_again(llama):
    model = copy.deepcopy(llama[0])
    attentions = [layer.self_attn for layer in model.model.layers]
    assert any(
        len({p.weight.matrix.packed.format.bits for p in (a.q_proj, a.k_proj, a.v_proj)}) > 1 for a in attentions
    )
    with pytest.raises(sw.ConfigError, match="quantized already"):
        sw.init_inference(model, dtype="int2")
    engine = sw.init_inference(model)
    assert_same_values(model, llama[0])
    assert_steps_like(engine, in_floats(small_llama(intermediate_size=96), model), 4)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gpt2", torch.bfloat16),
        pytest.param("gpt2", torch.float32, marks=exhaustive),
        pytest.param("llama", torch.float16, marks=exhaustive),
        *(pytest.param(name, torch.float32, marks=exhaustive) for name in ("gpt_neox", "gemma")),
    ],
)
def test_other_decoders_and_a_folder(name, dtype, tmp_path):
    reference, model, plain = (wide(name).to(dtype) for _ in range(3))
    report = sw.quantize(model, 6, list(tokens(4, 60)), out=tmp_path)
    sw.quantize(plain, 6, method="rtn")
    assert report.kl > 0, "a row is held out"
    assert kl(reference, model, tokens(seed=1)) < 0.6 * kl(reference, plain, tokens(seed=1))
    assert {param.dtype for param in model.parameters()} == {dtype}
    assert_same_values(sw.init_inference(tmp_path, dtype=dtype).module, model)


@pytest.mark.parametrize("name", ["bert", pytest.param("t5", marks=exhaustive)])
def test_padding_counts_for_nothing(name):
    ids, mask = tokens(), torch.arange(24) < torch.arange(24, 8, -2)[:, None]
    models, reports = [wide(name), wide(name)], []
    for model, padding in zip(models, (0, tokens(seed=5)), strict=True):
        batch = {"input_ids": ids.where(mask, padding), "attention_mask": mask.long()}
        reports.append(sw.quantize(model, 5, batch, evaluation=batch))
    assert_same_values(*models)
    assert reports[0] == reports[1]
    assert reports[0].perplexity_after is None


@pytest.mark.parametrize(
    "make",
    [
        support.SideChannel,
        support.TwiceAndNever,
        support.Experts,
        support.NoBlocks,
        support.NoGradients,
        support.sequential,
        pytest.param(support.Skips, marks=exhaustive),
        pytest.param(support.encoder, marks=exhaustive),
    ],
)
def test_any_module(make, caplog):
    reference, model, plain = (seeded(make).eval() for _ in range(3))
    with caplog.at_level(logging.WARNING, "shardwise"):
        report = sw.quantize(model, 4.5, correlated(512).chunk(2))
    sw.quantize(plain, 4.5, method="rtn")
    with torch.no_grad():  # many rows, as the few that change their expert make much of the error
        exact, ours, theirs = (each(correlated(4096, seed=1)) for each in (reference, model, plain))
    assert (ours - exact).square().sum() < (0.9 if make is support.encoder else 0.4) * (theirs - exact).square().sum()
    sizes = [math.prod(matrix.shape) for matrix in report.matrices]
    assert sum(math.prod(each.shape) * each.bits_per_weight for each in report.matrices) <= 4.5 * sum(sizes)
    assert report.bits_per_weight <= 4.5 or report.floats
    assert len(packed_of(model)) == len(packed_of(plain))
    assert ("No gradient" in caplog.text) == (make is support.NoGradients)
    unmeasured = [matrix for matrix in report.matrices if matrix.curvature is None]
    assert all(matrix.bits == 4 for matrix in unmeasured)
    assert bool(unmeasured) == (make in (support.TwiceAndNever, support.Experts, support.NoGradients, support.encoder))


def test_bits_go_where_they_matter():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            return 4 * self.loud(x) + self.quiet(x) / 4

    loud, quiet = sw.quantize(seeded(Branches), 5.5, correlated(256)).matrices
    assert (loud.bits, quiet.bits) == (7, 3)
    assert loud.curvature / quiet.curvature == pytest.approx(256, rel=1e-4)


def test_every_form_of_calibration_gives_the_same_and_nothing_else_changes():
    inputs, results = correlated(128), []
    forms = [
        (part for part in inputs.chunk(2)),
        [{"input": part.numpy()} for part in inputs.chunk(2)],
        DataLoader(TensorDataset(inputs, torch.zeros(128)), 64),
    ]
    for index, form in enumerate(forms):
        model = seeded(lambda: nn.Sequential(Block(), nn.Dropout(), nn.BatchNorm1d(64)))
        model[0].eval().down.bias.requires_grad_(False)
        model[0].up.bias.grad, weight = torch.ones(64), model[0].up.weight
        torch.manual_seed(index)
        state = torch.get_rng_state()
        with torch.inference_mode(index == 1), torch.autocast("cpu", enabled=index == 2):
            sw.quantize(model, 4, form)
        assert torch.equal(torch.get_rng_state(), state)
        assert [each.training for each in model] == [False, True, True]
        assert [each.requires_grad for each in (model[0].up.bias, model[0].down.bias)] == [True, False]
        assert model[0].up.bias.grad.eq(1).all()
        assert model[0].up.weight is weight
        assert not model[2].num_batches_tracked
        assert not any("forward" in vars(each) for each in model.modules())
        results.append(model)
    for other in results[1:]:
        assert_same_values(other, results[0])


def test_progress_counts_each_stage_and_an_interruption_changes_nothing():
    model, seen = seeded(Chain), []

    def progress(*step):
        seen.append(step)
        if step == ("Rounding", 3, 3):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(model, QuantizeSettings(), correlated(128).chunk(2), progress)
    stages = {"Tracing the model": 6, "Measuring gradients": 2, "Measuring curvature": 3, "Rounding": 3}
    assert seen == [(stage, done, total) for stage, total in stages.items() for done in range(total + 1)]
    assert not packed_of(model)
    assert_same_values(model, seeded(Chain))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bits": 2.2}, sw.ConfigError, "too few.*2.25"),
        ({"bits": 2.3, "method": "rtn"}, sw.ConfigError, "too few.*2.5"),
        ({"bits": float("nan")}, sw.ConfigError, "bits is nan"),
        ({"bits": "4"}, sw.ConfigError, "bits is '4'"),
        ({"method": "gptq"}, sw.ConfigError, "method"),
        ({"embedding_bits": 16}, sw.ConfigError, "embedding_bits"),
        ({"calibration": None}, sw.ConfigError, "needs calibration"),
        ({"calibration": []}, sw.DataError, "0 tokens"),
        ({"calibration": correlated(63)}, sw.DataError, "63 tokens"),
        ({"calibration": "text.txt"}, sw.DataError, "tokenized"),
        ({"calibration": ["Some text."]}, sw.DataError, "tokenized"),
        ({"calibration": [correlated(64), correlated(64) / 0]}, sw.DataError, "infinity in batch 1"),
        ({"calibration": [correlated(64) * 1e30]}, sw.DataError, "not finite"),
        ({"calibration": [correlated(64), correlated(64, 32)]}, sw.DataError, "fails on batch 1"),
        ({"calibration": [correlated(64), correlated(8, 32), correlated(64)]}, sw.DataError, "fails on batch 1"),
        ({"calibration": itertools.repeat(correlated(64))}, sw.DataError, "no end"),
        ({"evaluation": correlated(8)}, sw.ConfigError, "no logits"),
    ],
)
def test_bad_arguments_change_nothing(changes, error, message, monkeypatch):
    monkeypatch.setattr(batches, "MOST_TOKENS", 1000)
    model = seeded(Block)
    with pytest.raises(error, match=message):
        sw.quantize(model, **{"calibration": correlated(64)} | changes)
    assert not packed_of(model)
    assert_same_values(model, seeded(Block))


def test_models_that_cannot_be_quantized():
    quantized, broken = Block(), Block()
    sw.quantize(quantized, method="rtn")
    broken.down.weight.data[3, 4] = torch.nan
    cases = [
        (quantized, sw.UsageError, "quantized already"),
        (sw.init_inference(Block()), sw.UsageError, "init_inference"),
        (broken, sw.ModelError, "down.weight holds NaN"),
        (Block().to("meta"), sw.ModelError, "meta"),
        (nn.Linear(8, 8), sw.ModelError, "no linear layer"),
        ("gpt2", sw.ConfigError, "not a str"),
    ]
    for model, error, message in cases:
        with pytest.raises(error, match=message):
            sw.quantize(model, calibration=correlated(64))
    assert not packed_of(broken)


def training_engine():
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}}
    engine, *_ = sw.initialize(model=Block(), config=config)
    for model in (engine, engine.module):
        with pytest.raises(sw.UsageError, match="training engine"):
            sw.quantize(model, calibration=correlated(64))
    sw.quantize(model := Block(), method="rtn")
    with pytest.raises(sw.ShardwiseError, match=r"[qQ]uantized"):
        sw.initialize(model=model, config=config)


def test_training_and_quantizing_do_not_mix():
    run_ranks(2, training_engine)


@exhaustive
def test_an_adapter_stays_in_floats_and_a_model_made_in_inference_mode_has_gradients():
    from peft import LoraConfig, get_peft_model

    with torch.inference_mode():
        made = wide()
    adapted = get_peft_model(wide(), LoraConfig(r=32, target_modules=["q_proj"], init_lora_weights=False))
    for model in (made, adapted):
        report = sw.quantize(model, 4.5, tokens(), evaluation=tokens(seed=1))
        assert [matrix.curvature is None for matrix in report.matrices] == [True] + [False] * 14
        assert report.perplexity_after > 1


@pytest.mark.gpu
def test_on_a_gpu():
    reference, model, plain = (wide().cuda() for _ in range(3))
    state, ids = torch.cuda.get_rng_state(), tokens(seed=1).cuda()
    sw.quantize(model, 4.5, tokens(24))
    sw.quantize(plain, 4.5, method="rtn")
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert all(packed.device.type == "cuda" for packed in packed_of(model).values())
    assert kl(reference, model, ids) < 0.5 * kl(reference, plain, ids)
