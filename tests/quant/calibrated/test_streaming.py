"""A model that is read a block at a time, a run that was stopped, and several ranks. The oracle is one whole run."""

import logging
from contextlib import closing, suppress

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwise as sw
from shardwise.comm import get_mesh
from shardwise.formats import dequantize
from shardwise.loading import open_weights
from shardwise.quant.calibrated import Quantizer, QuantizeSettings
from shardwise.quant.calibrated.batches import read_batches
from shardwise.quant.calibrated.streaming import ALONE, Ranks, open_journal
from tests.quant.calibrated import support
from tests.quant.calibrated.support import Chain, correlated, tokens
from tests.quant.mixtures import mixture
from tests.support.models import seeded
from tests.support.ranks import run_ranks

CPU = torch.device("cpu")
exhaustive = pytest.mark.exhaustive


class Peeks(Chain):
    """Reads a block's matrix outside of that block."""

    def forward(self, x):
        return super().forward(x @ self.blocks[1].up.weight)


class Idles(Chain):
    """Never runs its middle block, as Mllama's cross-attention does not run on text."""

    def wants(self, x):
        return False

    def forward(self, x):
        first, middle, last = self.blocks
        return last(middle(first(x)) if self.wants(x) else first(x))


class Dozes(Idles):
    """Runs it for the first batch, and not for the last."""

    def wants(self, x):
        return not any(torch.equal(x, batch) for batch in correlated(128 * 5).chunk(5)[2::2])


def moe():
    return mixture("qwen2_moe", intermediate_size=64, shared_expert_intermediate_size=160)


def quantized(make, files=None, journal=None, ranks=ALONE, progress=None, rows=5):
    """The values by name, and the report."""
    model = seeded(make).eval()
    with closing(open_weights(model := model.to("meta") if files else model, files)) as source:
        quantizer = Quantizer(model, QuantizeSettings(3.5), progress and (lambda *s: progress(model, *s)), ranks)
        if files:
            quantizer.stream_from(source, CPU)
        is_text = hasattr(model, "config")
        data = tokens(8 * rows, 32).chunk(rows) if is_text else correlated(128 * rows).chunk(rows)
        rounded = quantizer.round(read_batches(model, data, "calibration", CPU), journal)
        judged = read_batches(model, tokens(24, 32, seed=1).chunk(3) if is_text else [], "evaluation", CPU)
        return {target.name: dequantize(each) for target, each in rounded.items()}, quantizer.report(rounded, judged)


def files_of(make, folder):
    save_file(seeded(make).state_dict(), folder / "model.safetensors")
    return folder


def assert_same(ours, expected):
    torch.testing.assert_close(ours[0], expected[0], rtol=0, atol=0)
    assert ours[1] == expected[1]


@pytest.mark.parametrize(
    "make", [Peeks, Idles, Dozes, support.SideChannel, pytest.param(support.Skips, marks=exhaustive)]
)
def test_any_module_from_its_files(make, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "shardwise"):
        assert_same(quantized(make, files_of(make, tmp_path)), quantized(make))
    assert ("whole model is kept in memory" in caplog.text) == (make is support.SideChannel)


def test_one_block_is_in_memory_at_a_time(tmp_path):
    counts = set()

    def count(model, *_):
        counts.add(sum(block.up.weight.untyped_storage().nbytes() > 4 for block in model.blocks))

    quantized(Chain, files_of(Chain, tmp_path), progress=count)
    assert counts == {0, 1}


def test_a_stopped_run_goes_on_from_its_last_sound_block(tmp_path):
    files, folder, expected = files_of(Chain, tmp_path), tmp_path / "new/work", quantized(Chain)

    def attempt(key, stop=None):
        seen = []

        def progress(_, *step):
            seen.append(step)
            if step[:2] == stop:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), open_journal(folder, key, ALONE) as journal:
            assert_same(quantized(Chain, files, journal, progress=progress), expected)
        stages = {stage for stage, *_ in seen}
        return "Measuring gradients" in stages, [done for stage, done, _ in seen if stage == "Rounding"]

    attempt("a", ("Measuring gradients", 1))
    assert not folder.parent.exists()
    assert attempt("a", ("Measuring curvature", 0)) == (True, [])
    assert attempt("a", ("Measuring curvature", 2)) == (False, [])
    assert len(list(folder.glob("curvature-*"))) == 2
    assert attempt("a", ("Rounding", 2)) == (False, [0, 1, 2])
    assert attempt("a") == (False, [2, 3])
    assert attempt("a") == (False, [])
    content = bytearray((damaged := folder / "block-1.safetensors").read_bytes())
    content[-1] ^= 1
    damaged.write_bytes(content)
    assert attempt("a") == (False, [1, 2, 3])
    assert attempt("b") == (True, [0, 1, 2, 3])
    with open_journal(folder, "b", ALONE), pytest.raises(sw.ConfigError, match="Another command"):
        attempt("c")
    assert attempt("b") == (False, [])


def on_ranks(folder, rows):
    with open_journal(folder, "key", ranks := Ranks(get_mesh())) as journal:
        return quantized(moe, journal=journal, ranks=ranks, rows=rows)


@pytest.mark.parametrize(("world", "rows"), [(2, 3), pytest.param(3, 2, marks=exhaustive)])
def test_ranks_give_the_quality_of_one(world, rows, tmp_path):
    (first, *others), (values, report) = run_ranks(world, on_ranks, tmp_path / "work", rows), quantized(moe, rows=rows)
    for other in others:
        assert_same(other, first)
    for ours, expected in zip(first[1].matrices, report.matrices, strict=True):
        assert ours.bits_per_weight == expected.bits_per_weight
        assert (ours.predicted_damage or 0) == pytest.approx(expected.predicted_damage or 0, rel=1e-2)
    # Sums in another order flip a few codes, and each flip changes those after it. So only early matrices are equal.
    for name in ("model.layers.0.self_attn.q_proj.weight", "model.layers.0.self_attn.o_proj.weight"):
        assert (first[0][name] == values[name]).float().mean() > 0.9
    assert first[1].kl == pytest.approx(report.kl, rel=0.1)
    assert first[1].scored_tokens == report.scored_tokens
    assert first[1].perplexity_before == pytest.approx(report.perplexity_before)


def failing_on_one_rank():
    model, ranks = seeded(Chain), Ranks(get_mesh())
    batches = read_batches(model, [correlated(64), correlated(64, 32)], "calibration", CPU)
    with pytest.raises(sw.DataError, match="fails on batch 1"), ranks.together("quantizing"):
        Quantizer(model, QuantizeSettings(), ranks=ranks).round(batches)


def test_a_batch_that_fails_on_one_rank_stops_all():
    run_ranks(2, failing_on_one_rank)


def test_a_tower_that_the_text_does_not_reach_costs_no_pass():
    class Towers(Chain):
        def __init__(self):
            super().__init__()
            self.tower = nn.ModuleList(support.Block() for _ in range(3))

    counts = []
    for model in (seeded(Chain), seeded(Towers)):
        calls = []
        model.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        report = sw.quantize(model, 4.5, correlated(128).chunk(2))
        counts.append(len(calls))
    assert counts[0] == counts[1]
    assert [each.bits for each in report.matrices if "tower" in each.name] == [4] * 6
