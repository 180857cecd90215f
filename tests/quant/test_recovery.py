"""`quantize --recover`. The KL is measured again with plain transformers, from what the files hold."""

import json
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from transformers import BertForMaskedLM

import shardwise as sw
from shardwise.data.corpus import Corpus
from shardwise.formats import BLOCK_FORMATS, Format, dequantize
from shardwise.kernels import quantize
from shardwise.launch.events import Note, Progress, ignore
from shardwise.quant.folder import MANIFEST, WEIGHTS
from shardwise.quant.moq.rescaling import rescaled, train_scales
from shardwise.quant.targets import find_targets
from shardwise.recipes.quantize import recover
from shardwise.recipes.quantize.recover_text import read_text
from shardwise.recipes.quantize.request import QuantizeRequest
from tests.recipes.tiny import prose, save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.ranks import run_ranks
from tests.support.turns import extra

STEPS = 30


class Killed(Exception):
    pass


def request_for(folder, architecture="llama", **changes):
    (text := folder / "text.txt").write_text(prose(3000))
    base = save_tiny_model(folder / "base", architecture, **changes)
    return QuantizeRequest(
        str(base), 2.9, folder / "out", [str(text)], tokens=512, seq_len=32, recover=STEPS, recover_tokens=256
    )


def run_job(job, kill_at=None):
    notes = []

    def report(event):
        if isinstance(event, Note):
            notes.append(event.text)
        elif isinstance(event, Progress) and (event.stage, event.done) == ("Recovering", kill_at):
            raise Killed

    return job(report) | {"notes": "\n".join(notes)}


def run(request, name="out", ranks=1, kill_at=None, **changes):
    job = replace(request, out=request.out.with_name(name), **changes).prepare(ranks, request.out.parent, ignore)
    return run_job(job, kill_at) if ranks == 1 else run_ranks(ranks, run_job, job)[0]


@torch.no_grad()
def kl_of(folder, architecture="llama"):
    ids = torch.tensor(tiny_tokenizer().encode(prose(600, seed=9))[:512]).view(-1, 32)
    original, rounded = tiny_model(architecture).eval(), tiny_model(architecture).eval()
    rounded.load_state_dict(sw.init_inference(folder).module.state_dict())
    expected, found = (model(ids).logits.log_softmax(-1) for model in (original, rounded))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def formats_in(folder):
    return json.loads((folder / MANIFEST).read_text())["matrices"], (folder / WEIGHTS).stat().st_size


@pytest.mark.parametrize("architecture", ["llama", extra("gpt2"), extra("mixtral"), extra("gpt_oss")])
def test_it_lowers_the_kl_in_the_same_format_on_any_ranks(architecture, tmp_path):
    request = request_for(tmp_path, architecture)
    plain, one, two = run(request, "plain", recover=0, recover_tokens=None), run(request), run(request, "two", 2)
    assert one["kl"] < 0.95 * plain["kl"]
    assert two["kl"] == pytest.approx(one["kl"], rel=0.05)
    for name in ("out", "two"):
        assert kl_of(tmp_path / name, architecture) < 0.95 * kl_of(tmp_path / "plain", architecture)
        assert formats_in(tmp_path / name) == formats_in(tmp_path / "plain")


def test_a_killed_run_goes_on(tmp_path):
    request = replace(request_for(tmp_path), recover=6)
    with patch.object(recover, "SAVE_EVERY", 0), pytest.raises(Killed):
        run(request, kill_at=3)
    assert "recovery after step 3" in run(request)["notes"]
    run(request, "unbroken")
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (tmp_path / "unbroken" / WEIGHTS).read_bytes()


@pytest.mark.exhaustive
def test_a_recovery_that_does_harm_is_left_out(tmp_path):
    request = replace(request_for(tmp_path), recover=6)
    with patch.object(recover, "_SCALE_RATE", 3.0):
        assert "written without it" in run(request)["notes"]
    run(request, "plain", recover=0, recover_tokens=None)
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (tmp_path / "plain" / WEIGHTS).read_bytes()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("format", "bits"), [("gguf", 3.0), ("compressed-tensors", 4.5)])
def test_other_programs_formats(format, bits, tmp_path):
    request = replace(request_for(tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=1), bits=bits)
    plain, recovered = run(request, "plain", format=format, recover=0, recover_tokens=None), run(request, format=format)
    assert recovered["kl"] < plain["kl"]
    assert recovered["bytes"] == plain["bytes"]


@pytest.mark.parametrize(
    ("format", "inputs"),
    [
        (Format(3), 70),
        (Format(2, 128, False), 96),
        *((BLOCK_FORMATS[name], 512) for name in ("Q2_K", "Q3_K", "IQ4_NL")),
    ],
    ids=str,
)
def test_a_layer_computes_with_what_will_be_written(format, inputs):
    layer, x = torch.nn.Linear(inputs, 5), torch.randn(3, inputs)
    packed = quantize(layer.weight.detach(), format)
    gains = train_scales(find_targets(torch.nn.Sequential(layer))[0], packed, torch.float32)
    gains.data.uniform_(-0.3, 0.3)
    theirs = gains.detach().requires_grad_()
    expected = dequantize(packed) * (1 + theirs).repeat_interleave(format.group_size, 1)[:, :inputs]
    layer(x).square().sum().backward()
    torch.nn.functional.linear(x, expected, layer.bias).square().sum().backward()
    torch.testing.assert_close(gains.grad, theirs.grad)
    torch.testing.assert_close(dequantize(rescaled(packed, gains.detach())), expected, rtol=1e-3, atol=1e-4)


def test_no_scored_text_is_trained_on(tmp_path):
    (path := tmp_path / "text.txt").write_text(prose(400))
    corpus, tokenizer = Corpus.find(path), tiny_tokenizer()
    everything = read_text(corpus, tokenizer, 100, 64, 32, [], 1).rows
    assert everything[0] not in read_text(corpus, tokenizer, 100, 64, 32, everything[:1], 1).rows
    with pytest.raises(sw.DataError, match="too few for --recover"):
        read_text(corpus, tokenizer, 100, 64, 32, everything, 1)


def test_what_cannot_be_recovered_is_refused_before_the_work(tmp_path):
    request = request_for(tmp_path, "bert")
    BertForMaskedLM(tiny_model("bert").config).save_pretrained(request.model)
    for changes, message in [({"method": "rtn"}, "Drop one"), ({"recover": 0}, "Add --recover"), ({}, "causal")]:
        with pytest.raises(sw.ConfigError, match=message):
            run(request, **changes)
