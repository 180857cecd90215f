"""The graphed decoder against transformers."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import shardwise as sw
from shardwise.errors import ConfigError, UsageError
from shardwise.infer.cuda_graph import GraphedDecoder, capture
from shardwise.infer.cuda_graph import decoder as decoding
from shardwise.infer.current import CurrentDecoder
from tests.infer.cpu_decoder.support import logits_of, sequences
from tests.infer.serving import build


def graphed(model):
    decoder = GraphedDecoder.build(sw.init_inference(model).module)
    assert isinstance(decoder, GraphedDecoder), decoder
    return decoder


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def assert_decodes_like(decoder, reference):
    """Unequal sequences in slots out of order, which pass two buckets, outgrow the cache and end one by one."""
    texts = dict(zip((3, 0, 2), sequences(8, 6, 19), strict=True))
    expected = {slot: logits_of(reference, text) for slot, text in texts.items()}
    cache, ends = decoder.new_cache(4, 8), {3: 6, 0: 1, 2: 5}
    while ends:
        cache.grow(max(ends.values()))
        new = [texts[slot][cache.lengths[slot] : end] for slot, end in ends.items()]
        wanted = torch.stack([expected[slot][end - 1] for slot, end in ends.items()])
        assert_close(decoder.step(cache, list(ends), new), wanted)
        ends = {slot: end + 1 for slot, end in ends.items() if end < len(texts[slot])}
    for slot in (3, 0):  # idle steps have left them as they were
        cache.truncate(slot, 5)
        assert_close(decoder.step(cache, [slot], [texts[slot][5:6]])[0], expected[slot][5])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ("llama", "gpt2", "gpt_neox", "mistral", "gemma", "phi3", "gptj")),
        ("qwen3", {"use_sliding_window": False, "layer_types": None}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_replays_give_transformers_logits(name, changes, tapes):
    decoder = graphed(build(name, **changes))
    assert_decodes_like(decoder, build(name, **changes))
    assert decoder.fault is None


def test_graphs_outlive_their_cache_and_run_no_python(tapes):
    model = build()
    decoder, (text,) = graphed(model), sequences(11)
    expected = logits_of(build(), text)

    def decode():
        cache = decoder.new_cache(1, 11)
        assert_close(torch.cat([decoder.step(cache, [0], [[token]]) for token in text]), expected)
        cache.buffers.states.fill_(torch.nan)

    with torch.inference_mode(), torch.autocast("cpu"):
        decode()
    assert len(tapes) == 3  # the trial, and two buckets
    model.forward = None
    decode()


def test_long_prompts_run_in_chunks_and_can_be_cut_back(tapes, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 4)
    decoder, (text,) = graphed(build()), sequences(13)
    cache, expected = decoder.new_cache(2, 13), logits_of(build(), text)
    assert_close(decoder.step(cache, [1, 0], [text, text[:8]], all_logits=True), torch.cat([expected, expected[:8]]))
    cache.buffers.states[:, :, 1, :, 2:] = torch.nan
    cache.truncate(1, 2)
    assert_close(decoder.step(cache, [1], [text[2:11]]), expected[10:11])
    assert_close(decoder.step(cache, [1], [text[11:12]]), expected[11:12])


def test_threads_decode_at_once(tapes):
    decoder, reference = graphed(build("gpt2")), build("gpt2")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(assert_decodes_like, [decoder] * 2, [reference] * 2))
    assert decoder.fault is None


def test_bad_steps_change_nothing(tapes):
    decoder = graphed(build("gpt2"))
    cache = decoder.new_cache(1, 100)
    for slots, tokens in [([1], [[3]]), ([0], [[10**6]]), ([0], [[]]), ([0], [[3] * 65])]:
        with pytest.raises((ConfigError, UsageError)):
            decoder.step(cache, slots, tokens)
    with pytest.raises(UsageError, match="another decoder"):
        graphed(build("gpt2")).step(cache, [0], [[3]])
    assert cache.lengths == (0,)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("bloom", {}, "positions are of the kind"),
        ("qwen2", {}, "differ in their heads or windows"),
        ("gpt_neo", {"attention_types": [[["local"], 2]]}, "shared attention"),
        ("bert", {}, "causal decoder"),
        ("llama", {"sliding_window": 40}, "limits attention"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
    ],
)
def test_models_that_a_graph_would_get_wrong_are_declined(name, changes, reason, tapes):
    assert reason in GraphedDecoder.build(build(name, **changes))


def test_ranks_and_the_cpu_are_declined():
    assert "tensor parallelism" in GraphedDecoder.build(build(), None, SimpleNamespace(size=2))
    assert GraphedDecoder.build(build()) == "the model is not on a GPU"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x / x.abs().max().item(), "on the host"),
        (lambda x: x + x[x > 0].sum(), "on the host"),
        (lambda x: x + x.flatten().tolist()[0], "differs from the eager step"),
        (lambda x: x * x.shape[1], "policy does not describe"),
    ],
)
def test_a_step_that_a_replay_would_not_repeat_is_declined(change, reason, tapes):
    model = build()
    model.model.layers[0].mlp.act_fn = type("Odd", (torch.nn.Module,), {"forward": lambda _, x: change(x)})().eval()
    assert reason in GraphedDecoder.build(model)


@pytest.mark.parametrize(
    ("record", "reason"),
    [(lambda step, _: step().clone, "differs from the eager step"), (lambda *_: 1 / 0, "ZeroDivisionError")],
)
def test_a_later_capture_that_goes_wrong_costs_no_answer(record, reason, tapes, monkeypatch, caplog):
    current = CurrentDecoder(GraphedDecoder, build())
    decoder = current.get()
    monkeypatch.setattr(capture, "record", record)
    assert_decodes_like(decoder, build())
    assert reason in current.get()
    assert caplog.text.count(reason) == 1


def test_graphs_follow_the_model(tapes):
    model = build()
    current = CurrentDecoder(GraphedDecoder, model)
    first = current.get()
    assert current.get() is first
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert "forward hook" in current.get()
    model.model.norm.weight.data = model.model.norm.weight.data * 2
    assert_decodes_like(current.get(), model)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_neox", "mistral"])
def test_real_graphs_give_transformers_logits(name, monkeypatch):
    monkeypatch.setattr("shardwise.infer.cuda_graph.cache.SMALLEST_BUCKET", 8)
    decoder = GraphedDecoder.build(build(name).cuda())
    assert isinstance(decoder, GraphedDecoder), decoder
    assert_decodes_like(decoder, build(name))
    assert decoder.fault is None
